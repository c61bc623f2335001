"""The start-up check of a package's attention: right values, and the same bits in any batch."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from instep_core.errors import InstepError
from instep_kernels.batch import NO_SLOT, Batch
from instep_kernels.cache_layers import PAGE_TOKENS, CacheMemory, KvPlace, first_visible
from instep_kernels.gpu.attention.library import AttentionLibrary, AttentionSpec, summary
from instep_kernels.gpu.attention.pages import Pages
from instep_kernels.gpu.attention.table import Role
from instep_kernels.gpu.device import Gpu
from instep_kernels.gpu.kernels.step import DeviceStep
from instep_kernels.gpu.padding import graph_shape, own_shape, padded

# Several tiles of keys and of queries, and a last page that is partly NaN.
_LENGTH = 421
_CHUNK = 200
# Float16 rounds the weights and the result. A wrong mask or page is off by far more.
_TOLERANCE = 0.01


def check_library(
    gpu: Gpu, library: AttentionLibrary, spec: AttentionSpec, role: Role
) -> str | None:
    try:
        with gpu.working():
            return _Check(gpu, library, spec).run(role)
    except InstepError:
        raise
    except Exception as error:
        return f"its start-up check raised {summary(error)}"


class _Check:
    """One sequence, whose keys are stored already. A batch is some runs of its positions."""

    def __init__(self, gpu: Gpu, library: AttentionLibrary, spec: AttentionSpec) -> None:
        self._gpu, self._library, self._spec, self._layer = gpu, library, spec, spec.layer()
        self._length = _LENGTH + (spec.window or 0)
        self._scale = 2 * spec.head_size**-0.5
        generator = torch.Generator().manual_seed(0)
        self._queries, self._keys, self._values = (
            torch.randn(self._length, heads, spec.head_size, generator=generator).to(
                gpu.device, spec.dtype
            )
            for heads in (spec.query_heads, spec.heads, spec.heads)
        )
        pages = -(-self._length // PAGE_TOKENS)
        # Backwards, between pages of NaN, and with a share of NaN before the layer's own.
        self._table = np.arange(pages, 0, -1, dtype=np.int32)
        share = self._layer.page_bytes(spec.dtype)
        self._cache = CacheMemory(
            pages=torch.full((pages + 2, 2 * share), 255, dtype=torch.uint8, device=gpu.device),
            kv_dtype=spec.dtype,
            kv_places={self._layer: KvPlace(group=0, offset=share)},
            states=torch.empty(0, 0, dtype=torch.uint8),
            state_offsets={},
        )
        at = torch.arange(self._length, device=gpu.device)
        stored = self._pages([range(1)]).by_page(self._layer)
        for memory, values in zip(stored, (self._keys, self._values), strict=True):
            memory[pages - at // PAGE_TOKENS, at % PAGE_TOKENS] = values

    def run(self, role: Role) -> str | None:
        end = self._length
        singles = [range(at, at + 1) for at in (end - 1, end - _CHUNK, end - 70)]
        first, *others = {
            "encoder": [[range(end)], [range(end)]],
            "decoding": [singles],
            "paged": [
                [range(end - _CHUNK, end)],
                singles[:1],
                singles,
                [range(end - 5, end), range(end - 150, end - 9), *singles * 20],
            ],
        }[role]
        found = self._attend(first)
        error = float((found.float() - self._expected(_positions(first))).abs().max())
        if not error <= _TOLERANCE:
            return f"its results were off by {error:.2g} in the start-up check"
        for spans in others:
            rows = [at - first[0].start for at in _positions(spans)]
            if not torch.equal(self._attend(spans), found[rows]):
                return "its bits changed with the batch in the start-up check"
        return None

    def _attend(self, spans: Sequence[range]) -> Tensor:
        pages, positions = self._pages(spans), _positions(spans)
        queries = self._queries[pages.step.positions]
        return self._library.attend(queries, self._layer, self._scale, pages)[: len(positions)]

    def _pages(self, spans: Sequence[range]) -> Pages:
        tables = [self._table[: -(-span.stop // PAGE_TOKENS)].copy() for span in spans]
        for table, span in zip(tables, spans, strict=True):
            table[: first_visible(span.start, self._spec.window) // PAGE_TOKENS] = NO_SLOT
        positions = np.array(_positions(spans), np.int32)
        batch = Batch(
            tokens=np.zeros_like(positions),
            positions=positions,
            span_starts=np.array([0, *accumulate(map(len, spans))], np.int32),
            pages=np.concatenate(tables),
            page_starts=np.array([0, *accumulate(map(len, tables))], np.int32),
        )
        shape = own_shape(batch, tables=True)
        if len(spans) > 1:
            shape = graph_shape(shape) or shape
        arrays = padded(batch, shape)
        sent = dict(zip(arrays, self._gpu.send(list(arrays.values())), strict=True))
        return Pages(DeviceStep(groups=1, inputs=(), **sent), shape, self._cache)

    def _expected(self, positions: list[int]) -> Tensor:
        spec, device = self._spec, self._gpu.device
        queries = self._queries[positions].float().unflatten(1, (spec.heads, -1))
        scores = torch.einsum("qhgd,khd->hgqk", queries, self._keys.float()) * self._scale
        if not spec.encoder:
            behind = torch.tensor(positions)[:, None] - torch.arange(self._length)
            hidden = (behind < 0) | (behind >= (spec.window or self._length))
            scores.masked_fill_(hidden.to(device), -torch.inf)
        return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), self._values.float()).flatten(
            1, 2
        )


def _positions(spans: Sequence[range]) -> list[int]:
    return [at for span in spans for at in span]
