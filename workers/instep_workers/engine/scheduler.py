"""Decides which items each step computes.

There is no prefill phase and no decode phase: a step gives each sequence, in order, some of its
uncomputed items. Chunked prefill, cache hits, preemption and failover are all this one case.
Where several tenants have sequences, `Shares` gives each a part of the step to plan in this way.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import count

from instep_core.messages import MissReason
from instep_kernels.cache_layers import PAGE_TOKENS
from instep_workers.engine.chunks import Budget, next_chunk, snapshots_in
from instep_workers.engine.pace import Pace
from instep_workers.engine.plan import Span, StepPlan, scheduled_span
from instep_workers.engine.score_cache import ScoreCache, is_being_scored
from instep_workers.engine.sequence import Sequence
from instep_workers.engine.shares import Lane, Shares
from instep_workers.engine.step_size import StepSize
from instep_workers.engine.transfer_hooks import PageLoader
from instep_workers.kv_cache.prefix_cache import PrefixCache
from instep_workers.kv_cache.storage import Storage, first_live_page, pages_for, peak_pages
from instep_workers.kv_cache.table import PositionTable

# A priority only moves a job's time of arrival, so every job comes first in the end.
SECONDS_PER_PRIORITY = 10.0


class Scheduler:
    """The running and waiting queues, with admission, preemption and the prefix cache."""

    def __init__(
        self, storage: Storage, step_tokens: int, max_running: int, clock: Callable[[], float]
    ) -> None:
        self._storage = storage
        self.cache = PrefixCache(storage)
        self.scores = ScoreCache()
        self._step_tokens = step_tokens
        self._max_running = max_running
        self._clock = clock
        self.running: dict[str, Sequence] = {}
        """Sequences that hold pages."""
        self.waiting: dict[str, Sequence] = {}
        """Sequences that hold no pages yet, in scheduling order."""
        self._arrivals = count()
        self._admitted = False
        """Whether `running` has grown since it was last sorted."""
        self._short_of_room = False
        """Whether planning ahead ran out of room, and must wait until it may preempt."""
        self.step_size = StepSize(step_tokens)
        self._tenants: Counter[str] = Counter()
        """How many sequences each has."""
        self._pace = Pace(clock)
        self._shares = Shares(self, max_running, max(storage.pages.size, 1), self._pace)
        self._plans = 0
        self.loader: PageLoader | None = None
        self.preemptions = 0
        self.missed_tokens: Counter[MissReason] = Counter()

    def add(self, sequence: Sequence) -> None:
        arrival = sequence.queued_at + sequence.job.priority * SECONDS_PER_PRIORITY
        sequence.order = arrival, next(self._arrivals)
        self.scores.recall(sequence)
        self._queue(sequence)

    def remove(self, job_id: str, *, keep: bool = True) -> Sequence | None:
        """Frees a sequence's pages, however it ended. `keep` leaves them in the prefix cache."""
        sequence = self.running.pop(job_id, None) or self.waiting.pop(job_id, None)
        if sequence:
            self._tenants[tenant := sequence.job.tenant.id] -= 1
            if not self._tenants[tenant]:
                del self._tenants[tenant]
            if self.loader and sequence.loading:
                self.loader.forget(sequence)
            sequence.table.abort()
            if keep:
                self.cache.keep_all(sequence.table)
            sequence.table.release()
        return sequence

    def plan(self, *, ahead: bool = False, stages: int = 1) -> StepPlan:
        """Schedules a step. Each span must be committed or aborted, or its sequence removed.

        `ahead` says that earlier steps are still running, so that nothing can be preempted. With
        several `stages`, a step takes only its share of the sequences, to keep them all busy.
        """
        if ahead and self._short_of_room:
            return ()
        self._short_of_room = False
        if self._admitted:
            self.running, self._admitted = _sorted(self.running), False
        running = list(self.running.values())
        size = self.step_size.tokens(sequence.started for sequence in running)
        size = self._pace.step_rows(size, len(self._tenants))
        budget = Budget(size, may_preempt=not ahead)
        if len(self._tenants) > 1:
            return self._plan_shares(budget, stages)
        self._shares.begin_alone(self._tenants)
        spans = self._plan(running, self.waiting.values(), budget, stages, self.preemptions)
        self._shares.end_alone(size - budget.tokens)
        return tuple(spans)

    @property
    def draft_rows(self) -> Mapping[str, int] | None:
        return self._shares.draft_rows

    def record(self, rows: int, seconds: float) -> None:
        """Follows each step."""
        self.step_size.record(rows, seconds)
        self._pace.record(rows, seconds)

    def _plan_shares(self, budget: Budget, stages: int) -> StepPlan:
        self._shares.group(self.running.values(), self.waiting.values())
        if not self._shares.make_room(budget.tokens, may_preempt=budget.may_preempt):
            self._short_of_room = True
            return ()
        spans: list[Span] = []
        preemptions = self.preemptions
        self._plans += 1

        def schedule(lane: Lane, rows: int) -> int:
            budget.tokens, running = rows, list(lane.running)
            if len(running) > rows // 2:  # They take turns, so that no stream stops.
                running.sort(key=lambda sequence: sequence.last_plan)
            for span in self._plan(running, list(lane.cleared), budget, stages, preemptions):
                spans.append(span)
                if sequence := self.running.get(span.seq):
                    sequence.last_plan = self._plans
            return rows - budget.tokens

        self._shares.divide(budget.tokens, schedule)
        # A sequence may have been preempted after it was given a span.
        return tuple(span for span in spans if span.seq in self.running)

    def _plan(
        self,
        running: list[Sequence],
        waiting: Collection[Sequence],
        budget: Budget,
        stages: int,
        preemptions: int,
    ) -> list[Span]:
        """One tenant's spans. `preemptions` is their count when the step began."""
        spans: list[Span] = []
        half = budget.tokens // 2
        for index, sequence in enumerate(running):
            if stages > 1 and len(spans) * stages >= len(running):
                break
            if sequence.job.id not in self.running:
                continue  # An earlier sequence has just preempted it.
            if budget.tokens > 0 and sequence.is_decoding:
                start = sequence.table.scheduled
                span = self._schedule(sequence, budget, start, 1, range(start, start + 1))
            else:
                reserved = 0
                if budget.tokens > 0 and _is_long(sequence.table, half):
                    reserved = self._wanted_by_short(running[index + 1 :], waiting, half)
                span = self._schedule_chunk(sequence, budget, reserved)
            if span:
                spans.append(span)
        # Whatever was just preempted would only be preempted again.
        if waiting and self.preemptions == preemptions and not self._short_of_room:
            spans += self._admit(list(waiting), budget)
        return spans

    def free_room(self) -> tuple[int, int]:
        slots = self._max_running - len(self.running) - (self.loader.loads if self.loader else 0)
        return slots, self._storage.pages.available - self._promised_pages()

    def pages_to_start(self, sequence: Sequence) -> int:
        table, available = sequence.table, self._storage.pages.available
        table.start_from(self.cache.match(table, sequence.reusable).prefix)
        pages = self._pages_to_come(sequence) + available - self._storage.pages.available
        table.release()
        return pages

    def peak_pages(self, sequence: Sequence) -> int:
        return peak_pages(self._storage.windows, len(sequence.table), self._step_tokens)

    def abort(self) -> None:
        """Takes back every step that is scheduled."""
        for sequence in self.running.values():
            sequence.table.abort()

    def shrink(self, plan: StepPlan) -> bool:
        """Makes the next steps smaller than this aborted one. False if they cannot be."""
        if len(plan) > 1:
            self.preempt(max((self.running[span.seq] for span in plan), key=lambda s: s.order))
        return self.step_size.halve(sum(len(span.items) for span in plan)) or len(plan) > 1

    def commit(self, sequence: Sequence) -> None:
        table = sequence.table
        start, end = table.committed, table.step_end
        self.cache.commit(table, snapshots_in(sequence, start, end))
        if start < len(sequence.job.prompt) == end:
            # Other choices, and repeats, can start from the prompt while this one still runs.
            self.cache.keep_all(table)

    def _queue(self, sequence: Sequence) -> None:
        sequence.lookup_due = self.loader is not None and self.loader.has_sources(sequence)
        last = next(reversed(self.waiting.values()), sequence)
        self.waiting[sequence.job.id] = sequence
        self._tenants[sequence.job.tenant.id] += 1
        if sequence.order < last.order:
            self.waiting = _sorted(self.waiting)

    def preempt(self, sequence: Sequence) -> None:
        self.remove(sequence.job.id)
        self._queue(sequence)
        self.preemptions += 1

    def _wanted_by_short(
        self, younger: list[Sequence], waiting: Iterable[Sequence], half: int
    ) -> int:
        """The tokens that a long prompt leaves to short ones, so they need not wait for its end."""
        wanted = sum(
            other.table.unscheduled for other in younger if not _is_long(other.table, half)
        )
        for other in waiting:
            if other.held_back:
                continue
            cached = self.cache.match(other.table, other.reusable).prefix.length
            if wanted >= half or len(other.table) - cached > half:
                break
            wanted += len(other.table) - cached
        return min(wanted, half)

    def _schedule_chunk(self, sequence: Sequence, budget: Budget, reserved: int = 0) -> Span | None:
        if (chunk := next_chunk(sequence, budget, reserved)) is None:
            return None
        start = sequence.table.scheduled
        span = self._schedule(sequence, budget, start, chunk.length, chunk.outputs, chunk.snapshots)
        if span:
            budget.scored_rows = max(0, budget.scored_rows - chunk.scored_rows)
            budget.snapshots -= len(chunk.snapshots)
        return span

    def _schedule(
        self,
        sequence: Sequence,
        budget: Budget,
        start: int,
        count: int,
        outputs: range,
        snapshots: tuple[int, ...] = (),
    ) -> Span | None:
        """Allocates storage for `count` items, preempting the last in the queue's order for room.

        The first in that order always fits, so every sequence finishes in the end.
        """
        while not sequence.table.schedule(count, snapshots):
            if not budget.may_preempt:
                self._short_of_room = True
                return None
            if len(self._tenants) > 1:
                last = self._shares.preempt_largest()
            else:
                self.preempt(last := next(reversed(self.running.values())))
            if last is sequence:
                return None
        budget.tokens -= count
        return scheduled_span(sequence, outputs, start)

    def _promised_pages(self) -> int:
        promised = sum(self._pages_to_come(sequence) for sequence in self.running.values())
        return promised + (self.loader.pages_to_come if self.loader else 0)

    def _admit(self, waiting: list[Sequence], budget: Budget) -> list[Span]:
        spans = []
        promised, loader = self._promised_pages(), self.loader
        for sequence in waiting:
            if sequence.held_back:
                continue
            if len(self.running) + (loader.loads if loader else 0) >= self._max_running:
                break
            # A load takes nothing from the step, so it starts even when that is full.
            if budget.tokens <= 0 and not sequence.lookup_due:
                break
            table, running = sequence.table, self.running.values()
            self.scores.recall(sequence, running)
            if is_being_scored(sequence, running):
                break
            match = self.cache.match(table, sequence.reusable)
            if self._is_being_computed(sequence, match.prefix.length):
                break
            table.start_from(match.prefix)
            pages, available = self._pages_to_come(sequence), self._storage.pages.available
            fits = promised + pages <= available
            if fits and loader and sequence.lookup_due:
                sequence.lookup_due = False
                if loader.begin(sequence, table.committed, pages):
                    table.release()
                    promised += max(pages - (available - self._storage.pages.available), 0)
                    continue
            if not fits or budget.tokens <= 0:
                table.release()
                break
            self.running[sequence.job.id] = self.waiting.pop(sequence.job.id)
            self._admitted = True
            if sequence.admitted_at is None:
                sequence.admitted_at = self._clock()
                sequence.cached_tokens = min(table.committed, len(sequence.job.prompt))
                self.missed_tokens += match.lost
                self.missed_tokens["new"] += len(table) - match.seen
            if self._storage.max_snapshots:
                last = len(sequence.job.prompt) - 1
                sequence.snapshot_lengths = sorted({*sequence.job.message_ends, last, match.seen})
            self._shares.started(sequence)
            preemptions = self.preemptions
            if span := self._schedule_chunk(sequence, budget):
                spans.append(span)
            if self.preemptions > preemptions:
                break
            promised += self._pages_to_come(sequence)
        return spans

    def _pages_to_come(self, sequence: Sequence) -> int:
        """How many more pages it needs, at most, for the items that it already has."""
        table, windows = sequence.table, self._storage.windows
        if not table.unscheduled:
            return 0
        held = sum(
            pages_for(table.scheduled) - first_live_page(table.committed, window)
            for window in windows
        )
        most = self.peak_pages(sequence) - held + len(windows)
        return min(table.pages_wanted(table.unscheduled), most)

    def _is_being_computed(self, sequence: Sequence, cached: int) -> bool:
        """Whether this step computes a page's worth of its items for another sequence.

        It then waits a step and takes them from the cache.
        """
        for other in self.running.values():
            table, end = other.table, cached + PAGE_TOKENS
            if table.committed < len(other.job.prompt):
                # Recurrent state cannot serve the prompt's earlier chunks until it is saved.
                end = max(end, table.committed + 1)
            if (
                table.committed < end <= min(table.scheduled, sequence.reusable)
                and table.namespace == sequence.table.namespace
                and table.items[:end] == sequence.table.items[:end]
            ):
                return True
        return False


def _is_long(table: PositionTable, half_step: int) -> bool:
    return table.unscheduled > max(half_step, 1)


def _sorted(sequences: dict[str, Sequence]) -> dict[str, Sequence]:
    return dict(sorted(sequences.items(), key=lambda entry: entry[1].order))
