"""Why an actor ended, in one line."""

import textwrap

from ray.exceptions import ActorUnavailableError, RayError, RayTaskError

from instep_core.errors import InstepError


class StallError(InstepError):
    """An actor is alive, or may be, but gets nothing done."""


def explain(
    error: RayError, subject: str, *, oom_killed: bool | None = None, full_disks: str = ""
) -> InstepError:
    """Ray's own message is a traceback, or a page of possible causes.

    The keywords are what the actor's machine shows, where that is known.
    """
    if not isinstance(error, RayTaskError):
        return InstepError(f"{subject} {_death(error, oom_killed, full_disks)}")
    if isinstance(error.cause, InstepError):
        return error.cause
    cause = f"{type(error.cause).__name__}: {error.cause}"
    return InstepError(f"{subject} failed with {cause.removesuffix('.')}. {full_disks}".strip())


def _death(error: RayError, oom_killed: bool | None, full_disks: str) -> str:
    if oom_killed:
        return (
            "ran out of memory, and the kernel killed it. Give it more, or use fewer workers or "
            "a lower --cache-tokens."
        )
    if full_disks:
        return f"died. {full_disks}"
    detail = str(error)
    if "node has died" in detail or "node was terminated" in detail:
        return "lost its machine, which has left the Ray cluster."
    if getattr(error, "actor_init_failed", False):
        return f"could not start: {detail.strip().splitlines()[-1].removesuffix('.')}."
    if isinstance(error, ActorUnavailableError):
        return "died, or its connection broke."
    if oom_killed is None:
        return "died: it crashed, was killed or ran out of memory."
    return "died: it crashed or was killed, and not for want of memory."


def one_line(error: Exception) -> str:
    return textwrap.shorten(str(error), 300) or type(error).__name__
