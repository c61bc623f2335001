"""What one step computes. The scheduler decides it, and the runner only executes it."""

from collections.abc import Mapping
from dataclasses import dataclass

from instep_core.errors import PositionError
from instep_core.messages import ImageSpan
from instep_kernels.batch import NO_SLOT
from instep_kernels.cache_layers import PAGE_TOKENS
from instep_workers.engine.sequence import Sequence
from instep_workers.kv_cache.grids import ImageGrid
from instep_workers.kv_cache.items import is_token, positions_of
from instep_workers.kv_cache.storage import Storage, pages_for


@dataclass(slots=True)
class Span:
    """Some consecutive items of one sequence. Not frozen, since that would slow a plan."""

    seq: str
    start: int
    """The position of `items[0]`."""
    items: tuple[int, ...]
    pages: tuple[tuple[int, ...], ...]
    """The sequence's page table in each cache group."""
    outputs: range
    """The positions whose logits are wanted."""
    images: tuple[ImageSpan, ...] = ()
    """Those that overlap the span."""
    grids: tuple[ImageGrid, ...] = ()
    """The table's, from which the span's rotary positions follow."""
    state_read: int = NO_SLOT
    state_writes: tuple[tuple[int, int], ...] = ()
    """A sequence length, and the slot for the recurrent state at that length."""
    pending: int | None = None
    """If the last item is still being sampled: its index among the previous step's samples."""
    adapter_slot: int = NO_SLOT

    @property
    def end(self) -> int:
        return self.start + len(self.items)


StepPlan = tuple[Span, ...]


def scheduled_span(sequence: Sequence, outputs: range, start: int) -> Span:
    """The items that the sequence's table has scheduled, from `start` on."""
    table, job = sequence.table, sequence.job
    end, groups = table.scheduled, table.pages
    pages = (tuple(groups[0]),) if len(groups) == 1 else tuple(map(tuple, groups))
    span = Span(job.id, start, tuple(table.items[start:end]), pages, outputs)
    span.adapter_slot = sequence.adapter_slot
    if images := job.images:
        span.images = tuple(i for i in images if start - i.length < i.start < end)
        span.grids = table.grids
    if writes := table.state_writes:
        span.state_read = writes.get(start, table.state)
        span.state_writes = tuple(write for write in writes.items() if write[0] > start)
    if table.pending is not None and end == len(table.items):
        span.pending = table.pending
    return span


def check_plan(
    plan: StepPlan, sequences: Mapping[str, Sequence], storage: Storage, vocab_size: int
) -> dict[str, PositionError]:
    """The error of each sequence whose span disagrees with its position table."""
    violations: dict[str, PositionError] = {}
    seen: set[str] = set()
    for span in plan:
        if span.seq not in sequences:
            problem: str | None = "no such sequence is running"
        elif span.seq in seen:
            problem = "the step already has a span of this sequence"
        else:
            problem = _find_problem(span, sequences[span.seq], storage, vocab_size)
        seen.add(span.seq)
        if problem:
            violations[span.seq] = PositionError(
                f"A step asked for positions [{span.start}, {span.end}) of sequence {span.seq!r}, "
                f"but {problem}. This is a fault in instep; the request can be sent again."
            )
    return violations


def _find_problem(span: Span, sequence: Sequence, storage: Storage, vocab_size: int) -> str | None:
    table, start, end = sequence.table, span.start, span.end
    if not span.items:
        return "a span may not be empty"
    if (start, end) != (table.step_start, table.scheduled):
        return f"{table.committed} are stored and {table.scheduled} scheduled"
    if list(span.items) != table.items[start:end]:
        return "its tokens are not the ones stored there"
    if span.pending != (table.pending if end == len(table.items) else None):
        return "its last token is not the one being sampled"
    for position, item in enumerate(span.items, start):
        if item >= vocab_size or not (is_token(item) or _is_in_image(span, position)):
            return f"position {position} holds no token of the vocabulary of {vocab_size}"
    if table.unbroken and (run := table.run_around(start) or table.run_around(end)):
        return f"it would cut the image at [{run.start}, {run.stop})"
    if span.grids != table.grids:
        return "its rotary positions are not the sequence's"
    if span.adapter_slot != sequence.adapter_slot or sequence.held_back:
        return "its adapter is not the sequence's"
    if span.outputs and not start <= span.outputs[0] <= span.outputs[-1] < end:
        return f"it wants logits at [{span.outputs.start}, {span.outputs.stop})"
    if list(map(list, span.pages)) != table.pages:
        return "its pages are not the sequence's"
    for group in span.pages:
        for page in group[start // PAGE_TOKENS : pages_for(end)]:
            if not storage.pages.is_private(page):
                return f"it would write to page {page}, which is shared"
    if storage.slots or span.state_writes or span.state_read != NO_SLOT:
        writes = {length: slot for length, slot in table.state_writes.items() if length > start}
        read = table.state_writes.get(start, table.state)
        if span.state_read != read or dict(span.state_writes) != writes:
            return "its recurrent slots are not the sequence's"
    return None


def _is_in_image(span: Span, position: int) -> bool:
    return any(position in positions_of(image) for image in span.images)
