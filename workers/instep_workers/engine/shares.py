"""Divides a worker among tenants: its running slots and pages, and the rows of each step.

Slots and pages go by dominant resource fairness: a tenant's usage is its larger part of the two,
over its weight. Rows go by weighted max-min fairness. A priority orders only a tenant's own jobs.
"""

import heapq
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from instep_workers.engine.pace import EVEN, FAVOURED, YIELDING, Pace
from instep_workers.engine.sequence import Sequence

# A tenant is preempted for another only if its usage is this many times as large, so that two
# which are about level do not take turns at it.
_MARGIN = 1.1


class Room(Protocol):
    """The scheduler's slots and pages, as `Shares` needs them."""

    def free_room(self) -> tuple[int, int]:
        """The slots and the pages that are neither held nor promised."""

    def pages_to_start(self, sequence: Sequence) -> int:
        """What a waiting sequence would take of those pages, given the prefix cache."""

    def peak_pages(self, sequence: Sequence) -> int:
        """What its items take, with none cached."""

    def preempt(self, sequence: Sequence) -> None: ...


@dataclass(slots=True, eq=False)
class Lane:
    """One tenant's sequences, each list in scheduling order."""

    weight: float = 1.0
    running: list[Sequence] = field(default_factory=list)
    waiting: deque[Sequence] = field(default_factory=deque)
    cleared: list[Sequence] = field(default_factory=list)
    """Taken from `waiting`, since there is room for them in this step."""
    pages: int = 0
    """Of `running` and `cleared`."""
    owed: float = 0.0
    """Its share of the rows that others computed while it had no room, less those it got since."""
    passed_over: int = 0
    """For how many steps in a row no rows were left for it."""
    unused: int = 0
    """The rows that it was offered in this step, and did not take."""

    @property
    def demand(self) -> int:
        running = sum(max(sequence.table.unscheduled, 1) for sequence in self.running)
        return running + sum(len(sequence.table) for sequence in self.cleared)

    @property
    def protected(self) -> bool:
        """Whether its last sequence has waited for its turn, and must now make progress."""
        return len(self.running) == 1 and self.owed > 0


class Shares:
    """The tenants that have sequences on a worker. One with none is forgotten."""

    def __init__(self, room: Room, slots: int, pages: int, pace: Pace) -> None:
        self._room = room
        self._slots, self._pages = slots, pages
        self._pace = pace
        self._lanes: dict[str, Lane] = {}
        self.draft_rows: dict[str, int] | None = None
        """How many drafts each tenant may add to the step. None while one is alone."""

    def group(self, running: Iterable[Sequence], waiting: Iterable[Sequence]) -> None:
        """Begins a step."""
        before, self._lanes = self._lanes, {}

        def lane_of(sequence: Sequence) -> Lane:
            tenant = sequence.job.tenant
            if (lane := self._lanes.get(tenant.id)) is None:
                old = before.get(tenant.id) or Lane()
                lane = self._lanes[tenant.id] = Lane(owed=old.owed, passed_over=old.passed_over)
            lane.weight = tenant.weight
            return lane

        for sequence in running:
            lane = lane_of(sequence)
            lane.running.append(sequence)
            lane.pages += self._room.peak_pages(sequence)
        for sequence in waiting:
            if not sequence.held_back:
                lane_of(sequence).waiting.append(sequence)

    def begin_alone(self, tenants: Iterable[str]) -> None:
        """Begins a step of one tenant. What it is owed outlasts the others, who may come back."""
        owed = {id_: lane.owed for id_ in tenants if (lane := self._lanes.get(id_)) and lane.owed}
        self._lanes = {id_: Lane(owed=rows) for id_, rows in owed.items()}
        self.draft_rows = None

    def end_alone(self, rows: int) -> None:
        for lane in self._lanes.values():
            lane.owed = max(lane.owed - rows, 0)

    def started(self, sequence: Sequence) -> None:
        """Follows the admission of a sequence, which was cleared if there are several tenants."""
        if (lane := self._lanes.get(sequence.job.tenant.id)) is None:
            return
        if lane.owed and not lane.running:
            # Computing evicted items again is no progress, so it must not use up the turn.
            lane.owed += max(sequence.computed_before - sequence.table.committed, 0)
        if lane.cleared:
            lane.cleared.remove(sequence)
            lane.running.append(sequence)

    def make_room(self, size: int, *, may_preempt: bool) -> bool:
        """Clears waiting sequences to start, least usage first, and preempts larger users for them.

        Returns False if it had to preempt and may not.
        """
        room, lanes = self._room, list(self._lanes.values())
        queue = [(self._claim(lane), index) for index, lane in enumerate(lanes) if lane.waiting]
        if not queue:
            return True
        heapq.heapify(queue)
        # A long prompt takes half of a step, if others are waiting.
        wanted = [sum(min(s.table.unscheduled, size // 2) for s in lane.running) for lane in lanes]
        (slots, pages), taken_slots, taken_pages = room.free_room(), 0, 0
        while queue:
            _, index = heapq.heappop(queue)
            lane = lanes[index]
            if wanted[index] >= size:
                continue
            sequence = lane.waiting[0]
            needed = peak = room.peak_pages(sequence)
            while slots <= taken_slots or pages < taken_pages + needed:
                if slots > taken_slots:
                    needed = room.pages_to_start(sequence)
                    if pages >= taken_pages + needed:
                        break
                if (larger := self._larger_than(lane)) is None:
                    return True  # What comes free is kept for it.
                if not may_preempt:
                    return False
                self._preempt_from(larger)
                slots, pages = room.free_room()
            lane.cleared.append(lane.waiting.popleft())
            lane.pages += peak
            taken_slots, taken_pages = taken_slots + 1, taken_pages + needed
            wanted[index] += len(sequence.table)
            if lane.waiting:
                heapq.heappush(queue, (self._claim(lane), index))
        return True

    def preempt_largest(self) -> Sequence:
        """For a running sequence that has no page to grow into. That may be the one it returns."""
        lanes = (lane for lane in self._lanes.values() if lane.running)
        return self._preempt_from(max(lanes, key=lambda o: (not o.protected, self._usage(o))))

    def divide(self, size: int, schedule: Callable[[Lane, int], int]) -> None:
        """Offers each tenant its share of the rows that are left. `schedule` returns those taken.

        Those that want little go first, and what they take limits how long the step may be.
        """
        lanes = [lane for lane in self._lanes.values() if lane.running or lane.cleared]
        lanes.sort(key=lambda lane: (-lane.passed_over, lane.demand / lane.weight))
        limit, used, served_weight, all_content = size, 0, 0.0, True
        # Those with a backlog want throughput, and the others want latency.
        backlogs, favoured = sum(bool(lane.waiting) for lane in lanes), False
        for lane, later_weight in zip(lanes, _later_weights(lanes), strict=True):
            backlogs -= bool(lane.waiting)
            if used >= limit:
                lane.passed_over += 1
                continue
            offer = max(round((limit - used) * lane.weight / (lane.weight + later_weight)), 1)
            content = lane.demand <= offer
            taken = schedule(lane, offer)
            lane.owed, lane.passed_over = max(lane.owed - taken, 0), 0
            lane.unused = max(offer - taken, 0)
            used += taken
            served_weight += lane.weight if taken else 0
            all_content = all_content and (content or taken < offer)
            if all_content and taken and later_weight:
                favoured = favoured or not lane.waiting
                slowdown = FAVOURED if favoured else EVEN if backlogs else YIELDING
                beside = self._pace.rows_beside(used, later_weight / served_weight, slowdown)
                limit = min(size, used + beside)
        for lane in self._lanes.values():
            if used and not (lane.running or lane.cleared):
                lane.owed += used * lane.weight / served_weight
        # Drafts stay within a tenant's offer, and together slow the step no more than a flood may.
        each = self._pace.rows_beside(used, 1) / served_weight if used else 0.0
        self.draft_rows = {
            id_: min(lane.unused, math.ceil(each * lane.weight))
            for id_, lane in self._lanes.items()
        }

    def _usage(self, lane: Lane, more: Sequence | None = None) -> float:
        slots = len(lane.running) + len(lane.cleared) + (more is not None)
        pages = lane.pages + (self._room.peak_pages(more) if more else 0)
        return max(slots / self._slots, pages / self._pages) / lane.weight

    def _claim(self, lane: Lane) -> tuple[float, float]:
        """The least goes first. A tenant that is owed its next prompt comes before all others."""
        first = lane.waiting[0]
        overdue = not (lane.running or lane.cleared) and lane.owed >= len(first.table)
        return 0.0 if overdue else self._usage(lane, first), -lane.owed / lane.weight

    def _larger_than(self, lane: Lane) -> Lane | None:
        """The largest user, if it is larger than `lane` would be with its next sequence."""
        others = [o for o in self._lanes.values() if o is not lane and o.running]
        largest = max((o for o in others if not o.protected), key=self._usage, default=None)
        if largest and self._usage(largest) > _MARGIN * self._usage(lane, lane.waiting[0]):
            return largest
        return None

    def _preempt_from(self, lane: Lane) -> Sequence:
        """Takes the last in its tenant's order."""
        sequence = lane.running.pop()
        lane.pages -= self._room.peak_pages(sequence)
        sequence.computed_before = sequence.table.committed
        self._room.preempt(sequence)
        return sequence


def _later_weights(lanes: list[Lane]) -> Iterator[float]:
    """For each lane, the sum of the weights of those after it."""
    sums = [0.0]
    for lane in reversed(lanes):
        sums.append(sums[-1] + lane.weight)
    return reversed(sums[:-1])
