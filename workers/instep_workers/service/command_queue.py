"""Applies routers' commands to the engine, and holds back the jobs that it cannot take yet."""

import logging
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

from instep_core.errors import EngineError, InstepError, InvalidRequestError, OverloadedError
from instep_core.kv_messages import Tier
from instep_core.messages import (
    Ack,
    AdapterContent,
    Cancel,
    Command,
    Isolate,
    Job,
    Load,
    LoadAdapter,
    Probe,
    Progress,
    Release,
    ResetCache,
)
from instep_core.sampling import Sampling
from instep_workers.engine.adapter_store import NO_ADAPTERS
from instep_workers.engine.engine import Engine
from instep_workers.engine.sequence import Constraint
from instep_workers.pooling.engine import PoolingEngine

_log = logging.getLogger(__name__)

MAX_JOBS = 16384
"""Of all routers together. Their own limits are met long before, unless there are very many."""


@dataclass(frozen=True, slots=True)
class StepOutput:
    """What the engine's thread hands to the router links after a step."""

    progress: list[Progress]
    replies: list[Ack]
    load: Load
    cache_changes: dict[int, bool]
    busy: bool
    tier_changes: dict[tuple[Tier, int], bool] = field(default_factory=dict)
    wanted: dict[str, str] = field(default_factory=dict)
    """Adapters to ask for, each with the id of a command whose router has it."""


class CommandQueue:
    """The queue in front of the engine, for jobs that wait for a grammar or behind an isolation.

    Not thread-safe. `constrain` may finish on another thread, and must then wake the caller.
    """

    def __init__(
        self,
        engine: Engine | PoolingEngine,
        constrain: Callable[[Sampling], Future[Constraint]],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._engine = engine
        self._adapters = engine.adapters if isinstance(engine, Engine) else None
        self._constrain = constrain
        self._clock = clock
        self._live: set[str] = set()
        """Every job that has been accepted and has not ended, in the engine or here."""
        self._held: dict[str, tuple[Job | Isolate, float]] = {}
        """Each `Isolate` and all that arrived behind one, in order, with their times of arrival."""
        self.isolated_job: str | None = None
        """The job that has the worker to itself, until its `Release`."""
        self._compiling: dict[str, tuple[Job, Future[Constraint]]] = {}
        self._progress: list[Progress] = []
        self._replies: list[Ack] = []
        self._resets: list[Ack] = []
        """Held back until the tiers are empty."""

    @property
    def busy(self) -> bool:
        """Whether a step would get anything done."""
        return self._engine.busy or bool(self._compiled())

    @property
    def holds_jobs(self) -> bool:
        return bool(self._live or self._held or self.isolated_job)

    @property
    def has_replies(self) -> bool:
        return bool(self._replies)

    def apply(self, commands: Iterable[Command]) -> None:
        for command in commands:
            match command:
                case Job() if command.id == self.isolated_job:
                    self._submit(command)
                case Job() | Isolate():
                    self._forget(command.id)
                    self._accept(command)
                case Cancel() | Release():
                    self._forget(command.id)
                case ResetCache():
                    self._engine.reset_cache()
                    self._resets.append(Ack(command.id))
                    self._ack_resets()
                case Probe():
                    self._replies.append(Ack(command.id, self._engine.cached_tokens(command)))
                case LoadAdapter() if self._adapters:
                    self._adapters.forget(command.id)
                    self._adapters.add(command.id, command.adapter)
                case LoadAdapter():
                    self._replies.append(Ack(command.id, error=InvalidRequestError(NO_ADAPTERS)))
                case AdapterContent() if self._adapters:
                    self._adapters.receive(command)
        self._advance_held()

    def step(self) -> None:
        self._submit_compiled()
        for progress in self._engine.step():
            self._report(progress)
        self._ack_resets()
        self._advance_held()

    def take_output(self) -> StepOutput:
        load = self._engine.load()
        if self._held or self._compiling or self.isolated_job:
            now = self._clock()
            first = next((arrived for _, arrived in self._held.values()), now)
            isolating = sum(isinstance(waiter, Isolate) for waiter, _ in self._held.values())
            load = replace(
                load,
                waiting=load.waiting + len(self._held) + len(self._compiling),
                queue_seconds=max(load.queue_seconds, now - first),
                isolations=isolating + bool(self.isolated_job),
            )
        if self._adapters:
            self._replies += self._adapters.take_replies()
        output = StepOutput(
            self._progress,
            self._replies,
            load,
            self._engine.cache_changes(),
            self.busy,
            self._engine.tier_changes(),
            self._adapters.take_requests() if self._adapters else {},
        )
        self._progress, self._replies = [], []
        return output

    def _ack_resets(self) -> None:
        transfer = self._engine.transfer
        if self._resets and not (transfer and transfer.clearing):
            self._replies += self._resets
            self._resets = []

    def _accept(self, command: Job | Isolate) -> None:
        if len(self._live) >= MAX_JOBS:
            error = OverloadedError(
                f"The worker holds {MAX_JOBS} choices, which is the limit. Try again shortly."
            )
            self._report(Progress(id=command.id, position=0, error=error))
            return
        self._live.add(command.id)
        if isinstance(command, Isolate) or self._held or self.isolated_job:
            self._held[command.id] = command, self._clock()
        else:
            self._submit(command)

    def _advance_held(self) -> None:
        while self._held and not self.isolated_job:
            waiter, arrived = next(iter(self._held.values()))
            if isinstance(waiter, Job):
                self._submit(replace(waiter, age=waiter.age + self._clock() - arrived))
            elif self._engine.has_jobs or self._compiling:
                return
            else:
                self.isolated_job = waiter.id
                self._replies.append(Ack(waiter.id))
            del self._held[waiter.id]

    def _submit(self, job: Job) -> None:
        if job.request_id:
            fields = {"request_id": job.request_id, "choice": job.choice}
            fields |= {"prompt_tokens": len(job.prompt), "tokens": len(job.generated)}
            _log.info("Took a job", extra=fields)
        if job.sampling.grammar is None and not job.sampling.has_token_rules:
            self._engine.submit(job)
        else:
            self._compiling[job.id] = job, self._constrain(job.sampling)

    def _compiled(self) -> list[str]:
        return [job_id for job_id, (_, compiling) in self._compiling.items() if compiling.done()]

    def _submit_compiled(self) -> None:
        for job, compiling in map(self._compiling.pop, self._compiled()):
            error = compiling.exception()
            if error is None:
                self._engine.submit(job, compiling.result())
                continue
            if not isinstance(error, InstepError):
                fields = {"request_id": job.request_id}
                _log.error("A grammar failed to compile", exc_info=error, extra=fields)
                error = EngineError(f"The grammar failed: {type(error).__name__}: {error}")
            self._report(Progress(id=job.id, position=0, error=error))

    def _report(self, progress: Progress) -> None:
        self._progress.append(progress)
        if (progress.finish or progress.error) and progress.id != self.isolated_job:
            self._live.discard(progress.id)

    def _forget(self, job_id: str) -> None:
        if job_id not in self._live:
            if self._adapters:
                self._adapters.forget(job_id)  # It may be a `LoadAdapter` of a closed link.
            return
        self._live.remove(job_id)
        self._engine.cancel(job_id)
        self._held.pop(job_id, None)
        if compiling := self._compiling.pop(job_id, None):
            compiling[1].cancel()
        if job_id == self.isolated_job:
            self.isolated_job = None
