"""Gives an adapter to each of a worker's ranks, beside their steps."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from queue import Empty, SimpleQueue

import numpy as np

from instep_core.errors import ConfigError, EngineError, InstepError
from instep_core.peers import BlockData
from instep_workers.engine.adapter_memory import LocalAdapters
from instep_workers.engine.adapter_store import AdapterMemory
from instep_workers.kv_transfer.lanes import Lane
from instep_workers.parallel.group import Aside, Follower, Leader

# Steps share the channel, and wait for at most one piece.
_PIECE_BYTES = 2**20
_POLL_SECONDS = 0.2


@dataclass(frozen=True, slots=True)
class SetAdapter:
    """A command that takes its turn among the steps. With no slot, it drops the adapter."""

    ticket: int
    slot: int | None


@dataclass(frozen=True, slots=True)
class _Piece(Aside):
    """A part of a snapshot. The last is answered once the adapter is prepared."""

    ticket: int
    digest: str
    total: int
    start: int
    data: BlockData


@dataclass(frozen=True, slots=True)
class _Taken(Aside):
    result: int | InstepError = 0
    """The prepared adapter's bytes."""


class GroupAdapters(AdapterMemory):
    """Rank 0's end. Each rank gets the whole snapshot, and keeps its share."""

    def __init__(self, leader: Leader, own: LocalAdapters) -> None:
        self._leader, self._own = leader, own
        self._others = range(1, len(leader.hosts))
        self._answers: SimpleQueue[Aside] = SimpleQueue()
        for rank in self._others:
            leader.on_aside[rank, _Taken] = self._answers.put

    def prepare(self, ticket: int, digest: str, snapshot: BlockData) -> Future[int]:
        return self._own.beside_steps(lambda: self._prepare(ticket, digest, snapshot))

    def install(self, ticket: int) -> int:
        slot = self._own.install(ticket)
        self._tell(SetAdapter(ticket, slot))
        return slot

    def drop(self, ticket: int) -> None:
        self._own.drop(ticket)
        self._tell(SetAdapter(ticket, None))

    def _prepare(self, ticket: int, digest: str, snapshot: BlockData) -> int:
        for start in range(0, len(snapshot), _PIECE_BYTES):
            if start:
                self._collect()
            data = snapshot[start : start + _PIECE_BYTES]
            self._tell(_Piece(ticket, digest, len(snapshot), start, data))
        try:
            own = self._own.pack(ticket, digest, snapshot)
        finally:
            others = self._collect()
        return max(own, others)

    def _tell(self, message: object) -> None:
        for rank in self._others:
            self._leader.send(rank, message)

    def _collect(self) -> int:
        """Waits for every rank's answer before it raises, so that none is left for the next."""
        results: list[int | InstepError] = []
        while len(results) < len(self._others):
            self._leader.check()
            try:
                answer = self._answers.get(timeout=_POLL_SECONDS)
            except Empty:
                continue
            assert isinstance(answer, _Taken)
            results.append(answer.result)
        for result in results:
            if isinstance(result, InstepError):
                raise result
        return max(result for result in results if isinstance(result, int))


class AdapterServer:
    """Another rank's end of `GroupAdapters`."""

    def __init__(self, follower: Follower, own: LocalAdapters) -> None:
        self._follower, self._own = follower, own
        self._snapshot = np.empty(0, np.uint8)
        lane = Lane("adapters", 1)
        follower.on_aside[0, _Piece] = lambda piece: lane.add(piece, self._taker(piece))

    def apply(self, command: SetAdapter) -> None:
        if command.slot is None:
            self._own.drop(command.ticket)
        else:
            self._own.install(command.ticket, command.slot)

    def _taker(self, piece: Aside) -> Callable[[], None]:
        assert isinstance(piece, _Piece)

        def take() -> None:
            result: int | InstepError
            try:
                result = self._take(piece)
            except ConfigError as error:
                result = error
            except Exception as error:
                result = EngineError(f"On rank {self._follower.rank}: {error}")
            self._follower.send(_Taken(result))

        return take

    def _take(self, piece: _Piece) -> int:
        if not piece.start:
            self._snapshot = np.empty(piece.total, np.uint8)
        end = piece.start + len(piece.data)
        self._snapshot[piece.start : end] = piece.data
        if end < piece.total:
            return 0
        snapshot, self._snapshot = self._snapshot, np.empty(0, np.uint8)
        return self._own.pack(piece.ticket, piece.digest, snapshot)
