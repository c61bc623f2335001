"""A `Batch` as the kernels read it."""

from dataclasses import dataclass

from torch import Tensor

NO_SPAN = -1
NO_IMAGE = -1


@dataclass(frozen=True, slots=True, kw_only=True)
class DeviceStep:
    """One step's `Batch`, padded and on the device.

    Contiguous tensors on the device, int32 unless said otherwise, and named as in `Batch`.

    Only the lengths of `tokens`, `span_starts` and `outputs` shape a launch. Padding follows the
    real entries. It writes to no cache, and its results are arbitrary, perhaps NaN.
    """

    tokens: Tensor
    """Padded with any id in the vocabulary."""
    positions: Tensor
    row_spans: Tensor
    """Each row's span, padded with NO_SPAN."""
    span_starts: Tensor
    """Padded with empty spans, by repeating the number of real rows."""
    outputs: Tensor
    """Padded with any row. If they are as many as the rows, no more of them are real."""
    pages: Tensor
    page_starts: Tensor
    groups: int
    """How many page tables each span has."""
    state_reads: Tensor
    state_writes: Tensor
    """These two and the page tables are read only for real rows and spans."""
    rotary_shifts: Tensor | None = None
    """None is all zeros."""
    adapter_slots: Tensor | None = None
    """Padded with NO_SLOT. None if no row has an adapter."""
    visible_ends: Tensor | None = None
    """None, or zero for a row, is causal."""
    image_sources: Tensor | None = None
    """For each row, its row of `image_embeddings` or NO_IMAGE. None if no row has one."""
    image_embeddings: Tensor | None = None
    """Float32."""
    inputs: tuple[Tensor, ...] = ()
    """Float32, each with a row for each of `tokens`."""

    @property
    def rows(self) -> int:
        return len(self.tokens)

    @property
    def spans(self) -> int:
        return len(self.span_starts) - 1
