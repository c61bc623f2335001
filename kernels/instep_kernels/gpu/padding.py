"""Pads steps to a few shapes, so that a few graphs serve them all."""

from bisect import bisect_left
from dataclasses import dataclass, replace

import numpy as np

from instep_kernels.batch import NO_SLOT, ROTARY_AXES, Batch, Ints
from instep_kernels.gpu.kernels.step import NO_SPAN

GRAPH_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_SOME_OUTPUTS = (0, 16, 64, 128, 256, 512)
_NARROWEST_TABLE = 64
_TABLE_GROWTH = 4


@dataclass(frozen=True, slots=True, kw_only=True)
class StepShape:
    """A step's sizes: all that the host may know of it while it launches kernels."""

    rows: int
    spans: int
    outputs: int
    groups: int
    longest_span: int
    """At least. If it is 1, row i belongs to span i."""
    table_width: int
    """No page table is longer. Zero where no kernel asks."""
    adapted: bool = False
    """Whether some row has an adapter. Other steps launch no kernel for adapters."""


def own_shape(batch: Batch, *, tables: bool) -> StepShape:
    spans = len(batch.span_starts) - 1
    longest_table, width = int(np.diff(batch.page_starts).max(initial=0)), _NARROWEST_TABLE
    while width < longest_table:
        width *= _TABLE_GROWTH
    return StepShape(
        rows=len(batch.tokens),
        spans=spans,
        outputs=len(batch.outputs),
        groups=(len(batch.page_starts) - 1) // spans,
        longest_span=int(np.diff(batch.span_starts).max()),
        table_width=width if tables else 0,
        adapted=len(batch.adapter_slots) > 0,
    )


def graph_shape(own: StepShape) -> StepShape | None:
    """None for a step so large that launching its kernels takes less time than running them."""
    if own.rows > GRAPH_ROWS[-1] or own.outputs > own.rows:
        return None
    rows = GRAPH_ROWS[bisect_left(GRAPH_ROWS, own.rows)]
    outputs = rows
    if own.outputs < own.rows:
        # Fewer than the rows, so that a result's length tells which of the two it has.
        outputs = min(_SOME_OUTPUTS[bisect_left(_SOME_OUTPUTS, own.outputs)], rows - 1)
    return StepShape(
        rows=rows,
        spans=rows,
        outputs=outputs,
        groups=own.groups,
        longest_span=1 if own.longest_span == 1 and own.table_width else rows,
        table_width=own.table_width,
        adapted=own.adapted,
    )


def common_shapes(
    *, rows: int, outputs: int, groups: int, longest_table: int | None
) -> list[StepShape]:
    """The graphs for steps of up to so many rows and outputs, largest first.

    Steps without outputs are left out, unless there are no others. Where kernels ask for a table's
    width, only decoding steps get a graph for every width up to `longest_table`.
    """
    widths = [0] if longest_table is None else [_NARROWEST_TABLE]
    while longest_table and widths[-1] < longest_table:
        widths.append(widths[-1] * _TABLE_GROWTH)
    shapes = []
    for smaller in (0, *GRAPH_ROWS[:-1]):
        if (count := smaller + 1) > rows:
            break
        own = StepShape(
            rows=count, spans=count, outputs=count, groups=groups, longest_span=1, table_width=0
        )
        if count <= outputs or not outputs:
            decoding = replace(own, outputs=min(count, outputs))
            shapes += [graph_shape(replace(decoding, table_width=width)) for width in widths]
        most = min(GRAPH_ROWS[bisect_left(GRAPH_ROWS, count)], rows)
        mixed = replace(own, rows=most, longest_span=most, table_width=widths[0])
        shapes += [
            graph_shape(replace(mixed, outputs=fewer + 1))
            for fewer in _SOME_OUTPUTS
            if fewer < min(outputs, most - 1)
        ]
    return [shape for shape in reversed(dict.fromkeys(shapes)) if shape]


def padded(batch: Batch, shape: StepShape) -> dict[str, Ints]:
    """The fields of a `Step`. Only the last has a length that the shape does not fix."""
    lengths = np.diff(batch.span_starts)
    row_spans = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    slots = {"adapter_slots": _pad(batch.adapter_slots, shape.rows, NO_SLOT)}
    return (slots if shape.adapted else {}) | {
        "tokens": _pad(batch.tokens, shape.rows, 0),
        "positions": _pad(batch.positions, shape.rows, 0),
        # Sent even if all are zero, so that one graph serves steps before and after an image.
        "rotary_shifts": _pad(batch.rotary_shifts, ROTARY_AXES * shape.rows, 0),
        "row_spans": _pad(row_spans, shape.rows, NO_SPAN),
        "span_starts": _pad(batch.span_starts, shape.spans + 1, len(batch.tokens)),
        "outputs": _pad(batch.outputs, shape.outputs, 0),
        "state_reads": _pad(batch.state_reads, shape.spans, NO_SLOT),
        "state_writes": _pad(batch.state_writes, shape.rows, NO_SLOT),
        "page_starts": _pad(batch.page_starts, shape.spans * shape.groups + 1, len(batch.pages)),
        # The empty tables of padding point at this last entry.
        "pages": _pad(batch.pages, len(batch.pages) + 1, 0),
    }


def _pad(values: Ints, length: int, filler: int) -> Ints:
    result = np.full(length, filler, np.int32)
    result[: len(values)] = values
    return result
