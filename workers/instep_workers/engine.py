"""Runs jobs step by step. It has no threads, and knows nothing of Ray."""

import hashlib
import logging
import time
from collections.abc import Callable, Iterable
from itertools import chain, islice

from instep_core.errors import EngineError, InstepError, InvalidRequestError
from instep_core.messages import Job, Load, Probe, Progress
from instep_kernels.sampling import Pick
from instep_workers.admission import Limits, check_job
from instep_workers.cache.items import make_items, positions_of
from instep_workers.cache.storage import Storage
from instep_workers.cache.table import PositionTable
from instep_workers.decoding import advance, draw_at, judge
from instep_workers.plan import StepPlan, check_plan
from instep_workers.runner import Runner
from instep_workers.scheduler import Scheduler
from instep_workers.sequence import Constraint, Sequence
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
        self._resets = 0
        self._steps = 0
        self._computed_tokens = 0
        self._violations = 0

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting or self._refusals)

    def submit(self, job: Job, constraint: Constraint | None = None) -> None:
        """Replaces any job of the same id. A bad job ends with an error in the next step."""
        self.cancel(job.id)
        try:
            check_job(job, self.limits, self._storage, sees_images=bool(self._runner.encoder))
        except InvalidRequestError as error:
            self._refusals.append(Progress(id=job.id, position=0, error=error))
            return
        table = self._new_table(job, job.generated)
        self._scheduler.add(
            Sequence(job, table, self.limits.max_context, self._clock(), constraint)
        )

    def cancel(self, job_id: str) -> None:
        self._refusals = [refusal for refusal in self._refusals if refusal.id != job_id]
        self._remove(job_id)

    def cached_tokens(self, probe: Probe) -> int:
        return self._scheduler.cache.match(self._new_table(probe), len(probe.prompt)).prefix.length

    def reset_cache(self) -> None:
        # Jobs from before stay in their old namespace, where no later job looks.
        self._resets += 1
        self._scheduler.cache.clear()

    def step(self) -> list[Progress]:
        news, self._refusals = self._refusals, []
        running = self._scheduler.running
        plan = self._scheduler.plan()
        if self._speculator:
            plan = self._speculator.add_drafts(plan, running)
        breaches = check_plan(plan, running, self._storage, self.limits.vocab_size)
        self._violations += len(breaches)
        news += (self._fail(job_id, error) for job_id, error in breaches.items())
        if plan := tuple(span for span in plan if span.seq not in breaches):
            self._steps += 1
            news += self._run(plan)
        if self._speculator:
            self._speculator.finish_step()
        return news

    def load(self) -> Load:
        scheduler, storage = self._scheduler, self._storage
        encoder, speculator = self._runner.encoder, self._speculator
        sequences = chain(scheduler.running.values(), scheduler.waiting.values())
        return Load(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            uncomputed_tokens=sum(sequence.table.unscheduled for sequence in sequences),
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
        salt = hashlib.sha256(source.cache_salt.encode(errors="surrogatepass")).digest()
        return PositionTable(
            self._storage,
            make_items(chain(source.prompt, generated), source.images),
            unbroken=map(positions_of, whole_images),
            namespace=(self._resets, int.from_bytes(salt)),
        )

    def _run(self, plan: StepPlan) -> list[Progress]:
        running = self._scheduler.running
        try:
            draws = [draw_at(running[span.seq], at) for span in plan for at in span.outputs]
            picks = iter(self._runner.run(plan, draws))
        except Exception as error:
            if len(plan) > 1:
                # Nothing was committed, so each half can try alone, and only the cause fails.
                half = len(plan) // 2
                return self._run(plan[:half]) + self._run(plan[half:])
            if isinstance(error, InstepError):
                return [self._fail(plan[0].seq, error)]
            _log.exception("A step failed")
            failure = EngineError(f"The model step failed: {type(error).__name__}: {error}")
            return [self._fail(plan[0].seq, failure)]
        news = (self._commit(running[s.seq], list(islice(picks, len(s.outputs)))) for s in plan)
        return [progress for progress in news if progress]

    def _commit(self, sequence: Sequence, picks: list[Pick]) -> Progress | None:
        table = sequence.table
        self._computed_tokens += table.scheduled - table.committed
        try:
            verdict = judge(sequence, picks)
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
        _log.error("Job %r failed: %s", job_id, error)
        sequence = self._remove(job_id, keep=False)
        return Progress(id=job_id, position=len(sequence.table) if sequence else 0, error=error)
