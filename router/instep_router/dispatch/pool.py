"""The workers that a router knows: how they come, drain and go, and whether each is alive."""

import asyncio
import contextlib
import logging
import math
import uuid
from collections.abc import Callable
from typing import Literal

from instep_core.errors import OverloadedError, UnavailableError
from instep_core.messages import Ack, Load, Probe, Report, ResetCache, WorkerInfo
from instep_core.runtime.timers import awake_timeout
from instep_router.config import HAND_OVER_SECONDS, RouterConfig
from instep_router.dispatch.admission import Admission
from instep_router.dispatch.dispatcher import Dispatcher
from instep_router.dispatch.link import WorkerLink, WorkerLostError
from instep_router.dispatch.vacancy import Vacancy
from instep_router.dispatch.worker_handle import MoveReason, WorkerHandle
from instep_router.observability.metrics import Metrics
from instep_router.types.events import WorkerStatus

logger = logging.getLogger(__name__)

LossReason = Literal["crash", "stall", "closed"]
"""`stall` covers silence too. After `closed` the worker is well, and only the link is gone."""

# Silence is counted in ticks and not by the clock, so a router that was paused blames no worker.
_TICKS_PER_STALL = 10


class WorkerPool:
    """A router's set of workers. It reads their reports, and gives up those that fall silent."""

    def __init__(
        self, config: RouterConfig, metrics: Metrics, admission: Admission, changed: asyncio.Event
    ) -> None:
        """`changed` is set and cleared whenever a worker comes or goes."""
        self._config = config
        self._metrics = metrics
        self._changed = changed
        self.workers: dict[str, WorkerHandle] = {}
        """Those that are linked, by id."""
        self._readers: dict[str, asyncio.Task[None]] = {}
        self._unlinked: dict[str, WorkerStatus] = {}
        self._owed: dict[str, ResetCache] = {}
        """The last reset, for each worker that has not answered it. A new link starts with it."""
        self._next_tick: asyncio.TimerHandle | None = None
        self.vacancy = Vacancy(changed, config.max_jobs_per_worker)
        self.dispatcher = Dispatcher(config, metrics, admission, self.workers, self._any_starting)
        self.on_lost: Callable[[str, LossReason], None] = lambda _worker_id, _loss: None
        """Told of each worker that the pool itself has given up."""

    def admitting(self) -> list[WorkerHandle]:
        return [worker for worker in self.workers.values() if worker.admitting]

    def ready(self) -> list[WorkerInfo]:
        return [worker.info for worker in self.workers.values() if worker.admitting]

    def statuses(self) -> list[WorkerStatus]:
        linked = (
            WorkerStatus(w.id, "draining" if w.draining else "ready", w.info, w.load, w.counted)
            for w in self.workers.values()
        )
        return sorted((*linked, *self._unlinked.values()), key=lambda status: status.id)

    def expect(self, worker_id: str, counted: bool = True) -> None:
        """Shows the worker as starting. Of several routers, only one should count it."""
        self.detach(worker_id, crashed=False)
        self._unlinked[worker_id] = WorkerStatus(worker_id, "starting", None, Load(), counted)

    def attach(self, worker_id: str, info: WorkerInfo, link: WorkerLink) -> None:
        reset = self._owed.get(worker_id)
        self.detach(worker_id, crashed=False)
        worker = self.workers[worker_id] = WorkerHandle(worker_id, info, link)
        if reset:
            self._owed[worker_id] = reset
            worker.send([reset])
        self._readers[worker_id] = asyncio.create_task(self._read(worker))
        if self._next_tick is None:
            self._await_tick()
        if worker.admitting:
            self.vacancy.close()
        self.dispatcher.place_stranded()
        self._announce()

    def detach(self, worker_id: str, crashed: bool = True) -> None:
        """Forgets the worker. Its jobs go on elsewhere, or wait for a replacement."""
        self._unlinked.pop(worker_id, None)
        self._owed.pop(worker_id, None)
        if worker := self.workers.get(worker_id):
            self._drop(worker, "crash" if crashed else "drain", blame=crashed)

    async def drain(
        self,
        worker_id: str,
        timeout: float,  # noqa: ASYNC109
        successor_within: float = 0,
    ) -> None:
        """Sends the worker nothing more, and detaches it once it is idle or `timeout` is over.

        Before that, other workers get `HAND_OVER_SECONDS` to fetch the pages of the jobs that move.
        If it is the last, new requests wait for its successor, up to `successor_within` after that.
        """
        if (worker := self.workers.get(worker_id)) is None:
            return
        worker.draining = True
        last = successor_within > 0 and not (worker.info.prefill_only or self.admitting())
        vacancy = self.vacancy.opened(worker.info, successor_within)
        with vacancy if last else contextlib.nullcontext():
            await self._drain(worker, timeout)

    async def _drain(self, worker: WorkerHandle, timeout: float) -> None:  # noqa: ASYNC109
        self._announce()
        self.dispatcher.move_unstarted(worker)
        if worker.tickets or worker.prefills:
            with contextlib.suppress(TimeoutError):
                async with awake_timeout(timeout):
                    await _while(worker, lambda: worker.tickets or worker.prefills)
        worker.closing = True
        if (worker.tickets or worker.borrowers) and not worker.overdue:
            with contextlib.suppress(TimeoutError):
                async with awake_timeout(HAND_OVER_SECONDS):
                    await self._hand_over(worker)
        if self.workers.get(worker.id) is worker:
            self.detach(worker.id, crashed=False)

    async def query_all(self, query: ResetCache | Probe) -> list[Ack]:
        """The acks of the workers that may serve pages, leaving out any that is lost meanwhile."""
        # One that is closing lends no new job its pages, but will yet save them to a shared disk.
        workers = [
            worker
            for worker in self.workers.values()
            if isinstance(query, ResetCache) or not worker.closing
        ]
        limit = self._config.max_jobs_per_worker
        if any(len(worker.queries) >= limit for worker in workers):
            raise OverloadedError(
                f"{limit} calls about the cache await a worker, which is the limit. "
                "Try again shortly."
            )
        if isinstance(query, ResetCache):
            self._owed = dict.fromkeys([*self.workers, *self._unlinked], query)
        try:
            async with awake_timeout(self._config.command_timeout):
                return await _ask(workers, query)
        except TimeoutError:
            raise UnavailableError(
                f"A worker did not answer within {self._config.command_timeout:g} seconds. "
                "Try again."
            ) from None

    async def close(self) -> None:
        self.vacancy.close()
        readers = list(self._readers.values())
        for worker_id in list(self.workers):
            self.detach(worker_id, crashed=False)
        await asyncio.gather(*readers, return_exceptions=True)

    async def _hand_over(self, worker: WorkerHandle) -> None:
        if self.dispatcher.suspend(worker):
            # Its answer comes after their last tokens. Recurrent state serves no earlier point.
            await _ask([worker], Probe(id=uuid.uuid4().hex, prompt=()))
            self.dispatcher.hand_over(worker)
        await _while(worker, lambda: worker.borrowers)

    def _any_starting(self) -> bool:
        return any(status.state == "starting" for status in self._unlinked.values())

    async def _read(self, worker: WorkerHandle) -> None:
        loss: LossReason = "crash"
        try:
            while True:
                report = await worker.link.receive()
                if self.workers.get(worker.id) is not worker:
                    return
                self._deliver(worker, report)
                if report.load.stalled_seconds >= self._config.stall_timeout:
                    loss, why = (
                        "stall",
                        f"It computed nothing for {self._config.stall_timeout:g} s.",
                    )
                    break
        except WorkerLostError as error:
            loss, why = "crash" if error.crashed else "closed", str(error)
        except Exception as error:
            logger.exception("The link to worker %s failed", worker.id)
            why = type(error).__name__
        self._lose(worker, loss, why)

    def _deliver(self, worker: WorkerHandle, report: Report) -> None:
        if report.counted:
            self._metrics.observe_load(report.counted_before or worker.load, report.load)
        worker.load, worker.counted, worker.silent_ticks = report.load, report.counted, 0
        worker.other_jobs, worker.other_charge = report.other_jobs, report.other_charge
        worker.other_holdings = report.other_holdings
        for ack in report.replies:
            worker.resolve_query(ack.id, ack)
            if self._owed.get(worker.id) == ResetCache(ack.id):
                del self._owed[worker.id]
        was_overdue = worker.overdue
        worker.overdue = 2 * report.load.stalled_seconds >= self._config.stall_timeout
        self.dispatcher.deliver(worker, report)
        if was_overdue and not worker.overdue:
            self.dispatcher.place_stranded()

    def _await_tick(self) -> None:
        if math.isfinite(seconds := self._config.stall_timeout / _TICKS_PER_STALL):
            self._next_tick = asyncio.get_running_loop().call_later(seconds, self._tick)

    def _tick(self) -> None:
        self._await_tick()
        for worker in list(self.workers.values()):
            worker.silent_ticks += 1
            worker.overdue |= 2 * worker.silent_ticks >= _TICKS_PER_STALL
            if worker.silent_ticks >= _TICKS_PER_STALL:
                self._lose(worker, "stall", f"It was silent for {self._config.stall_timeout:g} s.")
        self.dispatcher.place_stranded()
        for worker in self.workers.values():
            if worker.draining:
                self.dispatcher.move_unstarted(worker)

    def _lose(self, worker: WorkerHandle, loss: LossReason, why: str) -> None:
        if self.workers.get(worker.id) is not worker:
            return
        logger.warning("Lost worker %s: %s", worker.id, why)
        self._unlinked[worker.id] = WorkerStatus(
            worker.id, "lost", worker.info, Load(), worker.counted
        )
        self._drop(worker, "crash" if loss == "crash" else "stall", blame=loss != "closed")
        self.on_lost(worker.id, loss)

    def _drop(self, worker: WorkerHandle, reason: MoveReason, *, blame: bool) -> None:
        del self.workers[worker.id]
        self._readers.pop(worker.id).cancel()
        for query_id in list(worker.queries):
            worker.resolve_query(query_id, None)
        with contextlib.suppress(WorkerLostError):
            worker.link.disconnect()
        self.dispatcher.evacuate(worker, reason, blame=blame and not worker.closing)
        if self._next_tick and not self.workers:
            self._next_tick.cancel()
            self._next_tick = None
        self._announce()

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()


async def _ask(workers: list[WorkerHandle], query: ResetCache | Probe) -> list[Ack]:
    waiting = []
    for worker in workers:
        worker.queries[query.id] = asyncio.get_running_loop().create_future()
        waiting.append(worker.queries[query.id])
        worker.send([query])
    try:
        return [ack for ack in await asyncio.gather(*waiting) if ack]
    finally:
        for worker in workers:
            worker.queries.pop(query.id, None)


async def _while(worker: WorkerHandle, needed: Callable[[], object]) -> None:
    while needed():
        worker.freed.clear()
        await worker.freed.wait()
