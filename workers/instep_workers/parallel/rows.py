"""Copies of pages to and from a worker's other ranks, beside their steps."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np

from instep_core.errors import EngineError
from instep_core.peers import BlockData
from instep_workers.kv_transfer.lanes import Lane
from instep_workers.kv_transfer.memory import Fill, HostRows, LocalMemory, RankMemory
from instep_workers.parallel.group import Aside, Follower, Leader

_POLL_SECONDS = 0.2


@dataclass(frozen=True, slots=True)
class Settle:
    """A command that takes its turn among the steps, and is answered once they have run."""

    ticket: int


@dataclass(frozen=True, slots=True)
class _Copy(Aside):
    """Writes `rows`, or reads if there are none."""

    ticket: int
    slots: bool
    numbers: Sequence[int]
    rows: BlockData | None = None


@dataclass(frozen=True, slots=True)
class _Copied(Aside):
    ticket: int
    result: BlockData | EngineError | None


class RemoteMemory(RankMemory):
    """Rank 0's access to another rank's pages and slots."""

    def __init__(self, leader: Leader, rank: int, row_bytes: tuple[int, int]) -> None:
        self._leader, self._rank, self._row_bytes = leader, rank, row_bytes
        self._tickets = count()
        self._answers: dict[int, Future[BlockData | EngineError | None]] = {}
        leader.on_aside[rank, _Copied] = self._deliver

    def settle(self) -> Callable[[], object]:
        return self._call(Settle(next(self._tickets)))

    def read(self, slots: bool, numbers: Sequence[int]) -> Callable[[], HostRows]:
        return self._call(_Copy(next(self._tickets), slots, numbers))

    def write(self, slots: bool, numbers: Sequence[int], fill: Fill) -> Callable[[], object]:
        rows = np.zeros((len(numbers), self._row_bytes[slots]), np.uint8)
        fill(list(rows))
        return self._call(_Copy(next(self._tickets), slots, numbers, rows))

    def _call(self, message: Settle | _Copy) -> Callable[[], HostRows]:
        answer = self._answers[message.ticket] = Future()
        self._leader.send(self._rank, message)

        def wait() -> HostRows:
            while True:
                self._leader.check()
                try:
                    result = answer.result(_POLL_SECONDS)
                except TimeoutError:
                    continue
                if isinstance(result, EngineError):
                    raise result
                return [] if result is None else list(result)

        return wait

    def _deliver(self, message: Aside) -> None:
        assert isinstance(message, _Copied)
        self._answers.pop(message.ticket).set_result(message.result)


class LeaderMemory(RankMemory):
    """Rank 0's own memory. In a pipeline, rank 0 runs its part of a step after starting it."""

    def __init__(
        self, memory: LocalMemory, leader: Leader, caught_up: Callable[[], threading.Event]
    ):
        self._memory, self._leader, self._caught_up = memory, leader, caught_up

    def settle(self) -> Callable[[], object]:
        def wait() -> None:
            caught_up = self._caught_up()
            while not caught_up.wait(_POLL_SECONDS):
                self._leader.check()
            self._memory.settle()()

        return wait

    def read(self, slots: bool, numbers: Sequence[int]) -> Callable[[], HostRows]:
        return self._memory.read(slots, numbers)

    def write(self, slots: bool, numbers: Sequence[int], fill: Fill) -> Callable[[], object]:
        return self._memory.write(slots, numbers, fill)


class RowServer:
    """Another rank's end of `RemoteMemory`. It copies on threads of its own."""

    def __init__(self, follower: Follower, memory: LocalMemory) -> None:
        self._follower, self._memory = follower, memory
        self._lane = Lane("kv-rows", 4)
        follower.on_aside[0, _Copy] = self.serve

    def serve(self, message: Aside | Settle) -> None:
        assert isinstance(message, Settle | _Copy)
        self._lane.add(message, partial(self._answer, message))

    def _answer(self, message: Settle | _Copy) -> None:
        result: BlockData | EngineError | None = None
        try:
            if isinstance(message, Settle):
                self._memory.settle()()
            elif message.rows is None:
                result = np.stack(self._memory.read(message.slots, message.numbers)())
            else:
                fill = partial(_copy_rows, message.rows)
                self._memory.write(message.slots, message.numbers, fill)()
        except Exception as error:
            result = EngineError(f"Rank {self._follower.rank} failed to copy pages: {error}")
        self._follower.send(_Copied(message.ticket, result))


def _copy_rows(rows: BlockData, into: HostRows) -> None:
    for own, row in zip(into, rows, strict=True):
        own[...] = row
