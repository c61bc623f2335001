"""Lets a stream go on from the tokens that its caller has, which another router sent."""

import hashlib
from array import array
from collections.abc import Sequence

from instep_core.errors import ConflictError, InvalidRequestError
from instep_core.messages import Job, WorkerInfo
from instep_router.checks import check_token_ids, quote
from instep_router.choice import Choice
from instep_router.request import Resume


def prompt_digest(job: Job) -> str:
    digest = hashlib.sha256(array("I", job.prompt))
    for image in job.images:
        digest.update(image.digest)
    return digest.hexdigest()[:16]


def workers_for(
    resume: Resume, seed: int | None, workers: Sequence[WorkerInfo]
) -> list[WorkerInfo]:
    """Those that would give the same bits."""
    if seed is None:
        raise InvalidRequestError(
            "seed is required with resume. Send the one that the stream's messages carry.", "seed"
        )
    if same := [worker for worker in workers if worker.fingerprint == resume.fingerprint]:
        return same
    ready = ", ".join(sorted({worker.fingerprint for worker in workers}))
    raise ConflictError(
        f"The stream began with the fingerprint {quote(resume.fingerprint)}, and the workers here "
        f"have {ready}, so it would not go on with the same bits. Start it again.",
        "resume.system_fingerprint",
    )


def replay(resume: Resume, choices: Sequence[Choice], vocab_size: int) -> None:
    """Brings each choice to where the caller left it."""
    if resume.prompt_digest not in ("", prompt_digest(choices[0].job)):
        raise ConflictError(
            "The prompt is not the one that the stream began with: the request, the chat template, "
            "the date in it or an image has changed. Start the stream again.",
            "resume.prompt_digest",
        )
    unseen = set(range(len(choices)))
    for at, (index, tokens) in enumerate(resume.choices):
        field = f"resume.choices[{at}]"
        if index not in unseen:
            raise InvalidRequestError(
                f"{field}.index is {index}; expected each of 0 to {len(choices) - 1} at most once.",
                f"{field}.index",
            )
        unseen.remove(index)
        check_token_ids(f"{field}.token_ids", tokens, vocab_size)
        choices[index].replay(tokens)
        if (kept := len(choices[index].tokens)) < len(tokens):
            raise InvalidRequestError(
                f"{field}.token_ids has {len(tokens)} tokens, but this answer ends after {kept}. "
                "Send the options that the stream began with.",
                f"{field}.token_ids",
            )
    for choice in choices:
        choice.pinned_fingerprint = resume.fingerprint
