"""Answers peers that ask which blocks this worker has."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain

from instep_core.kv_messages import BlockOffer, BlockQuery
from instep_workers.engine.scheduler import Scheduler
from instep_workers.kv_cache.table import PositionTable
from instep_workers.kv_transfer.blocks import Block, BlockNames, part_blocks
from instep_workers.kv_transfer.finder import Finder, Holdings
from instep_workers.kv_transfer.tasks import Origin

POLL_SECONDS = 1.0
MAX_QUESTIONS = 1024
_MAX_OFFERED = 65536

Reply = Callable[[BlockOffer], object]


@dataclass(slots=True)
class _Question:
    query: BlockQuery
    reply: Reply
    table: PositionTable
    names: BlockNames
    deadline: float
    progress: int | None = None
    """At the last look, how far the job with these items was computed. None if there was none."""


class Offers:
    """The questions that wait for a prefill, and where each block that was offered lies."""

    def __init__(
        self, holdings: Holdings, scheduler: Scheduler, clock: Callable[[], float]
    ) -> None:
        self._holdings, self._scheduler, self._clock = holdings, scheduler, clock
        self._questions: list[_Question] = []
        self._offered: OrderedDict[bytes, Origin] = OrderedDict()

    @property
    def deadline(self) -> float:
        return min((question.deadline for question in self._questions), default=math.inf)

    def origin(self, key: bytes) -> Origin | None:
        """Safe from any thread, so that reading a block does not wait for a step."""
        return self._offered.get(key)

    def ask(self, query: BlockQuery, reply: Reply) -> None:
        holdings = self._holdings
        if query.scope != holdings.scope or not 0 < query.limit <= len(query.items):
            reply(BlockOffer())
            return
        table = PositionTable(
            holdings.storage,
            query.items,
            unbroken=query.unbroken,
            namespace=holdings.cache.namespace(query.cache_salt),
        )
        waits = query.wait and len(self._questions) < MAX_QUESTIONS
        deadline = self._clock() + POLL_SECONDS if waits else -math.inf
        question = _Question(query, reply, table, holdings.names(table), deadline)
        if not self._answer(question, self._progress_of(question)):
            self._questions.append(question)

    def answer_due(self) -> None:
        if not self._questions:
            return
        now, left = self._clock(), []
        for question in self._questions:
            progress = self._progress_of(question)
            unchanged = progress == question.progress and now < question.deadline
            if unchanged or not self._answer(question, progress):
                left.append(question)
        self._questions = left

    def clear(self) -> None:
        self._offered.clear()

    def _progress_of(self, question: _Question) -> int | None:
        table, limit = question.table, question.query.limit
        if not question.query.wait:
            return None
        for sequence in chain(self._scheduler.running.values(), self._scheduler.waiting.values()):
            other, peer = sequence.table, sequence.job.peer
            # Skip a job that itself waits for a peer, or two could wait for each other.
            if peer and peer.computing and sequence.admitted_at is None:
                continue
            if (
                len(other) >= limit
                and other.items[limit - 1] == table.items[limit - 1]
                and other.namespace == table.namespace
                and other.items[:limit] == table.items[:limit]
            ):
                return other.committed
        return None

    def _answer(self, question: _Question, progress: int | None) -> bool:
        query, format_ = question.query, self._holdings.format
        ended = progress is None and question.progress is not None
        due = ended or self._clock() >= question.deadline
        question.progress = progress
        finder = Finder(self._holdings, question.table, question.names)
        length = finder.longest(query.limit, 0 if due and progress is None else query.limit - 1)
        if length or (due and progress is None):
            self._offer(question, finder, format_.blocks_for(length, min(length, query.limit)))
            question.reply(BlockOffer(length))
            return True
        if progress is None:
            return False
        length = finder.whole_blocks(query.limit) if format_.has_full_attention else 0
        if length <= query.after and not due:
            return False
        self._offer(question, finder, part_blocks(0, length))
        question.reply(BlockOffer(length, pending=True))
        return True

    def _offer(self, question: _Question, finder: Finder, blocks: Iterable[Block]) -> None:
        for block in blocks:
            # All of a block's pages if they are here, since another peer may want more of them.
            if block.end and (
                origin := finder.origin(block._replace(first_page=0)) or finder.cached(block)
            ):
                key = question.names.key(block)
                self._offered[key] = origin
                self._offered.move_to_end(key)
        while len(self._offered) > _MAX_OFFERED:
            self._offered.popitem(last=False)
