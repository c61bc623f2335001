"""Links a router to a worker in the same process."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from instep_core.errors import EngineError
from instep_core.messages import Command, Report
from instep_router.link import WorkerLostError
from instep_workers.worker import Worker

_HEARTBEAT_SECONDS = 1.0


class LocalLink:
    """A `WorkerLink` that owns its worker."""

    def __init__(self, worker: Worker) -> None:
        self.info = worker.info
        self._worker = worker
        # A thread of its own, since the wait would otherwise hold a place in the loop's pool.
        self._reader = ThreadPoolExecutor(1, "instep-link")

    def send(self, commands: Sequence[Command]) -> None:
        self._worker.send(commands)

    async def receive(self) -> Report:
        loop = asyncio.get_running_loop()
        try:
            return await loop.run_in_executor(
                self._reader, self._worker.receive, _HEARTBEAT_SECONDS
            )
        except EngineError as error:
            raise WorkerLostError(str(error)) from error

    def close(self) -> None:
        """Blocks until the worker's step ends. Stop the router first."""
        self._worker.close()
        self._reader.shutdown()
