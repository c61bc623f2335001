"""Runs jobs step by step. It has no threads, and knows nothing of Ray."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, islice

from instep_core.errors import ContextLengthError, EngineError, InstepError, InvalidRequestError
from instep_core.messages import Job, Load, Progress
from instep_workers.cache.storage import Storage
from instep_workers.cache.table import PositionTable
from instep_workers.decoding import accept, draw_at
from instep_workers.plan import StepPlan, check_plan
from instep_workers.runner import Runner
from instep_workers.scheduler import Scheduler
from instep_workers.sequence import Sequence

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    vocab_size: int
    max_context: int
    step_tokens: int
    max_running: int


class Engine:
    def __init__(
        self,
        runner: Runner,
        storage: Storage,
        limits: Limits,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.limits = limits
        self._runner = runner
        self._storage = storage
        self._clock = clock
        self._scheduler = Scheduler(storage, limits.step_tokens, limits.max_running, clock)
        self._refusals: list[Progress] = []
        self._steps = 0
        self._computed_tokens = 0
        self._violations = 0

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting or self._refusals)

    def submit(self, job: Job) -> None:
        """Replaces any job of the same id. A bad job ends with an error in the next step."""
        self.cancel(job.id)
        try:
            _check_job(job, self.limits)
        except InvalidRequestError as error:
            self._refusals.append(Progress(id=job.id, position=0, error=error))
            return
        table = PositionTable(self._storage, chain(job.prompt, job.generated))
        self._scheduler.add(Sequence(job, table, queued_at=self._clock()))

    def cancel(self, job_id: str) -> None:
        self._scheduler.remove(job_id)

    def step(self) -> list[Progress]:
        news, self._refusals = self._refusals, []
        plan = self._scheduler.plan()
        breaches = check_plan(plan, self._scheduler.running, self._storage, self.limits.vocab_size)
        self._violations += len(breaches)
        news += (self._fail(job_id, error) for job_id, error in breaches.items())
        if plan := tuple(span for span in plan if span.seq not in breaches):
            self._steps += 1
            news += self._run(plan)
        return news

    def load(self) -> Load:
        scheduler, pages = self._scheduler, self._storage.pages
        sequences = chain(scheduler.running.values(), scheduler.waiting.values())
        return Load(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            uncomputed_tokens=sum(sequence.table.unscheduled for sequence in sequences),
            pages_in_use=pages.held,
            pages_cached=pages.idle,
            pages_total=pages.size,
            steps_total=self._steps,
            computed_tokens_total=self._computed_tokens,
            preemptions_total=scheduler.preemptions,
            position_violations_total=self._violations,
        )

    def _run(self, plan: StepPlan) -> list[Progress]:
        running = self._scheduler.running
        try:
            draws = [draw_at(running[span.seq], at) for span in plan for at in span.outputs]
            picks = iter(self._runner.run(plan, draws))
        except Exception as error:
            if len(plan) > 1:
                # Nothing was committed, so each span can try alone, and only the cause fails.
                return [progress for span in plan for progress in self._run((span,))]
            _log.exception("A step failed")
            failure = EngineError(f"The model step failed: {type(error).__name__}: {error}")
            return [self._fail(plan[0].seq, failure)]

        news = []
        for span in plan:
            self._scheduler.commit(span)
            self._computed_tokens += len(span.tokens)
            own_picks = list(islice(picks, len(span.outputs)))
            try:
                progress = accept(running[span.seq], span, own_picks, self.limits.max_context)
            except EngineError as error:
                progress = self._fail(span.seq, error)
            if progress:
                news.append(progress)
                if progress.finish:
                    self._scheduler.remove(span.seq)
        return news

    def _fail(self, job_id: str, error: InstepError) -> Progress:
        _log.error("Job %r failed: %s", job_id, error)
        sequence = self._scheduler.remove(job_id, keep=False)
        return Progress(id=job_id, position=len(sequence.table) if sequence else 0, error=error)


def _check_job(job: Job, limits: Limits) -> None:
    if not job.prompt:
        raise InvalidRequestError("The prompt is empty; expected at least one token.", "prompt")
    length = len(job.prompt) + len(job.generated)
    if length + (job.sampling.max_tokens > len(job.generated)) > limits.max_context:
        raise ContextLengthError(
            f"The prompt has {length} tokens, which leaves no room for an answer in a context of "
            f"{limits.max_context}. Shorten the prompt.",
            "prompt",
        )
    biased = [token for token, _ in job.sampling.logit_bias]
    for name, tokens in (("prompt", (*job.prompt, *job.generated)), ("logit_bias", biased)):
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < limits.vocab_size:
                raise InvalidRequestError(
                    f"{name} has the token id {token}; expected 0 to {limits.vocab_size - 1}.", name
                )
