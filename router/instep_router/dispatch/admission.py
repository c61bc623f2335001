"""Bounds the work that the routers have accepted, so that overload is refused at once."""

from collections.abc import Sequence

from instep_core.errors import OverloadedError
from instep_core.messages import Job
from instep_router.config import RouterConfig
from instep_router.dispatch.worker_handle import WorkerHandle

_URGENT_SHARE = 1.25
_DEFERRABLE_SHARE = 0.75
_RETRY_SECONDS = 1.0, 15.0


class Admission:
    """Admission control: counts the queued choices, tokens and pixels against their limits.

    A queue below its limits takes any request, or small ones would starve the large.
    """

    def __init__(self, config: RouterConfig) -> None:
        self._config = config
        self._jobs = 0
        self._tokens = 0
        self._image_bytes = 0

    @property
    def empty(self) -> bool:
        return not (self._jobs or self._tokens or self._image_bytes)

    def usage(self, workers: Sequence[WorkerHandle]) -> float:
        """How full the queue is, as a share of the nearest limit."""
        return max(held / limit for _, held, limit in self._limits(workers)) if workers else 0.0

    def check(self, priority: int, workers: Sequence[WorkerHandle]) -> None:
        share = _URGENT_SHARE if priority < 0 else _DEFERRABLE_SHARE if priority else 1
        for unit, held, limit in self._limits(workers):
            if held >= limit * share:
                whose = f" at priority {priority}" if priority else ""
                raise OverloadedError(
                    f"The queue is full: it holds {held} {unit}, and the limit is "
                    f"{limit * share:.0f}{whose}. Try again shortly.",
                    _retry_after(workers),
                )

    def admit(self, jobs: Sequence[Job], workers: Sequence[WorkerHandle]) -> None:
        self.check(jobs[0].priority, workers)
        image_bytes, image_limit = _image_bytes(jobs), self._config.max_queued_image_bytes
        if image_bytes and self._image_bytes and self._image_bytes + image_bytes > image_limit:
            raise OverloadedError(
                f"The queue is full: it holds {self._image_bytes} bytes of pixels, this request "
                f"adds {image_bytes}, and the limit is {image_limit}. Try again shortly.",
                _retry_after(workers),
            )
        self._image_bytes += image_bytes
        self._jobs += len(jobs)
        self._tokens += sum(job.charge for job in jobs)

    def end(self, jobs: Sequence[Job]) -> None:
        """Gives back their tokens when the workers are done, however slowly the answer is read."""
        self._tokens -= sum(job.charge for job in jobs)

    def release(self, jobs: Sequence[Job]) -> None:
        """Gives back their places and pixels, once the answer has been read or dropped."""
        self._image_bytes -= _image_bytes(jobs)
        self._jobs -= len(jobs)

    def _limits(self, workers: Sequence[WorkerHandle]) -> list[tuple[str, int, float]]:
        jobs, tokens, cache_tokens = self._jobs, self._tokens, 0
        for worker in workers:
            jobs += worker.other_jobs
            tokens += worker.other_charge
            cache_tokens += worker.info.cache_tokens
        return [
            ("choices", jobs, self._config.max_jobs_per_worker * len(workers)),
            ("tokens", tokens, self._config.max_queued_caches * cache_tokens),
        ]


def _retry_after(workers: Sequence[WorkerHandle]) -> float:
    """About when a quarter of the shortest queue will have gone."""
    shortest, longest = _RETRY_SECONDS
    return min(max(min(w.load.queue_seconds for w in workers) / 4, shortest), longest)


def _image_bytes(jobs: Sequence[Job]) -> int:
    """The choices of one prompt share its pixels."""
    return sum(len(image.pixels) for job in jobs if job.choice == 0 for image in job.images)
