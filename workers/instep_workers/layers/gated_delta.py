"""The Gated DeltaNet layer of Qwen3-Next and Qwen3.5."""

from collections.abc import Sequence

from instep_kernels.cache_layers import Share
from instep_kernels.handles import Act, Matrix
from instep_kernels.mixer_ops import GatedDelta
from instep_kernels.scan_layout import ScanShape
from instep_workers.layers.decoder import ForwardContext, ModelConfig, split
from instep_workers.layers.parallel_linear import GatheredLinear
from instep_workers.layers.recurrent import load_convolution, load_decay
from instep_workers.layers.transformer import RmsNorm
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.sharding.shard import moved, widened


class GatedDeltaMixer:
    """A Gated DeltaNet layer, sharded by key heads."""

    def __init__(self, config: ModelConfig, loader: WeightLoader) -> None:
        hidden, heads = config.hidden_size, config.linear_num_value_heads
        key_heads, key_size = config.linear_num_key_heads, config.linear_key_head_dim
        keys, values = key_heads * key_size, heads * config.linear_value_head_dim
        if heads % key_heads:
            raise ValueError(f"{heads} value heads cannot share {key_heads} key heads evenly")
        # GGUF files order value heads in this way, and quantised columns cannot be moved back.
        tiled = getattr(config, "value_heads_tiled", False)
        own = loader.shard.heads(key_heads, "key heads of the delta rule")
        own_heads = [widened(own, heads // key_heads)]
        if tiled:
            own_heads = [moved(own, first) for first in range(0, heads, key_heads)]
        own_keys = widened(own, key_size)
        own_values = [widened(part, config.linear_value_head_dim) for part in own_heads]
        channels = [
            own_keys,
            moved(own_keys, keys),
            *(moved(part, 2 * keys) for part in own_values),
        ]
        self._widths = len(own_keys), len(own_keys), sum(map(len, own_values))
        # Qwen3-Next fuses both pairs of projections. Its GGUF files keep only the second so.
        fuses = config.model_type == "qwen3_next"
        if fuses and "in_proj_qkvz.weight" in loader:
            sizes = key_size, key_size, values // key_heads, values // key_heads
            self._projections = _unfused(loader, config, "in_proj_qkvz", own, sizes, (0, 1, 2), [3])
        else:
            self._projections = [
                loader.matrix("in_proj_qkv", 2 * keys + values, hidden, rows=channels),
                loader.matrix("in_proj_z", values, hidden, rows=own_values),
            ]
        if fuses:
            rates = [heads // key_heads] * 2
            self._projections += _unfused(loader, config, "in_proj_ba", own, rates, [1], [0])
        else:
            self._projections += [
                loader.matrix(f"in_proj_{x}", heads, hidden, rows=own_heads) for x in "ab"
            ]
        taps = config.linear_conv_kernel_dim
        self._convolution = load_convolution(
            loader["conv1d"], 2 * keys + values, channels, taps, config.hidden_act
        )
        shape = ScanShape(
            heads=sum(map(len, own_heads)),
            size=config.linear_value_head_dim,
            key_heads=len(own),
            depth=key_size,
        )
        self._recurrence = GatedDelta(
            decay=load_decay(loader, heads, own_heads),
            key_heads=len(own),
            tiled=tiled,
            state=loader.state_layer(
                shape.state_layer(Share(heads, own_heads), Share(key_heads, [own]))
            ),
        )
        # Unlike the model's other norms, this one is saved as it is used.
        self._norm = RmsNorm.load(loader["norm"], config.linear_value_head_dim, config.rms_norm_eps)
        runs = len(own_values)
        gather = loader.shard.gather(key_heads, values // key_heads // runs, runs)
        self._output = GatheredLinear(loader, "out_proj", hidden, values, gather)

    def __call__(self, ctx: ForwardContext, x: Act) -> Act:
        ops = ctx.ops
        mixed, gate, dt, beta = ops.project(x, *self._projections)
        queries, keys, values = split(ctx, ops.convolve(mixed, self._convolution), *self._widths)
        read = ops.gated_delta(queries, keys, values, dt, beta, self._recurrence)
        return self._output(ops, ops.gate(gate, self._norm(ctx, read), "silu"))


def _unfused(
    loader: WeightLoader,
    config: ModelConfig,
    name: str,
    own: range,
    sizes: Sequence[int],
    *matrices: Sequence[int],
) -> list[Matrix]:
    """Cuts up a matrix that has, for each key head in turn, parts of these `sizes`.

    Each of `matrices` lists the parts that it is made of. It gets them for the `own` key heads.
    """
    stride = sum(sizes)

    def rows(part: int) -> list[range]:
        return [moved(range(sizes[part]), head * stride + sum(sizes[:part])) for head in own]

    shape = config.linear_num_key_heads * stride, config.hidden_size
    return [
        loader.matrix(name, *shape, rows=[run for part in parts for run in rows(part)])
        for parts in matrices
    ]
