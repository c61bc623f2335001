"""Recurrent layers and experts, as their definitions read."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from instep_kernels.batch import NO_SLOT, Batch
from instep_kernels.cache_layers import CacheMemory, StateLayer
from instep_kernels.collectives import AllGather
from instep_kernels.handles import Activation
from instep_kernels.mixer_ops import (
    ClampedSwiglu,
    Convolution,
    ExpertWeights,
    GatedDelta,
    Mamba2,
    MixerOps,
    Routing,
)
from instep_kernels.reference.activations import ACTIVATIONS

Advance = Callable[[int, Tensor], tuple[Tensor, Tensor]]
"""From a row and the state before it to the row's output and the state after it."""


class ReferenceMixers(MixerOps):
    batch: Batch
    cache: CacheMemory | None

    def convolve(self, x: Tensor, layer: Convolution) -> Tensor:
        taps = layer.taps.view(-1, x.shape[1])

        def advance(row: int, earlier: Tensor) -> tuple[Tensor, Tensor]:
            window = torch.cat([earlier, x[row, None]])
            return (window * taps).sum(0), window[1:]

        sums = self._scan(layer.state, (len(taps) - 1, x.shape[1]), advance)
        if layer.bias is not None:
            sums += layer.bias
        return silu(sums) if layer.silu else sums

    def mamba2(self, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, layer: Mamba2) -> Tensor:
        heads = dt.shape[1]
        steps = softplus(dt + layer.decay.step_bias).clamp(*layer.step_limits)
        decays = (steps * layer.decay.rates).exp()
        x = x.unflatten(1, (heads, -1))
        group = torch.arange(heads) // (heads // layer.groups)
        b, c = (shared.unflatten(1, (layer.groups, -1))[:, group] for shared in (b, c))

        def advance(row: int, state: Tensor) -> tuple[Tensor, Tensor]:
            state = state * decays[row, :, None, None]
            state += _outer(b[row], x[row] * steps[row, :, None])
            return _read(c[row], state) + layer.skip[:, None] * x[row], state

        return self._scan(layer.state, (heads, b.shape[2], x.shape[2]), advance)

    def gated_delta(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        dt: Tensor,
        beta: Tensor,
        layer: GatedDelta,
    ) -> Tensor:
        heads, key_heads = dt.shape[1], layer.key_heads
        decays = (softplus(dt + layer.decay.step_bias) * layer.decay.rates).exp()
        values = values.unflatten(1, (heads, -1))
        ids = torch.arange(heads)
        paired = ids % key_heads if layer.tiled else ids // (heads // key_heads)
        queries, keys = (
            _unit_length(shared.unflatten(1, (key_heads, -1)))[:, paired]
            for shared in (queries, keys)
        )
        depth = keys.shape[2]

        def advance(row: int, state: Tensor) -> tuple[Tensor, Tensor]:
            state = state * decays[row, :, None, None]
            error = values[row] - _read(keys[row], state)
            state += _outer(keys[row], error * beta[row, :, None].sigmoid())
            return _read(queries[row], state) / depth**0.5, state

        return self._scan(layer.state, (heads, depth, values.shape[2]), advance)

    def deinterleave(self, x: Tensor, size: int) -> tuple[Tensor, Tensor]:
        even, odd = x.unflatten(1, (-1, 2, size)).unbind(2)
        return even.flatten(1), odd.flatten(1)

    def route(self, logits: Tensor, routing: Routing) -> Tensor:
        scores = logits.softmax(1) if routing.scoring == "softmax" else logits.sigmoid()
        merits = scores if routing.selection_bias is None else scores + routing.selection_bias
        if routing.chosen_groups < routing.groups:
            grouped = merits.unflatten(1, (routing.groups, -1))
            best_groups = _best(grouped.topk(2).values.sum(2), routing.chosen_groups)
            closed = torch.ones(grouped.shape[:2], dtype=torch.bool).scatter(1, best_groups, False)
            merits = grouped.masked_fill(closed[..., None], -torch.inf).flatten(1)
        ids = _best(merits, routing.chosen)
        weights = scores.gather(1, ids)
        if routing.renormalize:
            weights /= weights.sum(1, keepdim=True) + 1e-20
        if routing.expert_scales is not None:
            weights *= routing.expert_scales[ids]
        return torch.cat([ids.float(), weights * routing.scale], 1)

    def experts(
        self, x: Tensor, routes: Tensor, weights: ExpertWeights, gather: AllGather | None = None
    ) -> Tensor:
        ids, shares = routes.chunk(2, 1)
        kind = weights.activation
        result = x.new_zeros(len(x), len(weights.down[0].weight))
        for expert, (up, down) in enumerate(zip(weights.up, weights.down, strict=True)):
            rows, ranks = (ids == expert).nonzero(as_tuple=True)
            inner = up.multiply(x[rows])
            if weights.gate:
                inner = _gated(kind, weights.gate[expert].multiply(x[rows]), inner)
            elif inner.shape[1] > (gather.own_width if gather else down.weight.shape[1]):
                inner = _gated(kind, *inner.chunk(2, 1))
            elif isinstance(kind, ClampedSwiglu):
                raise ValueError("A clamped SwiGLU needs a gate.")
            else:
                inner = ACTIVATIONS[kind](inner)
            inner = gather.join(inner) if gather else inner
            result.index_add_(0, rows, down.multiply(inner) * shares[rows, ranks, None])
        return result

    def _scan(self, layer: StateLayer, shape: tuple[int, ...], advance: Advance) -> Tensor:
        assert self.cache is not None, "a recurrent model is compiled with a cache"
        offset = self.cache.state_offsets[layer]
        slots = self.cache.states[:, offset : offset + 4 * layer.size].view(torch.float32)
        outputs = []
        for rows, read in zip(self.batch.spans, self.batch.state_reads, strict=True):
            state = torch.zeros(shape) if read == NO_SLOT else slots[read].view(shape)
            for row in rows:
                output, state = advance(row, state)
                outputs.append(output.flatten())
                if (write := self.batch.state_writes[row]) != NO_SLOT:
                    slots[write] = state.flatten()
        return torch.stack(outputs)


def _gated(kind: Activation | ClampedSwiglu, gate: Tensor, up: Tensor) -> Tensor:
    if not isinstance(kind, ClampedSwiglu):
        return ACTIVATIONS[kind](gate) * up
    gate, up = gate.clamp(max=kind.limit), up.clamp(-kind.limit, kind.limit)
    return gate * (kind.slope * gate).sigmoid() * (up + 1)


def _outer(keys: Tensor, values: Tensor) -> Tensor:
    return keys[:, :, None] * values[:, None]


def _read(keys: Tensor, state: Tensor) -> Tensor:
    return (keys[:, :, None] * state).sum(1)


def _unit_length(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _best(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(dim=1, descending=True, stable=True)[:, :count]
