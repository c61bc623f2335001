"""Multi-head latent attention (MLA), whose cache holds one row a token for all heads.

The matrix that would expand a row into each head's key and value is folded into the queries and
the outputs instead. Expanding would be cheaper for prompts, but rounds differently, so prompts and
decoding use this one form.
"""

import math

from instep_core.errors import ConfigError
from instep_kernels.handles import Act, Matrix
from instep_workers.checkpoint.quantized import Quantized
from instep_workers.layers.decoder import ForwardContext, ModelConfig, split
from instep_workers.layers.parallel_linear import GatheredLinear
from instep_workers.layers.rope_settings import rope_of
from instep_workers.layers.rotary import Rotary, yarn_growth
from instep_workers.layers.transformer import RmsNorm
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.sharding.shard import widened

# The epsilon of both latent norms, which do not follow the configuration's.
_EPSILON = 1e-6
_LATENT_STEP = 32


class LatentAttention:
    """Causal latent attention. Ranks divide the heads, and each holds the whole cache."""

    def __init__(self, config: ModelConfig, loader: WeightLoader, rotary: Rotary) -> None:
        hidden, heads = config.hidden_size, config.num_attention_heads
        latent, rotated = config.kv_lora_rank, config.qk_rope_head_dim
        if latent % _LATENT_STEP or rotated < 1:
            raise ConfigError(
                f"kv_lora_rank is {latent} and qk_rope_head_dim is {rotated}; "
                f"expected a multiple of {_LATENT_STEP}, and some rotated columns."
            )
        self._widths, self._rotary = (latent, rotated), rotary
        self._head_size = size = config.qk_nope_head_dim + rotated
        own = loader.shard.heads(heads, "attention heads")

        rank, rows = config.q_lora_rank, [widened(own, size)]
        self._query_norm = None
        if rank is None:
            self._to_queries = loader.matrix("q_proj", heads * size, hidden, rows=rows)
        else:
            self._to_queries = loader.matrix("q_a_proj", rank, hidden)
            self._query_norm = RmsNorm.load(loader["q_a_layernorm"], rank, _EPSILON)
            self._widen_queries = loader.matrix("q_b_proj", heads * size, rank, rows=rows)
        self._to_row = loader.matrix("kv_a_proj_with_mqa", latent + rotated, hidden)
        self._latent_norm = RmsNorm.load(loader["kv_a_layernorm"], latent, _EPSILON)
        self._into_latent, self._out_of_latent = _load_folds(config, loader, own)

        self._cache = loader.latent_layer(latent, rotated)
        self._scale = _yarn_factor(config) / math.sqrt(size)
        gather = loader.shard.gather(heads, config.v_head_dim)
        self._output = GatheredLinear(loader, "o_proj", hidden, heads * config.v_head_dim, gather)

    def __call__(self, ctx: ForwardContext, x: Act) -> Act:
        ops = ctx.ops
        queries, row = ops.project(x, self._to_queries, self._to_row)
        self._store(ctx, row)
        if self._query_norm:
            queries = ops.linear(self._query_norm(ctx, queries), self._widen_queries)
        queries = ops.rotate_pairs(queries, self._rotary.angles(ctx), self._head_size)
        attended = ops.attend(
            ops.project_heads(queries, self._into_latent), self._cache, self._scale
        )
        return self._output(ops, ops.project_heads(attended, self._out_of_latent))

    def store_kv(self, ctx: ForwardContext, x: Act) -> None:
        """Stores the latent rows, and does not attend."""
        self._store(ctx, ctx.ops.linear(x, self._to_row))

    def _store(self, ctx: ForwardContext, row: Act) -> None:
        ops = ctx.ops
        latent, key = split(ctx, row, *self._widths)
        key = ops.rotate_pairs(key, self._rotary.angles(ctx), self._widths[1])
        ops.store_latent(ops.concat(self._latent_norm(ctx, latent), key), self._cache)


def _load_folds(
    config: ModelConfig, loader: WeightLoader, own: range
) -> tuple[list[Matrix], list[Matrix]]:
    """For each of the heads `own`: from its query into the latent space, and back to its value."""
    heads, latent = config.num_attention_heads, config.kv_lora_rank
    key, value = config.qk_nope_head_dim, config.v_head_dim
    if "kv_b_proj.weight" not in loader and "k_b_proj.0.weight" in loader:
        # GGUF files have the two apart, and the first already transposed.
        def of_heads(name: str, *shape: int) -> list[Matrix]:
            every = (loader.only_if(h in own).matrix(f"{name}.{h}", *shape) for h in range(heads))
            return list(every)[own.start : own.stop]

        return of_heads("k_b_proj", latent, key), of_heads("v_b_proj", value, latent)

    size = key + value
    weight = loader.weight("kv_b_proj.weight", (heads * size, latent), [widened(own, size)])
    if weight is None:
        return [], []
    if isinstance(weight, Quantized) and weight.order is not None:
        # A head's inputs cannot be permuted, as act-order would need.
        weight = weight.floats()
    starts = range(0, len(own) * size, size)
    return (
        [loader.as_transposed(weight[start : start + key]) for start in starts],
        [loader.as_matrix(weight[start + key : start + size]) for start in starts],
    )


def _yarn_factor(config: ModelConfig) -> float:
    """YaRN's factor on a whole attention score, and not only on its rotated part."""
    rope = rope_of(config)
    if rope.get("rope_type", "default") == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    growth = yarn_growth(rope["factor"], rope["mscale_all_dim"])
    return growth * growth
