"""One rank of a worker as a Ray actor. Routers talk only to rank 0.

It imports the engine only as it loads: the supervisor and the routers need no torch.
"""

import asyncio
import contextlib
import logging
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar

import ray

from instep_cluster.actors.adapter_pieces import Assembly, Piece
from instep_cluster.actors.peers import RayPeers
from instep_cluster.config import MAX_ROUTERS, NEVER_MS
from instep_cluster.process.activity import Activity
from instep_cluster.process.gc_freeze import importing, settle
from instep_cluster.process.machine import full_disks
from instep_cluster.process.progress import BarAsLines, LinesAsLog
from instep_cluster.process.threads import off_loop
from instep_core.config import EngineConfig
from instep_core.errors import DeviceFaultError, OverloadedError
from instep_core.kv_messages import BlockOffer, BlockQuery
from instep_core.messages import Command, Load, Report, WorkerInfo
from instep_core.peers import BlockData
from instep_core.protocol import check_protocol
from instep_core.runtime.logs import LogFormat, set_up_logging
from instep_core.runtime.timers import AwakeClock

if TYPE_CHECKING:
    from instep_workers.parallel.rendezvous import Rendezvous
    from instep_workers.worker import Worker

# In an upgrade, a whole set of new routers starts beside the old.
MAX_LINKS = 2 * MAX_ROUTERS
# A call that waits returns this often, so that a router that has died leaves no call open.
WAIT_SECONDS = 5.0
# Ray runs 1,000 of an actor's calls at once, and those of peers must leave room for the routers'.
MAX_PEER_CALLS = 256

T = TypeVar("T")

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Drain:
    """How a worker leaves."""

    seconds: float | None = None
    """What running requests get to finish. None is `--drain-timeout`."""
    replaced: bool = False
    """Whether another takes its place, for which routers with no other worker hold requests."""


@dataclass(frozen=True, slots=True)
class Heartbeat:
    """A rank's answer to the supervisor's health check."""

    load: Load | None
    """None while loading, and for any rank but 0."""
    drain_seconds: float | None
    """What is left of its drain, which may be less than 0. None before one begins."""
    routers: int
    full_disks: str
    idle_seconds: float
    """For how long it has moved no data, while it loads."""
    wants_successor: bool
    """Set once for each call of `ask_for_successor`."""


class WorkerActor:
    """A Ray actor that hosts one rank of a worker.

    Every method is a coroutine. A threaded actor would need a fixed thread for each call that the
    most routers could hold open, and since Ray uses them all in turn, each would grow a heap.
    """

    _worker: "Worker"

    def __init__(
        self,
        name: str,
        log_format: LogFormat,
        stall_timeout: float,
        drain_timeout: float,
        prefill_only: bool = False,
        namespace: str | None = None,
    ) -> None:
        set_up_logging(log_format, name)
        # Ray sets this to 1, which would load the model on one thread.
        os.environ.pop("OMP_NUM_THREADS", None)
        self._stall_timeout = stall_timeout
        self._drain_timeout = drain_timeout
        self._prefill_only = prefill_only
        self._peers = RayPeers(namespace)
        # Heartbeats and polls read it at least this often.
        self._clock = AwakeClock(stall_timeout / 4)
        # It starts a thread only when none is idle, so there is about one for each router.
        self._threads = ThreadPoolExecutor(MAX_LINKS, "instep-poll")
        self._peer_threads = ThreadPoolExecutor(MAX_PEER_CALLS, "instep-peer")
        self._peer_calls = 0
        self._rendezvous: Rendezvous | None = None
        self._loaded = asyncio.Event()
        self._draining = asyncio.Event()
        self._drain_ends = math.inf
        self._replaced = self._wants_successor = False
        self._activity = Activity(self._clock)
        self._weights = ""
        self._last_poll: dict[int, float] = {}
        """When each link last polled."""
        self._arriving = Assembly()

    async def greet(self, protocol: str) -> None:
        """The supervisor's first call. Its name and argument never change between versions."""
        check_protocol(protocol)

    async def open_rendezvous(self) -> str:
        """Returns the address at which the other ranks join this one. It holds a secret."""
        self._rendezvous = await off_loop(_open_rendezvous)
        return self._rendezvous.address

    async def load(self, config: EngineConfig, weights: str = "") -> WorkerInfo:
        """`weights` is the id of the order that `config` follows."""
        self._weights = weights
        self._worker = await asyncio.wrap_future(self._threads.submit(self.build_worker, config))
        self._loaded.set()
        return self._worker.info

    def build_worker(self, config: EngineConfig) -> "Worker":
        """The blocking part of `load`. A subclass may build a worker without a real model."""
        with importing():
            from instep_workers.worker import Worker

        with contextlib.redirect_stderr(BarAsLines(LinesAsLog(logger))):
            worker = Worker(
                config,
                self._rendezvous,
                lease_seconds=self._stall_timeout,
                peers=self._peers,
                remote=True,
            )
        settle()
        return worker

    async def follow(self, config: EngineConfig, rank: int, address: str) -> None:
        """Runs the steps that rank 0 sends, for as long as the worker lives."""
        await off_loop(lambda: _follow(config, rank, address))
        raise DeviceFaultError(f"Rank {rank} stopped.")

    async def heartbeat(self, wait: float) -> Heartbeat:
        """Waits first, so that a call is always in flight to fail at the moment of death."""
        if self._draining.is_set():
            await asyncio.sleep(wait / 10)
        else:
            await _is_set_within(self._draining, wait)
        oldest = self._clock() - self._stall_timeout
        self._last_poll = {link: at for link, at in self._last_poll.items() if at >= oldest}
        for link in self._arriving.keys() - self._last_poll.keys():
            del self._arriving[link]
        load = self._worker.load() if self._loaded.is_set() else None
        wants_successor, self._wants_successor = self._wants_successor, False
        return Heartbeat(
            load=load,
            drain_seconds=self._drain_ends - self._clock() if self._draining.is_set() else None,
            routers=len(self._last_poll),
            full_disks=full_disks(),
            idle_seconds=0.0 if load else self._activity.idle_seconds(),
            wants_successor=wants_successor,
        )

    async def ask_for_successor(self) -> None:
        """Has the supervisor drain this worker once another is ready in its place."""
        self._wants_successor = True

    async def drain(self, drain: Drain) -> None:
        """A later call can only shorten the drain."""
        seconds = self._drain_timeout if drain.seconds is None else drain.seconds
        self._drain_ends = min(self._drain_ends, self._clock() + seconds)
        if not self._draining.is_set():
            self._replaced = drain.replaced
            self._draining.set()

    async def await_drain(self) -> tuple[float, bool] | None:
        """The seconds that running requests have left, and whether a successor follows.

        None if no drain has begun.
        """
        if await _is_set_within(self._draining, WAIT_SECONDS):
            return max(0.0, self._drain_ends - self._clock()), self._replaced
        return None

    async def connect(self, protocol: str) -> tuple[int, WorkerInfo] | None:
        """A new link, or None if this worker should get no requests now.

        Raises ConfigError if the router's protocol is not this worker's.
        """
        check_protocol(protocol)
        if not await _is_set_within(self._loaded, WAIT_SECONDS) or self._draining.is_set():
            return None
        if self._worker.load().stalled_seconds >= self._stall_timeout / 2:
            return None
        link = self._worker.connect()
        self._last_poll[link] = self._clock()
        if len(self._last_poll) > MAX_LINKS:
            logger.warning(
                "%d routers use this worker, and more than %d delay its tokens. Run fewer routers.",
                len(self._last_poll),
                MAX_LINKS,
            )
        info = self._worker.info
        return link, replace(info, prefill_only=self._prefill_only, weights=self._weights)

    async def send(self, link: int, commands: Sequence[Command]) -> None:
        self._worker.send(link, commands)

    async def send_adapter(self, link: int, piece: Piece) -> None:
        if whole := self._arriving.add(link, piece):
            self._worker.send(link, [whole])

    async def receive(self, link: int, wait: float) -> Report:
        """A long poll for the link's next report."""
        if link in self._last_poll:
            self._last_poll[link] = self._clock()
        return await asyncio.wrap_future(self._threads.submit(self._worker.receive, link, wait))

    async def disconnect(self, link: int) -> None:
        self._last_poll.pop(link, None)
        self._worker.disconnect(link)

    async def offer_blocks(self, query: BlockQuery) -> BlockOffer:
        return await self._serve_peer(lambda: self._worker.offer_blocks(query))

    async def read_blocks(self, keys: Sequence[bytes]) -> Sequence[BlockData | None]:
        return await self._serve_peer(lambda: self._worker.read_blocks(keys))

    async def close(self) -> None:
        """Stops the engine, which first writes what it has cached to its disk tier."""
        await off_loop(self._worker.close)

    async def _serve_peer(self, call: Callable[[], T]) -> T:
        if self._peer_calls >= MAX_PEER_CALLS:
            raise OverloadedError(f"{MAX_PEER_CALLS} calls for pages are open, which is the limit.")
        self._peer_calls += 1
        try:
            return await asyncio.wrap_future(self._peer_threads.submit(call))
        finally:
            self._peer_calls -= 1


async def _is_set_within(event: asyncio.Event, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


def _open_rendezvous() -> "Rendezvous":
    with importing():
        from instep_workers.parallel.rendezvous import Rendezvous

    # The supervisor finds a frozen rank. Gloo's own timeout would count a pause of all ranks.
    return Rendezvous(host=_node_ip(), step_timeout=NEVER_MS // 1000)


def _follow(config: EngineConfig, rank: int, address: str) -> None:
    with importing():
        from instep_workers.startup.build import follow

    with contextlib.redirect_stderr(BarAsLines(LinesAsLog(logger))):
        follow(config, rank, address, host=_node_ip())


def _node_ip() -> str:
    return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]
