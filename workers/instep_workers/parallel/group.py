"""The process group of one worker. Rank 0 sends commands, and the loss of any rank ends them
all."""

import re
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from queue import SimpleQueue
from typing import TypeVar, cast

from instep_core.config import EngineConfig
from instep_core.errors import ConfigError, DeviceFaultError, InstepError
from instep_core.runtime.timers import AwakeClock
from instep_kernels.gpu.device import Gpu
from instep_workers.fingerprint import source_digest
from instep_workers.parallel.channel import Channel
from instep_workers.parallel.communicator import Communicator, reach_store, serve_store
from instep_workers.parallel.rendezvous import Rendezvous, call_leader
from instep_workers.parallel.spawn import LocalRanks
from instep_workers.sharding.ranks import Ranks
from instep_workers.sharding.shard import Shard

_T = TypeVar("_T")
# A failed transfer waits this long for its cause, which comes over the control channel.
_CAUSE_SECONDS = 2.0
_POLL_SECONDS = 0.2
_LONGEST_ACCEPT_SECONDS = 15.0
_PROGRESS_SECONDS = 0.2


@dataclass(frozen=True, slots=True)
class _Shutdown:
    error: InstepError


@dataclass(frozen=True, slots=True)
class _Progress:
    ops_run: int
    """Since the last one."""


class Aside:
    """A message that is handled as it arrives, and does not wait its turn among the steps."""

    __slots__ = ()


class ClosedError(DeviceFaultError):
    """Rank 0 has closed the worker."""


class GroupMember(Ranks):
    """One rank of a multi-process worker: its control channels, communicator and failure state."""

    communicator: Communicator | None = None
    _store: object = None

    def __init__(self, config: EngineConfig, rank: int) -> None:
        self.rank, self.shard = rank, Shard.of(config, rank)
        # Ranks send one another private types, so they need the very same source.
        build = source_digest("instep_workers") + source_digest("instep_kernels")
        self._handshake = f"{build}/{config.tensor_parallel}x{config.pipeline_parallel}"
        self._channels: dict[int, Channel] = {}
        self._inboxes: dict[int, SimpleQueue[object]] = {}
        self.on_aside: dict[tuple[int, type[Aside]], Callable[[Aside], None]] = {}
        """The handler of each other rank's asides of each type. It must not wait."""
        self._error: InstepError | None = None
        self._ending = threading.Lock()
        self._ended = threading.Event()
        self.others_ops_run = 0
        """What the other ranks have reported to rank 0. Only its growth means anything."""

    def connect(self, gpu: Gpu, step_timeout: float | None = None) -> None:
        store = serve_store(self.hosts[0]) if self.rank == 0 else None
        told = self.all_gather_object((gpu.device.type, store and store.port, step_timeout))
        if len({kind for kind, _, _ in told}) > 1:
            raise ConfigError("Some ranks have a GPU and some have none. Name one --device.")
        _, port, timeout = told[0]
        assert port and timeout, "rank 0 knows both"
        store = store or reach_store(self.hosts[0], port)
        with self.in_lockstep():
            self.communicator = Communicator(store, self.shard, self.hosts[self.rank], gpu, timeout)
            self.communicator.try_links()
        self._store = store
        if self.shard.tp_size > 1:
            self.shard = replace(self.shard, tp_group=self.communicator)

    def check(self) -> None:
        if self._error:
            raise self._error

    @contextmanager
    def in_lockstep(self) -> Iterator[None]:
        """Surrounds work that ranks do together. A failure inside it ends the whole group."""
        self.check()
        try:
            yield
        except Exception as error:
            # A transfer that the traceback kept would hold the connections open after `close`.
            traceback.clear_frames(error.__traceback__)
            self._ended.wait(_CAUSE_SECONDS)
            self._end(self._fault_from(error))
            assert self._error is not None
            raise self._error from error

    def close(self, cause: BaseException | None = None) -> None:
        """Ends the group, and sends the other ranks the cause."""
        if isinstance(cause, ConfigError):
            self._end(cause)
        self._end(self._fault_from(cause) if cause else ClosedError("The worker was closed."))
        if self.communicator:
            self.communicator.close()
        self._store = None
        for channel in self._channels.values():
            channel.close()

    def _fault_from(self, error: BaseException) -> DeviceFaultError:
        # Gloo begins with a place in its source.
        cause = re.sub(r"^\[.*?\] ", "", str(error).partition("\n")[0])
        return DeviceFaultError(f"{self._name(self.rank)} failed: {type(error).__name__}: {cause}")

    def _name(self, rank: int) -> str:
        return f"Rank {rank} (on {self.hosts[rank]})" if rank < len(self.hosts) else f"Rank {rank}"

    def _listen(self, rank: int) -> None:
        inbox = self._inboxes[rank]

        def deliver(message: object) -> None:
            if message is None:
                self._end(DeviceFaultError(f"{self._name(rank)} was lost, and its worker with it."))
            elif isinstance(message, _Shutdown):
                self._end(message.error)
            elif isinstance(message, _Progress):
                self.others_ops_run += message.ops_run
            elif isinstance(message, Aside):
                self.on_aside[rank, type(message)](message)
            else:
                inbox.put(message)

        self._channels[rank].listen(deliver)

    def _receive(self, rank: int) -> object:
        self.check()
        message = self._inboxes[rank].get()
        self.check()
        return message

    def _end(self, error: InstepError) -> None:
        """The first cause is the one that every rank reports."""
        with self._ending:
            if self._error:
                return
            self._error = error
        self._ended.set()
        for inbox in self._inboxes.values():
            inbox.put(None)
        self._on_end(error)
        if self.communicator:
            self.communicator.abort()
        for channel in self._channels.values():
            channel.hang_up(_Shutdown(error))

    def _on_end(self, error: InstepError) -> None:
        return


class Leader(GroupMember):
    """Rank 0, which has a channel to every other rank."""

    def __init__(
        self, config: EngineConfig, on_lost: Callable[[DeviceFaultError], None] | None
    ) -> None:
        super().__init__(config, 0)
        self._config, self._on_lost = config, on_lost
        self.local_ranks: LocalRanks | None = None
        """The other ranks' processes, if this rank started them."""

    def gather(self, rendezvous: Rendezvous, *, spawn: str | None) -> None:
        """Waits for the other ranks. If `spawn` names a main module, it starts them here."""
        config, hosts = self._config, {0: rendezvous.host}
        if spawn:
            self.local_ranks = LocalRanks(config, rendezvous.address, spawn)
        clock = AwakeClock(longest_gap=_LONGEST_ACCEPT_SECONDS)
        deadline = clock() + rendezvous.join_timeout
        while missing := [rank for rank in range(config.ranks) if rank not in hosts]:
            if self.local_ranks:
                self.local_ranks.check()
            if clock() > deadline:
                raise DeviceFaultError(
                    f"Rank {missing[0]} did not join within {rendezvous.join_timeout:g} s."
                )
            if (channel := rendezvous.accept(_POLL_SECONDS)) is None:
                continue
            rank, host, handshake = cast(tuple[int, str, str], channel.receive() or (0, "", ""))
            if rank not in missing:
                channel.close()
                raise DeviceFaultError(f"A rank was lost as it joined, or came twice ({rank}).")
            self._channels[rank], self._inboxes[rank], hosts[rank] = channel, SimpleQueue(), host
            if handshake != self._handshake:
                raise ConfigError(
                    f"Rank {rank} (on {host}) has another version of instep, or another layout, "
                    "than rank 0. Install the same version on every machine."
                )
        self.hosts = tuple(hosts[rank] for rank in range(config.ranks))
        for rank in self._channels:
            self.send(rank, self.hosts)
            self._listen(rank)

    def all_gather_object(self, value: _T) -> list[_T]:
        values = [value, *(cast(tuple[_T], sent)[0] for sent in self.receive_from_all())]
        for rank in self._channels:
            self.send(rank, values)
        return values

    def send(self, rank: int, message: object) -> None:
        self._channels[rank].send(message)

    def receive_from_all(self) -> list[object]:
        """Waits for the next message of each other rank."""
        return [self._receive(rank) for rank in sorted(self._channels)]

    def close(self, cause: BaseException | None = None) -> None:
        self._on_lost = None
        super().close(cause)
        if self.local_ranks:
            self.local_ranks.stop()

    def _on_end(self, error: InstepError) -> None:
        if isinstance(error, ClosedError):
            return
        if self.local_ranks:
            self.local_ranks.kill()
        if self._on_lost and isinstance(error, DeviceFaultError):
            self._on_lost(error)


class Follower(GroupMember):
    """Any rank but 0, with one channel to the leader."""

    def join(self, address: str, host: str) -> None:
        self._channels[0], self._inboxes[0] = call_leader(address), SimpleQueue()
        self._channels[0].send((self.rank, host, self._handshake))
        self._listen(0)
        self.hosts = cast(tuple[str, ...], self.receive())

    def all_gather_object(self, value: _T) -> list[_T]:
        self.send((value,))
        return cast(list[_T], self.receive())

    def send(self, message: object) -> None:
        self._channels[0].send(message)

    def receive(self) -> object:
        return self._receive(0)

    def report_progress(self, ops_run: Callable[[], int]) -> None:
        """Until the worker ends. Rank 0 idles while earlier stages compute, which is no stall."""

        def report() -> None:
            told = ops_run()
            while not self._ended.wait(_PROGRESS_SECONDS):
                if (now := ops_run()) > told:
                    self._channels[0].send(_Progress(now - told))
                    told = now

        threading.Thread(target=report, name="instep-progress", daemon=True).start()
