"""Bounds the work that a router has accepted, so that overload is refused at once."""

from collections.abc import Sequence

from instep_core.errors import OverloadedError
from instep_core.messages import Job, WorkerInfo
from instep_router.config import RouterConfig

# Most answers end long before `max_tokens`, which by default is the whole context.
_EXPECTED_ANSWER_TOKENS = 256
_SMALLEST_CHARGE = 64


class Admission:
    def __init__(self, config: RouterConfig) -> None:
        self._config = config
        self._jobs = 0
        self._tokens = 0
        self._image_bytes = 0

    def admit(self, jobs: Sequence[Job], workers: Sequence[WorkerInfo]) -> None:
        tokens = sum(map(_charge, jobs))
        job_limit = self._config.max_jobs_per_worker * len(workers)
        token_limit = int(self._config.max_queued_caches * sum(w.cache_tokens for w in workers))
        # An idle router takes any valid request, or a large one could never be served.
        if self._jobs and self._jobs + len(jobs) > job_limit:
            raise OverloadedError(
                f"The queue is full: it holds {self._jobs} choices, this request adds "
                f"{len(jobs)}, and the limit is {job_limit}. Try again shortly."
            )
        if self._jobs and self._tokens + tokens > token_limit:
            raise OverloadedError(
                f"The queue is full: it holds {self._tokens} tokens, this request adds "
                f"{tokens}, and the limit is {token_limit}. Try again shortly."
            )
        image_bytes, image_limit = _image_bytes(jobs), self._config.max_queued_image_bytes
        if image_bytes and self._image_bytes and self._image_bytes + image_bytes > image_limit:
            raise OverloadedError(
                f"The queue is full: it holds {self._image_bytes} bytes of pixels, this request "
                f"adds {image_bytes}, and the limit is {image_limit}. Try again shortly."
            )
        self._image_bytes += image_bytes
        self._jobs += len(jobs)
        self._tokens += tokens

    def release(self, jobs: Sequence[Job]) -> None:
        self._image_bytes -= _image_bytes(jobs)
        self._jobs -= len(jobs)
        self._tokens -= sum(map(_charge, jobs))


def _image_bytes(jobs: Sequence[Job]) -> int:
    """The choices of one prompt share its pixels."""
    return sum(len(image.pixels) for job in jobs if job.choice == 0 for image in job.images)


def _charge(job: Job) -> int:
    answer = min(job.sampling.max_tokens, _EXPECTED_ANSWER_TOKENS)
    return max(len(job.prompt) + answer, _SMALLEST_CHARGE)
