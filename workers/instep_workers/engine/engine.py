"""Runs jobs step by step. It has no threads, and knows nothing of Ray."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable
from itertools import chain

from instep_core.errors import (
    DeviceFaultError,
    DeviceFullError,
    EngineError,
    InstepError,
    InvalidRequestError,
)
from instep_core.messages import Job, Load, Probe, Progress
from instep_core.prefixes import make_items
from instep_kernels.sampling import SampledToken
from instep_workers.engine.admission import Limits, check_job
from instep_workers.engine.in_flight import InFlightStep
from instep_workers.engine.model_runner import Runner
from instep_workers.engine.plan import StepPlan, check_plan
from instep_workers.engine.sampling import advance, verify_drafts
from instep_workers.engine.scheduler import Scheduler
from instep_workers.engine.sequence import Constraint, Sequence
from instep_workers.kv_cache.items import positions_of
from instep_workers.kv_cache.storage import Storage
from instep_workers.kv_cache.table import PositionTable
from instep_workers.speculation.speculator import Speculator

_log = logging.getLogger(__name__)


class Engine:
    def __init__(
        self,
        runner: Runner,
        storage: Storage,
        limits: Limits,
        speculator: Speculator | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.limits = limits
        self._runner = runner
        self._storage = storage
        self._speculator = speculator
        self._clock = clock
        self._scheduler = Scheduler(storage, limits.step_tokens, limits.max_running, clock)
        self._refusals: list[Progress] = []
        self._flights: deque[InFlightStep] = deque()
        self._suspicious = False
        """Whether the scheduled steps were just aborted, so that the next must run alone."""
        self._steps = 0
        self._computed_tokens = 0
        self._violations = 0

    @property
    def busy(self) -> bool:
        scheduler = self._scheduler
        return bool(scheduler.running or scheduler.waiting or self._refusals or self._flights)

    def ops_run(self) -> int:
        """Grows while a step computes. Safe from any thread."""
        return self._runner.ops_run()

    def submit(self, job: Job, constraint: Constraint | None = None) -> None:
        """Replaces any job of the same id. A bad job ends with an error in the next step."""
        self.cancel(job.id)
        try:
            check_job(job, self.limits, self._storage, sees_images=bool(self._runner.encoder))
        except InvalidRequestError as error:
            self._refusals.append(Progress(id=job.id, position=0, error=error))
            return
        table = self._new_table(job, job.generated)
        queued_at = self._clock() - job.age
        self._scheduler.add(Sequence(job, table, self.limits.max_context, queued_at, constraint))

    def cancel(self, job_id: str) -> None:
        self._refusals = [refusal for refusal in self._refusals if refusal.id != job_id]
        self._remove(job_id)

    def cached_tokens(self, probe: Probe) -> int:
        return self._scheduler.cache.match(self._new_table(probe), len(probe.prompt)).prefix.length

    def reset_cache(self) -> None:
        self._scheduler.cache.clear()

    def cache_changes(self) -> dict[int, bool]:
        """Whether each prefix's name is listed now, if that has changed since the last call."""
        return self._scheduler.cache.directory.take_changes()

    def close(self) -> None:
        self._runner.close()

    def step(self) -> list[Progress]:
        """Finishes one step. Later ones may be left running. Raises only DeviceFaultError."""
        began, computed = self._clock(), self._computed_tokens
        news = self._step()
        self._scheduler.step_size.record(self._computed_tokens - computed, self._clock() - began)
        return news

    def _step(self) -> list[Progress]:
        news, self._refusals = self._refusals, []
        depth = 1 if self._speculator or self._suspicious else self._runner.steps_in_flight
        self._suspicious = False
        if depth > 1:
            return news + self._overlap(depth)
        plan = self._scheduler.plan()
        if self._speculator:
            plan = self._speculator.add_drafts(plan, self._scheduler.running)
        if plan := self._checked(plan, news):
            news += self._run(plan)
        if self._speculator:
            self._speculator.finish_step()
        return news

    def load(self) -> Load:
        scheduler, storage = self._scheduler, self._storage
        encoder, speculator = self._runner.encoder, self._speculator
        sequences = chain(scheduler.running.values(), scheduler.waiting.values())
        now = self._clock()
        unbegun = (
            sequence.queued_at
            for sequence in scheduler.waiting.values()
            if sequence.admitted_at is None and not sequence.job.generated
        )
        return Load(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            uncomputed_tokens=sum(sequence.table.unscheduled for sequence in sequences),
            queue_seconds=now - min(unbegun, default=now),
            pages_in_use=storage.pages.held,
            pages_cached=storage.pages.idle,
            pages_total=storage.pages.size,
            steps_total=self._steps,
            computed_tokens_total=self._computed_tokens,
            preemptions_total=scheduler.preemptions,
            position_violations_total=self._violations,
            snapshot_bytes=storage.slots.kept * storage.slot_bytes if storage.slots else 0,
            missed_tokens_total=tuple(scheduler.missed_tokens.items()),
            encoder_cache_bytes=encoder.cached_bytes if encoder else 0,
            images_encoded_total=encoder.images_encoded if encoder else 0,
            proposed_drafts_total=tuple(speculator.proposed) if speculator else (),
            accepted_drafts_total=tuple(speculator.accepted) if speculator else (),
            drafter_failures_total=speculator.failures if speculator else 0,
        )

    def _new_table(self, source: Job | Probe, generated: Iterable[int] = ()) -> PositionTable:
        encoder = self._runner.encoder
        whole_images = source.images if encoder and encoder.vision.bidirectional else ()
        return PositionTable(
            self._storage,
            make_items(chain(source.prompt, generated), source.images),
            unbroken=map(positions_of, whole_images),
            namespace=self._scheduler.cache.namespace(source.cache_salt),
        )

    def _checked(self, plan: StepPlan, news: list[Progress]) -> StepPlan:
        """Without the spans that disagree with their tables, whose failures go into `news`."""
        breaches = check_plan(plan, self._scheduler.running, self._storage, self.limits.vocab_size)
        self._violations += len(breaches)
        news += (self._fail(job_id, error) for job_id, error in breaches.items())
        plan = tuple(span for span in plan if span.seq not in breaches)
        self._steps += bool(plan)
        return plan

    def _overlap(self, depth: int) -> list[Progress]:
        """Plans and starts steps while earlier ones run, then finishes the oldest."""
        news: list[Progress] = []
        flights, feeds = self._flights, self._runner.feeds_picks
        try:
            while len(flights) < depth and not (flights and feeds and not flights[-1].feed()):
                plan = self._scheduler.plan(ahead=bool(flights), stages=1 if feeds else depth)
                if not (plan := self._checked(plan, news)):
                    break
                flights.append(InFlightStep(plan, self._scheduler.running, self._runner))
            picked = flights.popleft().land() if flights else []
        except DeviceFaultError:
            raise
        except Exception:
            # Later steps may build on the failed one. The next runs alone, and finds the cause.
            while flights:
                flights.popleft().discard()
            self._scheduler.abort()
            self._suspicious = True
            return news
        return news + self._commit_all(picked)

    def _run(self, plan: StepPlan) -> list[Progress]:
        try:
            picked = InFlightStep(plan, self._scheduler.running, self._runner).land()
        except DeviceFaultError:
            raise
        except DeviceFullError as error:
            self._scheduler.abort()
            self._suspicious = True
            return [] if self._scheduler.shrink(plan) else [self._fail(plan[0].seq, error)]
        except Exception as error:
            if len(plan) > 1:
                # Nothing was committed, so each half can try alone, and only the cause fails.
                half = len(plan) // 2
                news = self._run(plan[:half])
                return news if self._suspicious else news + self._run(plan[half:])
            if isinstance(error, InstepError):
                return [self._fail(plan[0].seq, error)]
            job = self._scheduler.running[plan[0].seq].job
            _log.exception("A step failed", extra={"request_id": job.request_id})
            failure = EngineError(f"The model step failed: {type(error).__name__}: {error}")
            return [self._fail(plan[0].seq, failure)]
        return self._commit_all(picked)

    def _commit_all(self, picked: list[tuple[Sequence, list[SampledToken]]]) -> list[Progress]:
        return [news for sequence, picks in picked if (news := self._commit(sequence, picks))]

    def _commit(self, sequence: Sequence, picks: list[SampledToken]) -> Progress | None:
        table = sequence.table
        self._computed_tokens += table.step_end - table.committed
        try:
            verdict = verify_drafts(sequence, picks)
        except EngineError as error:
            return self._fail(sequence.job.id, error)
        table.reject_drafts(table.drafted - verdict.drafts_kept)
        self._scheduler.commit(sequence)
        progress = advance(sequence, verdict)
        if progress and progress.finish:
            self._remove(sequence.job.id)
        return progress

    def _remove(self, job_id: str, *, keep: bool = True) -> Sequence | None:
        if self._speculator:
            self._speculator.forget(job_id)
        return self._scheduler.remove(job_id, keep=keep)

    def _fail(self, job_id: str, error: InstepError) -> Progress:
        sequence = self._remove(job_id, keep=False)
        request_id = sequence.job.request_id if sequence else ""
        _log.error("Job %r failed: %s", job_id, error, extra={"request_id": request_id})
        return Progress(id=job_id, position=len(sequence.table) if sequence else 0, error=error)
