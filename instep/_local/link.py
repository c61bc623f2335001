"""Links a router to a worker in the same process."""

import contextlib
import weakref
from collections.abc import Sequence

from instep._api.threads import ThreadedReader
from instep_core.errors import EngineError
from instep_core.messages import Command, LinkClosedError, Report
from instep_router.dispatch.link import WorkerLostError
from instep_workers.worker import Worker

_HEARTBEAT_SECONDS = 1.0


class LocalLink:
    """A `WorkerLink` to a worker in this process. Closing it closes the worker."""

    def __init__(self, worker: Worker) -> None:
        self.info = worker.info
        self.worker = weakref.ref(worker)
        """Dead once its weights can be freed."""
        self._worker = worker
        self._link = link = worker.connect()
        self._reader = ThreadedReader(
            lambda: worker.receive(link, _HEARTBEAT_SECONDS), "instep-link"
        )

    def send(self, commands: Sequence[Command]) -> None:
        with contextlib.suppress(LinkClosedError):  # `receive` reports the closed link.
            self._worker.send(self._link, commands)

    def disconnect(self) -> None:
        self._worker.disconnect(self._link)

    async def receive(self) -> Report:
        try:
            return await self._reader.next()
        except (EngineError, LinkClosedError) as error:
            raise WorkerLostError(str(error), crashed=isinstance(error, EngineError)) from error

    def close(self) -> None:
        """Blocks until the worker's step ends. Stop the router first."""
        self._worker.close()
        self._reader.close()
