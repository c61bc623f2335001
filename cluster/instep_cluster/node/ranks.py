"""Whether a worker's ranks run on this process's Ray node."""

import asyncio
import contextlib

import psutil

POLL_SECONDS = 0.25
# Ray names an actor's process after its class.
RANK_TITLE = "ray::WorkerActor"


async def until_ranks_end() -> None:
    while _any_rank():  # noqa: ASYNC110
        await asyncio.sleep(POLL_SECONDS)


def _any_rank() -> bool:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if " ".join(process.cmdline()).startswith(RANK_TITLE):
                return True
    return False
