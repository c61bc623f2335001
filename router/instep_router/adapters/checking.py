"""Has a worker try an adapter on the real model, before any request can name it."""

import asyncio
import uuid

from instep_core.errors import ConfigError, RetryableError, UnavailableError
from instep_core.messages import Ack, LoadAdapter
from instep_core.runtime.timers import awake_timeout
from instep_router.dispatch.pool import WorkerPool


async def check_on_worker(pool: WorkerPool, digest: str, seconds: float) -> None:
    """Raises `ConfigError` if it is refused. The worker keeps it for the first requests."""
    if not (workers := pool.admitting()):
        raise UnavailableError("No worker is ready to check the adapter. Try again shortly.")
    worker = min(workers, key=lambda w: (w.overdue, len(w.tickets) + w.other_jobs))
    query = LoadAdapter(uuid.uuid4().hex, digest)
    answer: asyncio.Future[Ack | None] = asyncio.get_running_loop().create_future()
    worker.queries[query.id] = answer
    worker.send([query])
    try:
        async with awake_timeout(seconds):
            ack = await answer
    except TimeoutError:
        raise UnavailableError(
            f"{worker.id} did not take the adapter within {seconds:g} seconds. Running "
            "requests may hold all of its --lora-memory. Try again."
        ) from None
    finally:
        worker.queries.pop(query.id, None)
    if ack is None:
        # No other worker is tried, since the adapter may have been the cause.
        raise UnavailableError(f"{worker.id} was lost while it checked the adapter. Try again.")
    if error := ack.error:
        raise error if isinstance(error, RetryableError) else ConfigError(str(error))
