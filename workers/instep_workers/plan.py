"""What one step computes. The scheduler decides it, and the runner only executes it."""

from collections.abc import Mapping
from dataclasses import dataclass

from instep_core.errors import PositionError
from instep_core.messages import ImageSpan
from instep_kernels.batch import NO_SLOT
from instep_kernels.cache_layers import PAGE_TOKENS
from instep_workers.cache.items import is_token, positions_of
from instep_workers.cache.storage import Storage, pages_for
from instep_workers.sequence import Sequence


@dataclass(frozen=True, slots=True, kw_only=True)
class Span:
    """Some consecutive items of one sequence."""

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
    state_read: int = NO_SLOT
    state_writes: tuple[tuple[int, int], ...] = ()
    """A sequence length, and the slot for the recurrent state at that length."""
    pending: int | None = None
    """Which draw of the step before picks the last item, if that is not known yet."""

    @property
    def end(self) -> int:
        return self.start + len(self.items)


StepPlan = tuple[Span, ...]


def scheduled_span(sequence: Sequence, outputs: range, start: int | None = None) -> Span:
    """The newest step that the sequence's table has scheduled, or its part from `start` on."""
    table = sequence.table
    start, end = table.step_start if start is None else start, table.scheduled
    return Span(
        seq=sequence.job.id,
        start=start,
        items=tuple(table.items[start:end]),
        pages=tuple(map(tuple, table.pages)),
        outputs=outputs,
        images=tuple(i for i in sequence.job.images if start - i.length < i.start < end),
        state_read=table.state_writes.get(start, table.state),
        state_writes=tuple(write for write in table.state_writes.items() if write[0] > start),
        pending=table.pending if end == len(table) else None,
    )


def check_plan(
    plan: StepPlan, sequences: Mapping[str, Sequence], storage: Storage, vocab_size: int
) -> dict[str, PositionError]:
    """The error of each sequence whose span disagrees with its position table."""
    breaches: dict[str, PositionError] = {}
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
            breaches[span.seq] = PositionError(
                f"A step asked for positions [{span.start}, {span.end}) of sequence {span.seq!r}, "
                f"but {problem}. This is a fault in instep; the request can be sent again."
            )
    return breaches


def _find_problem(span: Span, sequence: Sequence, storage: Storage, vocab_size: int) -> str | None:
    table = sequence.table
    if not span.items:
        return "a span may not be empty"
    if (span.start, span.end) != (table.step_start, table.scheduled):
        return f"{table.committed} are stored and {table.scheduled} scheduled"
    if list(span.items) != table.items[span.start : span.end]:
        return "its tokens are not the ones stored there"
    if span.pending != (table.pending if span.end == len(table) else None):
        return "its last token is not the one being picked"
    in_images = {position for image in span.images for position in positions_of(image)}
    for position, item in enumerate(span.items, span.start):
        if item >= vocab_size or not (is_token(item) or position in in_images):
            return f"position {position} holds no token of the vocabulary of {vocab_size}"
    if run := table.run_around(span.start) or table.run_around(span.end):
        return f"it would cut the image at [{run.start}, {run.stop})"
    if span.outputs and not span.start <= span.outputs[0] <= span.outputs[-1] < span.end:
        return f"it wants logits at [{span.outputs.start}, {span.outputs.stop})"
    if span.pages != tuple(map(tuple, table.pages)):
        return "its pages are not the sequence's"
    for group in span.pages:
        for page in group[span.start // PAGE_TOKENS : pages_for(span.end)]:
            if not storage.pages.is_private(page):
                return f"it would write to page {page}, which is shared"
    writes = {length: slot for length, slot in table.state_writes.items() if length > span.start}
    read = table.state_writes.get(span.start, table.state)
    if span.state_read != read or dict(span.state_writes) != writes:
        return "its recurrent slots are not the sequence's"
    return None
