"""Records recurrent layers and experts."""

from dataclasses import replace

from instep_kernels.cache_layers import CacheMemory, StateLayer
from instep_kernels.collectives import AllGather
from instep_kernels.cpu import _native
from instep_kernels.cpu._native import Tensor
from instep_kernels.handles import Activation
from instep_kernels.mixer_ops import (
    ClampedSwiglu,
    Convolution,
    ExpertWeights,
    GatedDelta,
    Mamba2,
    Routing,
)
from instep_kernels.ops import Ops


class MixerRecorder(Ops):
    _program: _native.Program
    _cache: CacheMemory | None

    def convolve(self, x: Tensor, layer: Convolution) -> Tensor:
        return self._program.convolve(
            x, layer.taps, layer.bias, layer.silu, self._placed_state(layer.state)
        )

    def mamba2(self, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, layer: Mamba2) -> Tensor:
        decay = _native.Decay(layer.decay.rates, layer.decay.step_bias)
        state = self._placed_state(layer.state)
        return self._program.mamba2(
            x, b, c, dt, decay, layer.step_limits, layer.skip, layer.groups, state
        )

    def gated_delta(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        dt: Tensor,
        beta: Tensor,
        layer: GatedDelta,
    ) -> Tensor:
        decay = _native.Decay(layer.decay.rates, layer.decay.step_bias)
        state = self._placed_state(layer.state)
        return self._program.gated_delta(
            queries, keys, values, dt, beta, decay, layer.key_heads, layer.tiled, state
        )

    def deinterleave(self, x: Tensor, size: int) -> tuple[Tensor, Tensor]:
        return self._program.deinterleave(x, size)

    def route(self, logits: Tensor, routing: Routing) -> Tensor:
        return self._program.route(
            logits,
            chosen=routing.chosen,
            scoring=_native.Scoring[routing.scoring],
            selection_bias=routing.selection_bias,
            groups=routing.groups,
            chosen_groups=routing.chosen_groups,
            renormalize=routing.renormalize,
            scale=routing.scale,
            expert_scales=routing.expert_scales,
        )

    def experts(
        self, x: Tensor, routes: Tensor, weights: ExpertWeights, gather: AllGather | None = None
    ) -> Tensor:
        program, activation = self._program, _native_activation(weights.activation)
        if gather is None:
            return program.experts(x, routes, weights.gate, weights.up, weights.down, activation)
        own = program.experts_up(x, routes, weights.gate, weights.up, gather.own_width, activation)
        whole = self.all_gather(own, replace(gather, runs=routes.width // 2))
        return program.experts_down(whole, routes, weights.down)

    def _placed_state(self, layer: StateLayer) -> _native.StateLayer:
        assert self._cache is not None, "a recurrent model is compiled with a cache"
        offset = self._cache.state_offsets[layer]
        return _native.StateLayer(self._cache.states.numpy(), offset, layer.size)


def _native_activation(
    kind: Activation | ClampedSwiglu,
) -> "_native.Activation | _native.ClampedSwiglu":
    if isinstance(kind, ClampedSwiglu):
        return _native.ClampedSwiglu(kind.slope, kind.limit)
    return _native.Activation[kind]
