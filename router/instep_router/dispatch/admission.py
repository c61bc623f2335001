"""Bounds the work that the routers have accepted, so that overload is refused at once."""

from collections.abc import Sequence
from itertools import chain

from instep_core.errors import OverloadedError
from instep_core.messages import Job
from instep_core.tenants import Holding, Holdings, Tenant
from instep_router.config import RouterConfig
from instep_router.dispatch.worker_handle import WorkerHandle

_URGENT_SHARE = 1.25
_DEFERRABLE_SHARE = 0.75
# Nothing that was admitted is taken back, so shares may add up to more than a limit for a while.
_MAX_OVERDRAFT = 3
_MAX_PIXEL_OVERDRAFT = 1.25
_RETRY_SECONDS = 1.0, 15.0


class Admission:
    """Admission control: counts the queued choices, tokens and pixels against their limits.

    A queue below its limits takes any request, or small ones would starve the large. A full one
    still takes those of a tenant that holds less than its weighted share.
    """

    def __init__(self, config: RouterConfig) -> None:
        self._config = config
        self._jobs = 0
        self._tokens = 0
        self._image_bytes = 0
        self._holdings = Holdings()

    @property
    def empty(self) -> bool:
        return not (self._jobs or self._tokens or self._image_bytes)

    def usage(self, workers: Sequence[WorkerHandle]) -> float:
        """How full the queue is, as a share of the nearest limit."""
        return max(held / limit for _, held, limit in self._limits(workers)) if workers else 0.0

    def check(self, tenant: Tenant, priority: int, workers: Sequence[WorkerHandle]) -> None:
        factor = _URGENT_SHARE if priority < 0 else _DEFERRABLE_SHARE if priority else 1
        limits = self._limits(workers)
        if all(held < limit * min(factor, 1) for _, held, limit in limits):
            return
        own, share = self._standing(tenant, workers)
        if share < 1:  # A priority takes nothing from other tenants.
            factor = min(factor, 1)
        for (unit, held, limit), owned in zip(limits, (own.jobs, own.charge), strict=True):
            limit *= factor
            within_share = share < 1 and owned < limit * share
            if held < limit or (within_share and (not owned or held < limit * _MAX_OVERDRAFT)):
                continue
            whose = f" at priority {priority}" if factor != 1 else ""
            part = f" This key has {owned}, and its share is {limit * share:.0f}." * (share < 1)
            raise OverloadedError(
                f"The queue is full: it holds {held} {unit}, and the limit is "
                f"{limit:.0f}{whose}.{part} Try again shortly.",
                _retry_after(workers),
            )

    def admit(self, jobs: Sequence[Job], workers: Sequence[WorkerHandle]) -> None:
        tenant, charge = jobs[0].tenant, sum(job.charge for job in jobs)
        self.check(tenant, jobs[0].priority, workers)
        if (image_bytes := _image_bytes(jobs)) and self._image_bytes:
            self._check_pixels(tenant, image_bytes, workers)
        self._image_bytes += image_bytes
        self._jobs += len(jobs)
        self._tokens += charge
        self._holdings.add(tenant, len(jobs), charge, image_bytes)

    def end(self, jobs: Sequence[Job]) -> None:
        """Gives back their tokens when the workers are done, however slowly the answer is read."""
        self._tokens -= (charge := sum(job.charge for job in jobs))
        self._holdings.add(jobs[0].tenant, charge=-charge)

    def release(self, jobs: Sequence[Job]) -> None:
        """Gives back their places and pixels, once the answer has been read or dropped."""
        self._image_bytes -= (image_bytes := _image_bytes(jobs))
        self._jobs -= len(jobs)
        self._holdings.add(jobs[0].tenant, -len(jobs), image_bytes=-image_bytes)

    def _check_pixels(self, tenant: Tenant, added: int, workers: Sequence[WorkerHandle]) -> None:
        total, limit = self._image_bytes + added, self._config.max_queued_image_bytes
        if total <= limit:
            return
        own, share = self._standing(tenant, workers)
        if own.image_bytes + added > limit * share or total > limit * _MAX_PIXEL_OVERDRAFT:
            raise OverloadedError(
                f"The queue is full: it holds {self._image_bytes} bytes of pixels, this request "
                f"adds {added}, and the limit is {limit}. Try again shortly.",
                _retry_after(workers),
            )

    def _standing(self, tenant: Tenant, workers: Sequence[WorkerHandle]) -> tuple[Holding, float]:
        """What it holds through all routers, and its part of the weight of those that hold any."""
        _, jobs, charge, image_bytes = self._holdings.of(tenant)
        weights = {holding.tenant.id: holding.tenant.weight for holding in self._holdings}
        for holding in chain.from_iterable(worker.other_holdings for worker in workers):
            weights[holding.tenant.id] = holding.tenant.weight
            if holding.tenant.id == tenant.id:
                jobs, charge = jobs + holding.jobs, charge + holding.charge
        weights[tenant.id] = tenant.weight
        return Holding(tenant, jobs, charge, image_bytes), tenant.weight / sum(weights.values())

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
