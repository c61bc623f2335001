"""Each op, computed at once."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from instep_kernels.batch import ROTARY_AXES, Batch
from instep_kernels.cache_layers import (
    PAGE_TOKENS,
    CacheMemory,
    KvLayer,
    PagedLayer,
    RowLayer,
    first_visible,
)
from instep_kernels.handles import Activation, Pooling
from instep_kernels.low_rank import AdapterTable, Site
from instep_kernels.ops import Collective, Ops
from instep_kernels.reference.activations import ACTIVATIONS
from instep_kernels.reference.kv_pages import read_kv, write_kv
from instep_kernels.reference.low_rank import ReferenceAdapters
from instep_kernels.reference.mixers import ReferenceMixers
from instep_kernels.reference.weights import ReferenceMatrix


def _cosines_and_sines(angles: Tensor) -> Tensor:
    return torch.cat([angles.cos(), angles.sin()], 1)


class ReferenceOps(ReferenceMixers, Ops):
    def __init__(self, batch: Batch, cache: CacheMemory | None) -> None:
        self.batch = batch
        self.cache = cache
        self._positions = torch.from_numpy(batch.positions).long()

    def input(self, index: int, width: int) -> Tensor:
        return torch.from_numpy(self.batch.inputs[index]).view(-1, width)

    def embed(self, table: ReferenceMatrix, first: int | None = None) -> Tensor:
        tokens = torch.from_numpy(self.batch.tokens)
        if first is None:
            return table.weight[tokens]
        rows = (tokens - first).clamp(0, len(table.weight) - 1)
        return table.weight[rows].masked_fill((rows != tokens - first)[:, None], 0)

    def look_up(self, table: ReferenceMatrix, indices: Tensor) -> Tensor:
        return table.weight[indices[:, 0].long()]

    def project(self, x: Tensor, *weights: ReferenceMatrix) -> Sequence[Tensor]:
        return [weight.multiply(x) for weight in weights]

    def add_low_rank(
        self,
        table: AdapterTable,
        x: Tensor | None,
        sites: Sequence[Site],
        results: Sequence[Tensor],
    ) -> Sequence[Tensor]:
        assert isinstance(table, ReferenceAdapters)
        if not len(self.batch.adapter_slots):
            return results
        return [table.updated(self.batch, x, *pair) for pair in zip(sites, results, strict=True)]

    def project_heads(self, x: Tensor, weights: Sequence[ReferenceMatrix]) -> Tensor:
        inputs, pieces = weights[0].weight.shape[1], []
        for head, weight in zip(x.unflatten(1, (len(weights), -1)).unbind(1), weights, strict=True):
            pieces += [weight.multiply(head[:, :inputs]), head[:, inputs:]]
        return torch.cat(pieces, 1)

    def columns(self, x: Tensor, first: int, count: int) -> Tensor:
        return x[:, first : first + count]

    def concat(self, *pieces: Tensor) -> Tensor:
        return torch.cat(pieces, 1)

    def place_images(self, x: Tensor) -> Tensor:
        rows = torch.from_numpy(self.batch.image_rows).long()
        embeddings = torch.tensor(self.batch.image_embeddings).view(len(rows), x.shape[1])
        return x.index_copy(0, rows, embeddings)

    def rms_norm(
        self, x: Tensor, weight: Tensor | None, epsilon: float, size: int | None = None
    ) -> Tensor:
        if weight is None:
            weight = torch.ones(x.shape[1])
        runs = torch.unflatten(x, 1, (-1, size or len(weight)))
        normed = runs * (runs.square().mean(-1, keepdim=True) + epsilon).rsqrt()
        return (normed * weight.view(-1, runs.shape[-1])).flatten(1)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        return layer_norm(x, weight.shape, weight, bias, epsilon)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def multiply(self, a: Tensor, b: Tensor) -> Tensor:
        return a * b

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def clamp(self, x: Tensor, low: float, high: float) -> Tensor:
        return x.clamp(low, high)

    def activate(self, x: Tensor, kind: Activation) -> Tensor:
        return ACTIVATIONS[kind](x)

    def gate(self, gate: Tensor, x: Tensor, kind: Activation) -> Tensor:
        return ACTIVATIONS[kind](gate) * x

    def rotary_angles(self, frequencies: Tensor, scale: float) -> Tensor:
        return _cosines_and_sines(self._positions[:, None] * frequencies) * scale

    def multimodal_angles(
        self, frequencies: Tensor, scale: float, row_pairs: int, column_pairs: int
    ) -> Tensor:
        positions = self._positions[:, None]
        if len(self.batch.rotary_shifts):
            axes = torch.zeros(len(frequencies), dtype=torch.long)
            for axis, pairs in ((1, row_pairs), (2, column_pairs)):
                axes[axis : ROTARY_AXES * pairs : ROTARY_AXES] = axis
            shifts = torch.from_numpy(self.batch.rotary_shifts).view(-1, ROTARY_AXES)
            positions = positions + shifts[:, axes]
        return _cosines_and_sines(positions * frequencies) * scale

    def rotate(self, x: Tensor, angles: Tensor, head_size: int, axes: int = 1) -> Tensor:
        cos, sin = angles.unflatten(1, (1, axes, -1)).chunk(2, -1)
        pairs = cos.shape[-1]
        parts = x.unflatten(1, (-1, axes, head_size // axes))
        a, b, rest = parts.tensor_split([pairs, 2 * pairs], -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1).flatten(1)

    def rotate_pairs(self, x: Tensor, angles: Tensor, head_size: int) -> Tensor:
        cos, sin = angles[:, None].chunk(2, -1)
        kept, last = x.unflatten(1, (-1, head_size)).tensor_split([-angles.shape[1]], -1)
        a, b = last[..., 0::2], last[..., 1::2]
        turned = torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(2)
        return torch.cat([kept, turned], -1).flatten(1)

    def store_kv(self, keys: Tensor, values: Tensor, layer: KvLayer) -> None:
        self._store(torch.stack([keys, values], 1), layer)

    def store_latent(self, rows: Tensor, layer: KvLayer) -> None:
        self._store(rows[:, None], layer)

    def attend(
        self,
        queries: Tensor,
        layer: KvLayer,
        scale: float,
        *,
        bidirectional: bool = False,
        sinks: Tensor | None = None,
    ) -> Tensor:
        ends = self._positions + layer.sees_own
        if bidirectional and len(self.batch.visible_ends):
            ends = torch.from_numpy(self.batch.visible_ends).long()
        grouped = queries.unflatten(1, (layer.heads, -1, layer.head_size))
        results = []
        for span, rows in enumerate(self.batch.spans):
            at = self._positions[rows]
            first = max(first_visible(int(at[0]), layer.window), layer.first_key)
            seen = torch.arange(first, int(ends[rows[-1]]))
            keys, values = self._stored(span, layer, seen)
            distance = at[:, None] - seen
            hidden = (seen >= ends[rows][:, None]) | (distance >= (layer.window or torch.inf))
            scores = torch.einsum("qhgd,khd->hgqk", grouped[rows], keys) * scale
            scores = scores.masked_fill(hidden, -torch.inf)
            if sinks is not None:
                extra = sinks.view(layer.heads, -1, 1, 1).expand(-1, -1, len(at), 1)
                scores = torch.cat([scores, extra], -1)
            weights = scores.softmax(-1)[..., : len(seen)]
            results.append(torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1))
        return torch.cat(results)

    def attend_spans(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        head_size: int,
        scale: float,
        *,
        bias: Tensor | None = None,
        half: bool = False,
    ) -> Tensor:
        results = []
        for rows in self.batch.spans:
            q, k, v = (x[rows].unflatten(1, (-1, head_size)) for x in (queries, keys, values))
            scores = torch.einsum("qhd,khd->hqk", q, k) * scale
            if bias is not None:
                table, at = bias.view(len(scores), -1), torch.arange(len(rows))
                scores += table[:, at[:, None] - at + table.shape[1] // 2]
            results.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1))
        return torch.cat(results)

    def pool(self, x: Tensor, mode: Pooling) -> Tensor:
        pooled = x.new_empty(len(self.batch.outputs), x.shape[1])
        for index, first in enumerate(self.batch.outputs.tolist()):
            end = next(rows.stop for rows in self.batch.spans if first in rows)
            rows, weights = x[first:end], self._positions[first:end, None] + 1
            pooled[index] = {
                "mean": rows.mean(0),
                "mean_sqrt_len": rows.sum(0) / len(rows) ** 0.5,
                "weighted_mean": (rows * weights).sum(0) / weights.sum(),
                "max": rows.amax(0),
                "last": rows[-1],
            }[mode]
        return pooled

    def store_rows(self, x: Tensor, layer: RowLayer) -> None:
        stored = self._stored_rows(layer)
        for span, rows in enumerate(self.batch.spans):
            stored[self._places(span, layer, self._positions[rows])] = x[rows].to(stored.dtype)

    def previous_rows(self, layer: RowLayer) -> Tensor:
        stored, before = self._stored_rows(layer), self._positions - 1
        found = [
            stored[self._places(span, layer, before[rows].clamp(min=0))]
            for span, rows in enumerate(self.batch.spans)
        ]
        return torch.cat(found).float().masked_fill(before[:, None] < 0, 0)

    def select_outputs(self, x: Tensor) -> Tensor:
        return x[torch.from_numpy(self.batch.outputs)]

    def communicate(self, x: Tensor, width: int, collective: Collective) -> Tensor:
        return collective(x)

    def _store(self, sides: Tensor, layer: KvLayer) -> None:
        assert self.cache is not None, "a model with attention is compiled with a cache"
        heads = sides.view(len(sides), layer.sides, layer.heads, layer.head_size)
        for span, rows in enumerate(self.batch.spans):
            places = self._places(span, layer, self._positions[rows])
            write_kv(self.cache, layer, places, heads[rows])

    def _stored(self, span: int, layer: KvLayer, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and the values, each [position, head, dimension]."""
        assert self.cache is not None, "a model with attention is compiled with a cache"
        sides = read_kv(self.cache, layer, self._places(span, layer, positions))
        return sides[:, 0], sides[:, -1, :, : layer.value_size]

    def _stored_rows(self, layer: RowLayer) -> Tensor:
        """[page, token, column]"""
        assert self.cache is not None, "a model that stores rows is compiled with a cache"
        dtype = layer.element(self.cache.kv_dtype)
        share = self.cache.pages[:, self.cache.kv_places[layer].offset :].view(dtype)
        return share[:, : PAGE_TOKENS * layer.width].view(-1, PAGE_TOKENS, layer.width)

    def _places(self, span: int, layer: PagedLayer, positions: Tensor) -> tuple[Tensor, Tensor]:
        assert self.cache is not None
        table = self.batch.page_table(span, self.cache.kv_places[layer].group)
        return torch.from_numpy(table).long()[positions // PAGE_TOKENS], positions % PAGE_TOKENS
