"""One step's inputs, in the form that every back end reads."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]

NO_SLOT = -1
"""In a page table, a page that was given back. For recurrent state or an adapter, no slot."""
ROTARY_AXES = 3
"""Time, row and column: the axes of multimodal rotary positions (M-RoPE)."""


def _no_ints() -> Ints:
    return np.zeros(0, np.int32)


@dataclass(frozen=True, slots=True, kw_only=True)
class Batch:
    """One step's flattened inputs, with a row for each token.

    A span is one sequence's rows, at consecutive positions.
    """

    tokens: Ints
    positions: Ints
    span_starts: Ints
    """Each span's first row, then the number of rows."""
    outputs: Ints = field(default_factory=_no_ints)
    """The rows that `Ops.select_outputs` keeps, in rising order."""
    pages: Ints = field(default_factory=_no_ints)
    """Page tables, end to end: the first span's for each cache group, then the next span's."""
    page_starts: Ints = field(default_factory=lambda: np.zeros(1, np.int32))
    """Where each table starts in `pages`, then the length of `pages`."""
    state_reads: Ints = field(default_factory=_no_ints)
    """For each span, the slot with its recurrent state, or NO_SLOT to start from zeros."""
    state_writes: Ints = field(default_factory=_no_ints)
    """For each row, a slot for the state after it, or NO_SLOT. A span's last row always has one,
    and no slot is both read and written."""
    image_rows: Ints = field(default_factory=_no_ints)
    image_embeddings: NDArray[np.float32] = field(
        default_factory=lambda: np.zeros((0, 0), np.float32)
    )
    """What `Ops.place_images` puts in `image_rows`."""
    visible_ends: Ints = field(default_factory=_no_ints)
    """For each row, the position after the last key that bidirectional attention lets it see. It
    never falls within a span, nor passes the span's end. Empty if every row is causal."""
    rotary_shifts: Ints = field(default_factory=_no_ints)
    """For each row in turn, how far its three multimodal rotary positions (time, row, column) are
    from its own position. Empty if all are zero."""
    adapter_slots: Ints = field(default_factory=_no_ints)
    """For each row, the slot of its adapter, or NO_SLOT. Empty if no row has one."""
    inputs: tuple[Any, ...] = ()
    """What `Ops.input` reads: float32 arrays, or tensors on a GPU, with a row for each token."""
    fed_rows: Ints = field(default_factory=_no_ints)
    """Rows whose tokens the host does not know yet. `tokens` has zeros there."""
    fed_samples: Ints = field(default_factory=_no_ints)
    """For each of those, the index of the request, in the latest `Backend.start_sampling`, that
    samples its token. A failed sample feeds token zero."""

    @property
    def spans(self) -> list[range]:
        starts = self.span_starts.tolist()
        return [range(starts[i], starts[i + 1]) for i in range(len(starts) - 1)]

    def page_table(self, span: int, group: int) -> Ints:
        groups = (len(self.page_starts) - 1) // (len(self.span_starts) - 1)
        table = span * groups + group
        return self.pages[self.page_starts[table] : self.page_starts[table + 1]]
