"""Gemma 4's attention: sliding and full layers differ in shape, and the last ones may own no KV."""

from instep_kernels.cache_layers import KvLayer
from instep_kernels.handles import Act
from instep_workers.layers.decoder import ForwardContext, Layer, ModelConfig
from instep_workers.layers.parallel_linear import GatheredLinear
from instep_workers.layers.transformer import RmsNorm
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.sharding.shard import widened


class Gemma4Attention:
    """Gemma 4's attention layer, which may read an earlier layer's KV cache."""

    def __init__(
        self,
        config: ModelConfig,
        loader: WeightLoader,
        index: int,
        rotary: Layer,
        borrowed: KvLayer | None,
    ) -> None:
        """With `borrowed`, it reads another layer's keys and values and stores none."""
        shape, hidden = config.per_layer_config[index], config.hidden_size
        size, heads, kv_heads = (
            shape.head_dim,
            config.num_attention_heads,
            shape.num_key_value_heads,
        )
        own, own_kv = loader.shard.attention(heads, kv_heads)
        queries, keys = [widened(own, size)], [widened(own_kv, size)]
        sliding = config.layer_types[index] == "sliding_attention"
        self._bidirectional = sliding and config.use_bidirectional_attention == "vision"
        self._rotary, self._epsilon = rotary, config.rms_norm_eps
        self._projections = [loader.matrix("q_proj", heads * size, hidden, rows=queries)]
        self._query_norm = RmsNorm.load(loader["q_norm"], size, self._epsilon)
        gather = loader.shard.gather_attention(heads, kv_heads, size)
        self._output = GatheredLinear(loader, "o_proj", hidden, heads * size, gather)
        if borrowed:
            self.cache = borrowed
            # Published checkpoints keep these, though nothing reads them.
            for name in ("k_proj", "v_proj", "k_norm"):
                loader[name].ignore()
            return
        window = config.sliding_window if sliding else None
        self.cache = loader.kv_layer(kv_heads, own_kv, size, window)
        self._key_norm = RmsNorm.load(loader["k_norm"], size, self._epsilon)
        self._projections.append(loader.matrix("k_proj", kv_heads * size, hidden, rows=keys))
        if sliding or not config.attention_k_eq_v:
            self._projections.append(loader.matrix("v_proj", kv_heads * size, hidden, rows=keys))

    def __call__(self, ctx: ForwardContext, x: Act) -> Act:
        ops = ctx.ops
        queries, *own = ops.project(x, *self._projections)
        queries = self._rotary(ctx, self._query_norm(ctx, queries))
        if own:
            # One projection may serve as both, since the two differ once normed and rotated.
            keys = self._rotary(ctx, self._key_norm(ctx, own[0]))
            values = ops.rms_norm(own[-1], None, self._epsilon, self.cache.head_size)
            ops.store_kv(keys, values, self.cache)
        attended = ops.attend(queries, self.cache, 1.0, bidirectional=self._bidirectional)
        return self._output(ops, attended)
