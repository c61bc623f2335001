"""One rank of a worker as a Ray actor. Routers talk only to rank 0.

It imports the engine only as it loads: the supervisor and the routers need no torch.
"""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import ray

from instep_cluster.config import MAX_ROUTERS, NEVER_MS
from instep_cluster.process.gc_freeze import importing, settle
from instep_cluster.process.machine import full_disks
from instep_cluster.process.progress import BarAsLines, LinesAsLog
from instep_core.config import EngineConfig
from instep_core.errors import DeviceFaultError
from instep_core.messages import Command, Load, Report, WorkerInfo
from instep_core.protocol import check_protocol
from instep_core.runtime.logs import LogFormat, set_up_logging
from instep_core.runtime.timers import AwakeClock

if TYPE_CHECKING:
    from instep_workers.parallel.rendezvous import Rendezvous
    from instep_workers.worker import Worker

# In an upgrade, a whole set of new routers starts beside the old.
MAX_LINKS = 2 * MAX_ROUTERS
# Each router holds a thread in `receive` and one in `await_drain`.
THREADS = 2 * MAX_LINKS + 16
# A call that waits returns this often, so that a router that has died leaves no thread held.
WAIT_SECONDS = 5.0

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Heartbeat:
    load: Load | None
    """None while loading, and for any rank but 0."""
    draining: bool
    routers: int
    full_disks: str


class WorkerActor:
    _worker: "Worker"

    def __init__(
        self, name: str, log_format: LogFormat, stall_timeout: float, drain_timeout: float
    ) -> None:
        set_up_logging(log_format, name)
        # Ray sets this to 1, which would load the model on one thread.
        os.environ.pop("OMP_NUM_THREADS", None)
        self._stall_timeout = stall_timeout
        self._drain_timeout = drain_timeout
        # Pulses and polls read it at least this often.
        self._clock = AwakeClock(stall_timeout / 4)
        self._rendezvous: Rendezvous | None = None
        self._loaded = threading.Event()
        self._draining = threading.Event()
        self._drain_ends = 0.0
        self._heard: dict[int, float] = {}
        """When each link last polled."""

    def greet(self, protocol: str) -> None:
        """The supervisor's first call. It carries no message, so any version can read it."""
        check_protocol(protocol)

    def meet(self) -> str:
        """Returns where the other ranks find this one. That holds a secret."""
        with importing():
            from instep_workers.parallel.rendezvous import Rendezvous

        # The supervisor finds a frozen rank. Gloo's own timeout would count a pause of all ranks.
        self._rendezvous = Rendezvous(host=_node_ip(), step_timeout=NEVER_MS // 1000)
        return self._rendezvous.address

    def load(self, config: EngineConfig) -> WorkerInfo:
        with importing():
            from instep_workers.worker import Worker

        with contextlib.redirect_stderr(BarAsLines(LinesAsLog(logger))):
            self._worker = Worker(config, self._rendezvous, lease_seconds=self._stall_timeout)
        settle()
        self._loaded.set()
        return self._worker.info

    def follow(self, config: EngineConfig, rank: int, address: str) -> None:
        """Runs as long as the worker does."""
        with importing():
            from instep_workers.startup.build import follow

        with contextlib.redirect_stderr(BarAsLines(LinesAsLog(logger))):
            follow(config, rank, address, host=_node_ip())
        raise DeviceFaultError(f"Rank {rank} stopped.")

    def pulse(self, wait: float) -> Heartbeat:
        """Waits first, so that a call is always in flight to fail at the moment of death."""
        if self._draining.is_set():
            time.sleep(wait / 10)
        else:
            self._draining.wait(wait)
        now = self._clock()
        for link, heard in list(self._heard.items()):
            if now - heard > self._stall_timeout:
                self._heard.pop(link, None)
        load = self._worker.load() if self._loaded.is_set() else None
        return Heartbeat(load, self._draining.is_set(), len(self._heard), full_disks())

    def drain(self) -> None:
        if not self._draining.is_set():
            self._drain_ends = self._clock() + self._drain_timeout
            self._draining.set()

    def await_drain(self) -> float | None:
        """The seconds that running requests have left, or None if no drain has begun."""
        if self._draining.wait(WAIT_SECONDS):
            return max(0.0, self._drain_ends - self._clock())
        return None

    def connect(self, protocol: str) -> tuple[int, WorkerInfo] | None:
        """A new link, or None if this worker should get no requests now.

        Raises ConfigError if the router's protocol is not this worker's.
        """
        check_protocol(protocol)
        if not self._loaded.wait(WAIT_SECONDS) or self._draining.is_set():
            return None
        if self._worker.load().stalled_seconds >= self._stall_timeout / 2:
            return None
        link = self._worker.connect()
        self._heard[link] = self._clock()
        if len(self._heard) > MAX_LINKS:
            logger.warning(
                "%d routers use this worker, and more than %d delay its tokens. Run fewer routers.",
                len(self._heard),
                MAX_LINKS,
            )
        return link, self._worker.info

    def send(self, link: int, commands: Sequence[Command]) -> None:
        self._worker.send(link, commands)

    def receive(self, link: int, timeout: float) -> Report:
        if link in self._heard:
            self._heard[link] = self._clock()
        return self._worker.receive(link, timeout)

    def disconnect(self, link: int) -> None:
        self._heard.pop(link, None)
        self._worker.disconnect(link)


def _node_ip() -> str:
    return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]
