"""The engine's loop: schedule a step, run it, commit it, and recover if it fails."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain

from instep_core.errors import (
    DeviceFaultError,
    DeviceFullError,
    EngineError,
    InstepError,
    InvalidRequestError,
)
from instep_core.kv_messages import Tier
from instep_core.messages import Job, Load, Probe, Progress
from instep_core.prefixes import cache_scope, make_items
from instep_workers.engine.adapter_store import NO_ADAPTERS, AdapterStore
from instep_workers.engine.admission import Limits, check_job
from instep_workers.engine.in_flight import InFlightStep, StepSamples
from instep_workers.engine.load import Totals, measure_load
from instep_workers.engine.model_runner import Runner
from instep_workers.engine.plan import StepPlan, check_plan
from instep_workers.engine.sampling import advance, verify_drafts
from instep_workers.engine.scheduler import Scheduler
from instep_workers.engine.sequence import Constraint, Sequence
from instep_workers.engine.speculation_hooks import SpeculationHooks
from instep_workers.engine.transfer_hooks import TransferHooks
from instep_workers.kv_cache.grids import ImageGrid
from instep_workers.kv_cache.items import positions_of
from instep_workers.kv_cache.storage import Storage
from instep_workers.kv_cache.table import PositionTable

_log = logging.getLogger(__name__)


class Engine:
    """The continuous-batching loop of one model replica. Each `step` schedules, runs and commits.

    Not thread-safe. Other modules read its public attributes and never set them.
    """

    def __init__(
        self,
        runner: Runner,
        storage: Storage,
        limits: Limits,
        speculator: SpeculationHooks | None = None,
        clock: Callable[[], float] = time.monotonic,
        adapters: AdapterStore | None = None,
    ) -> None:
        self.runner = runner
        self.storage = storage
        self.limits = limits
        self.speculator = speculator
        self.adapters = adapters
        self.scheduler = Scheduler(storage, limits.step_tokens, limits.max_running, clock)
        self.in_flight: deque[InFlightStep] = deque()
        """Steps that are launched and not committed, oldest first."""
        self.transfer: TransferHooks | None = None
        self._clock = clock
        self._blocked = False
        """Whether every job waits for a load, for the room that loads take, or for its adapter."""
        self._progress: list[Progress] = []
        """What the next return from `step` reports."""
        self._aborted = False
        """Whether the scheduled steps were just aborted, so that the next must run alone."""
        self._totals = Totals()

    @property
    def has_jobs(self) -> bool:
        scheduler = self.scheduler
        return bool(scheduler.running or scheduler.waiting or self._progress or self.in_flight)

    @property
    def busy(self) -> bool:
        """Whether a step would get anything done."""
        due = (self.transfer and self.transfer.due) or (self.adapters and self.adapters.due)
        return (self.has_jobs and not self._blocked) or bool(due)

    def attach(self, transfer: TransferHooks) -> None:
        """Gives it tiers and peers, before its first job."""
        self.transfer, self.scheduler.loader = transfer, transfer.loader

    def ops_run(self) -> int:
        """A count of kernel ops, which shows progress inside a long step. Safe from any thread."""
        return self.runner.ops_run()

    def submit(self, job: Job, constraint: Constraint | None = None) -> None:
        """Replaces any job of the same id. A bad job ends with an error in the next step."""
        self.cancel(job.id)
        try:
            check_job(job, self.limits, self.storage, sees_images=bool(self.runner.encoder))
            if job.adapter and not self.adapters:
                raise InvalidRequestError(NO_ADAPTERS, "model")
        except InvalidRequestError as error:
            self._progress.append(Progress(id=job.id, position=0, error=error))
            return
        table = self._new_table(job, job.generated)
        queued_at = self._clock() - job.age
        sequence = Sequence(job, table, self.limits.max_context, queued_at, constraint)
        if job.adapter and self.adapters:
            self.adapters.add(job.id, job.adapter, sequence)
        self.scheduler.add(sequence)

    def cancel(self, job_id: str) -> None:
        self._progress = [progress for progress in self._progress if progress.id != job_id]
        self._blocked = False
        self._remove(job_id)

    def cached_tokens(self, probe: Probe) -> int:
        table = self._new_table(probe)
        cached = self.scheduler.cache.match(table, len(table)).prefix.length
        return self.transfer.stored_tokens(table, cached) if self.transfer else cached

    def reset_cache(self) -> None:
        self.scheduler.cache.clear()
        self.scheduler.scores.clear()
        if self.speculator:
            self.speculator.forget_answers()
        if self.transfer:
            self.transfer.clear()

    def cache_changes(self) -> dict[int, bool]:
        """Whether each prefix hash is cached now, for those that changed since the last call."""
        return self.scheduler.cache.events.take()

    def tier_changes(self) -> dict[tuple[Tier, int], bool]:
        return self.transfer.tier_changes() if self.transfer else {}

    def close(self) -> None:
        """Saves to the tiers what the cache and the unfinished jobs have, if the device works."""
        try:
            with suppress(DeviceFaultError):
                if self.transfer and self.scheduler.cache.observer:
                    self._abort()
                    for job_id in [*self.scheduler.waiting, *self.scheduler.running]:
                        self._remove(job_id)
                    self.transfer.close()
        finally:
            self.runner.close()

    def step(self) -> list[Progress]:
        """Schedules, runs and commits one step. Raises only DeviceFaultError.

        A runner that overlaps steps gets up to `depth` of them, and only the oldest is awaited.
        """
        if self.transfer:
            self.transfer.collect()
        if self.adapters and self.adapters.due:
            slots = {span.adapter_slot for step in self.in_flight for span in step.plan}
            for job_id, refusal in self.adapters.advance(slots):
                self._fail(job_id, refusal)
        began, computed = self._clock(), self._totals.computed_tokens
        was_running = bool(self.scheduler.running or self.in_flight)
        # A pipeline divides the sequences among its steps, and drafts need them all in one.
        alone = self._aborted or (self.speculator and not self.runner.feeds_sampled)
        depth = 1 if alone else self.runner.steps_in_flight
        self._aborted = False
        plan: StepPlan = ()
        try:
            while self._prepare_launch(depth) and (plan := self._schedule(depth)):
                self._launch(plan)
            samples = self._wait()
        except Exception as error:
            self._recover(error, plan, overlapped=depth > 1)
        else:
            self._commit(samples)
        if self.speculator:
            self.speculator.finish_steps(len(self.in_flight))
        rows = self._totals.computed_tokens - computed
        self.scheduler.record(rows, self._clock() - began)
        if self.transfer:
            self.transfer.dispatch()
        loading = self.transfer and self.transfer.loader.loads
        waits = bool(loading or (self.adapters and self.adapters.waiting))
        ran = was_running or self.scheduler.running or rows
        self._blocked = waits and not (ran or self._progress)
        progress, self._progress = self._progress, []
        return progress

    def load(self) -> Load:
        load = measure_load(
            self.scheduler,
            self.storage,
            self._totals,
            self._clock(),
            encoder=self.runner.encoder,
            speculator=self.speculator,
            transfer=self.transfer,
        )
        return self.adapters.describe(load) if self.adapters else load

    def _new_table(self, source: Job | Probe, generated: Iterable[int] = ()) -> PositionTable:
        encoder = self.runner.encoder
        whole_images = source.images if encoder and encoder.vision.bidirectional else ()
        side = encoder.vision.token_side if encoder else None
        return PositionTable(
            self.storage,
            make_items(chain(source.prompt, generated), source.images),
            unbroken=map(positions_of, whole_images),
            grids=[ImageGrid.of(image, side) for image in source.images] if side else (),
            namespace=self.scheduler.cache.namespace(
                cache_scope(source.cache_salt, source.adapter)
            ),
        )

    def _prepare_launch(self, depth: int) -> bool:
        """Whether another step may start. If so, it can use the tokens still being sampled."""
        if len(self.in_flight) >= depth:
            return False
        if self.in_flight and self.runner.feeds_sampled:
            if self.speculator and self.speculator.wants_tokens(self.scheduler.running):
                return False
            self.in_flight[-1].feed_next_step()
        return True

    def _schedule(self, depth: int) -> StepPlan:
        """The next step. A span that disagrees with its position table fails its job instead."""
        stages = 1 if self.runner.feeds_sampled else depth
        plan = self.scheduler.plan(ahead=bool(self.in_flight), stages=stages)
        running = self.scheduler.running
        if self.speculator:
            plan = self.speculator.add_drafts(plan, running, self.scheduler.draft_rows)
        if violations := check_plan(plan, running, self.storage, self.limits.vocab_size):
            self._totals.violations += len(violations)
            for job_id, error in violations.items():
                self._fail(job_id, error)
            plan = tuple(span for span in plan if span.seq not in violations)
        self._totals.steps += bool(plan)
        return plan

    def _launch(self, plan: StepPlan) -> None:
        self.in_flight.append(InFlightStep(plan, self.scheduler.running, self.runner))

    def _wait(self) -> StepSamples:
        return self.in_flight.popleft().wait() if self.in_flight else []

    def _commit(self, step_samples: StepSamples) -> None:
        for sequence, samples in step_samples:
            table = sequence.table
            self._totals.computed_tokens += table.step_end - table.committed
            try:
                verified = verify_drafts(sequence, samples)
            except EngineError as error:
                self._fail(sequence.job.id, error)
                continue
            table.reject_drafts(table.drafted - verified.drafts_kept)
            self.scheduler.commit(sequence)
            progress = advance(sequence, verified)
            if verified.scored and not sequence.unscored:
                self.scheduler.scores.keep(sequence)
            if progress:
                self._progress.append(progress)
                if progress.finish:
                    self._remove(sequence.job.id)

    def _recover(self, error: Exception, plan: StepPlan, *, overlapped: bool = False) -> None:
        """Narrows a failed step, which has committed nothing, down to the job that caused it."""
        if isinstance(error, DeviceFaultError) or not (plan or overlapped):
            raise error  # The device is lost, or scheduling itself failed: no job is the cause.
        if overlapped:
            # Any step in flight may be the cause. The next runs alone, and shows which job is.
            self._abort()
        elif isinstance(error, DeviceFullError):
            self._abort()
            if not self.scheduler.shrink(plan):
                self._fail(plan[0].seq, error)
        elif len(plan) > 1:
            self._bisect(plan)
        elif isinstance(error, InstepError):
            self._fail(plan[0].seq, error)
        else:
            job = self.scheduler.running[plan[0].seq].job
            _log.error("A step failed", exc_info=error, extra={"request_id": job.request_id})
            failure = EngineError(f"The model step failed: {type(error).__name__}: {error}")
            self._fail(job.id, failure)

    def _bisect(self, plan: StepPlan) -> None:
        """Runs each half of a failed step by itself."""
        for half in (plan[: len(plan) // 2], plan[len(plan) // 2 :]):
            try:
                self._launch(half)
                samples = self._wait()
            except Exception as error:
                self._recover(error, half)
            else:
                self._commit(samples)
            if self._aborted:
                return

    def _abort(self) -> None:
        while self.in_flight:
            self.in_flight.popleft().discard()
        self.scheduler.abort()
        self._aborted = True

    def _remove(self, job_id: str, *, keep: bool = True) -> Sequence | None:
        if self.speculator:
            self.speculator.forget(job_id)
        if self.adapters:
            self.adapters.forget(job_id)
        sequence = self.scheduler.remove(job_id, keep=keep)
        if (
            self.speculator
            and sequence
            and keep
            and self.scheduler.cache.is_current(sequence.table)
        ):
            self.speculator.keep_answer(sequence)
        return sequence

    def _fail(self, job_id: str, error: InstepError) -> None:
        sequence = self._remove(job_id, keep=False)
        request_id = sequence.job.request_id if sequence else ""
        _log.error("Job %r failed: %s", job_id, error, extra={"request_id": request_id})
        position = len(sequence.table) if sequence else 0
        self._progress.append(Progress(id=job_id, position=position, error=error))
