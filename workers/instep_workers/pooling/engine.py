"""The engine of an embedder or a reranker: a queue of jobs, whose texts fill steps in turn."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from instep_core.errors import (
    ContextLengthError,
    DeviceFaultError,
    EngineError,
    InstepError,
    InvalidRequestError,
)
from instep_core.kv_messages import Tier
from instep_core.messages import Job, Load, Probe, Progress, Started
from instep_workers.engine.load import Totals
from instep_workers.engine.pace import Pace
from instep_workers.engine.scheduler import SECONDS_PER_PRIORITY
from instep_workers.engine.sequence import Constraint
from instep_workers.pooling.runner import PoolingRunner, Text
from instep_workers.pooling.shares import FairQueue

_log = logging.getLogger(__name__)

# A job takes its turn as if it had come this much later for each token, so that a search's query
# passes the documents that are being indexed, and those still come first in the end.
_SECONDS_PER_TOKEN = 0.002


@dataclass(slots=True, eq=False)
class _QueuedJob:
    job: Job
    texts: list[Text]
    queued_at: float
    passed_at: float = -math.inf
    """When another job of its request last ended. So requests take turns, however large."""
    started_at: float | None = None
    results: list[bytes] = field(default_factory=list)
    """Of its first texts."""
    computed: int = 0
    """Their tokens."""

    @property
    def turn(self) -> float:
        delay = self.job.priority * SECONDS_PER_PRIORITY + len(self.job.prompt) * _SECONDS_PER_TOKEN
        return max(self.queued_at, self.passed_at) + delay

    @property
    def request(self) -> str:
        """A router numbers a request's jobs after a dash."""
        return self.job.id.rpartition("-")[0] or self.job.id


_Share = tuple[_QueuedJob, Text]


def _remaining(jobs: list[_QueuedJob]) -> Iterator[_Share]:
    return ((queued, text) for queued in jobs for text in queued.texts[len(queued.results) :])


class PoolingEngine:
    """Answers each job with one `Progress`. It keeps nothing between texts. Not thread-safe."""

    transfer = None
    """It has no pages to save or fetch."""

    def __init__(self, runner: PoolingRunner, clock: Callable[[], float] = time.monotonic) -> None:
        self.runner, self._clock = runner, clock
        self._jobs: dict[str, _QueuedJob] = {}
        self._progress: list[Progress] = []
        self._totals = Totals()
        self._pace = Pace(clock)
        self._fair = FairQueue[_Share](lambda s: len(s[1].tokens) / s[0].job.tenant.weight)

    @property
    def has_jobs(self) -> bool:
        return bool(self._jobs or self._progress)

    @property
    def busy(self) -> bool:
        return self.has_jobs

    def ops_run(self) -> int:
        return self.runner.backend.ops_run()

    def submit(self, job: Job, constraint: Constraint | None = None) -> None:
        """Replaces any job of the same id. A bad job ends with an error in the next step."""
        self.cancel(job.id)
        try:
            self._jobs[job.id] = _QueuedJob(job, self._texts_of(job), self._clock() - job.age)
        except InvalidRequestError as error:
            self._progress.append(Progress(id=job.id, position=0, error=error))

    def cancel(self, job_id: str) -> None:
        self._progress = [progress for progress in self._progress if progress.id != job_id]
        self._jobs.pop(job_id, None)

    def step(self) -> list[Progress]:
        """Raises only DeviceFaultError."""
        if shares := list(self._schedule()):
            began = self._clock()
            self._run(shares)
            self._pace.record(sum(len(text.tokens) for _, text in shares), self._clock() - began)
        progress, self._progress = self._progress, []
        return progress

    def load(self) -> Load:
        now, jobs = self._clock(), self._jobs.values()
        waiting = [queued.queued_at for queued in jobs if queued.started_at is None]
        return Load(
            running=len(jobs) - len(waiting),
            waiting=len(waiting),
            uncomputed_tokens=sum(len(queued.job.prompt) - queued.computed for queued in jobs),
            queue_seconds=now - min(waiting, default=now),
            steps_total=self._totals.steps,
            computed_tokens_total=self._totals.computed_tokens,
        )

    def cached_tokens(self, probe: Probe) -> int:
        return 0

    def reset_cache(self) -> None:
        return

    def cache_changes(self) -> dict[int, bool]:
        return {}

    def tier_changes(self) -> dict[tuple[Tier, int], bool]:
        return {}

    def close(self) -> None:
        self._jobs.clear()

    def _texts_of(self, job: Job) -> list[Text]:
        """Refuses what this worker cannot run, whatever the router has checked."""
        if (pack := job.pack) is None or job.images or job.adapter:
            raise InvalidRequestError(
                "This model only embeds or scores texts: it generates nothing, and takes no "
                "images or adapters."
            )
        lengths, seconds = pack.lengths, pack.second_starts or pack.lengths
        if not lengths or sum(lengths) != len(job.prompt) or len(seconds) != len(lengths):
            raise InvalidRequestError("The lengths of the job's texts do not match its tokens.")
        if not 0 <= pack.unpooled < min(lengths):
            raise InvalidRequestError(
                "A text has no tokens to pool; expected one or more.", "input"
            )
        if max(lengths) > (longest := self.runner.limits.longest_text):
            raise ContextLengthError(
                f"A text has {max(lengths)} tokens; the model reads at most {longest}.", "input"
            )
        for token in (min(job.prompt), max(job.prompt)):
            if not 0 <= token < (vocab_size := self.runner.vocab_size):
                raise InvalidRequestError(
                    f"input has the token id {token}; expected 0 to {vocab_size - 1}.", "input"
                )
        texts = np.split(np.array(job.prompt, np.int32), list(accumulate(lengths[:-1])))
        return [Text(*each, pack.unpooled) for each in zip(texts, seconds, strict=True)]

    def _schedule(self) -> Iterator[_Share]:
        limits, tokens, texts = self.runner.limits, 0, 0
        tenants: defaultdict[str, list[_QueuedJob]] = defaultdict(list)
        for queued in sorted(self._jobs.values(), key=lambda each: each.turn):
            tenants[queued.job.tenant.id].append(queued)
        size = limit = self._pace.step_rows(limits.tokens, len(tenants))
        queues = {tenant: _remaining(jobs) for tenant, jobs in tenants.items()}
        taken, done = dict.fromkeys(tenants, 0), 0
        for (queued, text), is_last in self._fair.merge(queues):
            tokens, texts = tokens + len(text.tokens), texts + 1
            if texts > 1 and (tokens > limit or texts > limits.texts):
                return
            if queued.started_at is None:
                queued.started_at = self._clock()
            yield queued, text
            taken[tenant := queued.job.tenant.id] += len(text.tokens)
            if is_last:  # Its tenant now waits only for the step's end.
                done += taken[tenant]
                limit = min(size, done + self._pace.rows_beside(done, 1))

    def _run(self, shares: Sequence[_Share]) -> None:
        """A step that fails is bisected, until only the job that caused it fails."""
        if not (shares := [share for share in shares if share[0].job.id in self._jobs]):
            return
        self._totals.steps += 1
        try:
            rows = self.runner.run([text for _, text in shares])
        except DeviceFaultError:
            raise
        except Exception as error:
            if len(shares) == 1:
                self._fail(shares[0][0].job, error)
                return
        else:
            for (queued, text), row in zip(shares, rows, strict=True):
                self._commit(queued, text, row.astype("<f4"))
            return
        # Outside the handler, whose traceback holds the failed step's memory.
        self._run(shares[: len(shares) // 2])
        self._run(shares[len(shares) // 2 :])

    def _commit(self, queued: _QueuedJob, text: Text, row: NDArray[np.float32]) -> None:
        job = queued.job
        if job.id not in self._jobs:
            return
        if not np.isfinite(row).all():
            error = EngineError("The model's result is not finite. Try --dtype float32.")
            self._fail(job, error)
            return
        queued.results.append(row.tobytes())
        queued.computed += len(text.tokens)
        self._totals.computed_tokens += len(text.tokens)
        if len(queued.results) == len(queued.texts):
            del self._jobs[job.id]
            now, request = self._clock(), queued.request
            for other in self._jobs.values():
                if other.request == request:
                    other.passed_at = now
            assert queued.started_at is not None
            started, vectors = Started(0, queued.started_at - queued.queued_at), queued.results
            self._progress.append(
                Progress(
                    id=job.id, position=0, started=started, finish="stop", vectors=b"".join(vectors)
                )
            )

    def _fail(self, job: Job, error: Exception) -> None:
        fields, cause = {"request_id": job.request_id}, None
        if not isinstance(error, InstepError):
            cause, error = (
                error,
                EngineError(f"The model step failed: {type(error).__name__}: {error}"),
            )
        _log.error("Job %r failed: %s", job.id, error, exc_info=cause, extra=fields)
        del self._jobs[job.id]
        self._progress.append(Progress(id=job.id, position=0, error=error))
