"""The Mamba2 mixer, which Nemotron-H and Granite share."""

from dataclasses import dataclass

from instep_kernels.cache_layers import Share
from instep_kernels.handles import Act
from instep_kernels.mixer_ops import Mamba2
from instep_kernels.scan_layout import ScanShape
from instep_workers.layers.decoder import ForwardContext, split
from instep_workers.layers.parallel_linear import GatheredLinear, gathered
from instep_workers.layers.recurrent import load_convolution, load_decay
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.sharding.shard import moved, widened


@dataclass(frozen=True, slots=True, kw_only=True)
class Mamba2Settings:
    """A Mamba2 layer's sizes and constants, which each family's configuration names differently."""

    hidden: int
    heads: int
    head_size: int
    groups: int
    state_size: int
    taps: int
    activation: str
    step_limits: tuple[float, float]
    epsilon: float


class Mamba2Mixer:
    """A Mamba2 layer, sharded by groups of heads. With too few groups, ranks share one."""

    def __init__(self, settings: Mamba2Settings, loader: WeightLoader) -> None:
        hidden, heads, groups, shard = (
            settings.hidden,
            settings.heads,
            settings.groups,
            loader.shard,
        )
        inner, shared = heads * settings.head_size, groups * settings.state_size
        channels = inner + 2 * shared
        if heads % groups:
            raise ValueError(f"{heads} Mamba2 heads do not make {groups} equal groups")
        shard.heads(heads, "Mamba2 heads")
        # Heads share a group's B and C as query heads share a key head.
        own_heads, own = shard.attention(heads, groups)
        own_inner = widened(own_heads, settings.head_size)
        own_shared = widened(own, settings.state_size)
        own_channels = [own_inner, moved(own_shared, inner), moved(own_shared, inner + shared)]
        self._widths = len(own_inner), len(own_shared), len(own_heads)
        rows = [own_inner, *(moved(part, inner) for part in own_channels)]
        rows.append(moved(own_heads, inner + channels))
        self._input = loader.matrix("in_proj", inner + channels + heads, hidden, rows=rows)
        self._convolution = load_convolution(
            loader["conv1d"], channels, own_channels, settings.taps, settings.activation
        )
        shape = ScanShape(
            heads=len(own_heads),
            size=settings.head_size,
            key_heads=len(own),
            depth=settings.state_size,
        )
        self._recurrence = Mamba2(
            decay=load_decay(loader, heads, [own_heads]),
            step_limits=settings.step_limits,
            skip=loader.vector("D", heads, [own_heads]),
            groups=len(own),
            state=loader.state_layer(
                shape.state_layer(Share(heads, [own_heads]), Share(groups, [own]))
            ),
        )
        # The norm spans a group, so ranks that share one gather before it.
        gather, early = (
            shard.gather_attention(heads, groups, settings.head_size),
            shard.tp_size > groups,
        )
        self._gather_before_norm = gather if early else None
        self._norm = loader.vector("norm.weight", inner, None if early else [own_inner])
        self._epsilon, self._group_width = settings.epsilon, inner // groups
        self._output = GatheredLinear(loader, "out_proj", hidden, inner, None if early else gather)

    def __call__(self, ctx: ForwardContext, x: Act) -> Act:
        ops, (inner, shared, heads) = ctx.ops, self._widths
        gate, mixed, dt = split(ctx, ops.linear(x, self._input), inner, inner + 2 * shared, heads)
        x, b, c = split(ctx, ops.convolve(mixed, self._convolution), inner, shared, shared)
        gated = ops.gate(gate, ops.mamba2(x, b, c, dt, self._recurrence), "silu")
        gated = gathered(ops, gated, self._gather_before_norm)
        return self._output(ops, ops.rms_norm(gated, self._norm, self._epsilon, self._group_width))
