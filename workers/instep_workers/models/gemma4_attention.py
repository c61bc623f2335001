"""Gemma 4's attention: sliding and full layers differ in shape, and the last ones may own no KV."""

from instep_kernels.cache_layers import KvLayer
from instep_kernels.handles import Act
from instep_workers.layers.decoder import Layer, ModelConfig, Pass
from instep_workers.layers.parallel_linear import RowParallelLinear
from instep_workers.layers.transformer import RmsNorm
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.parallel.share import widened


class Attention:
    def __init__(
        self,
        config: ModelConfig,
        parts: WeightLoader,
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
        own, own_kv = parts.share.attention(heads, kv_heads)
        queries, keys = [widened(own, size)], [widened(own_kv, size)]
        sliding = config.layer_types[index] == "sliding_attention"
        self._bidirectional = sliding and config.use_bidirectional_attention == "vision"
        self._rotary, self._epsilon = rotary, config.rms_norm_eps
        self._projections = [parts.matrix("q_proj", heads * size, hidden, rows=queries)]
        self._query_norm = RmsNorm.load(parts["q_norm"], size, self._epsilon)
        self._output = RowParallelLinear(parts, "o_proj", hidden, heads * size, queries)
        if borrowed:
            self.cache = borrowed
            # Published checkpoints keep these, though nothing reads them.
            for name in ("k_proj", "v_proj", "k_norm"):
                parts[name].ignore()
            return
        self.cache = parts.kv_layer(len(own_kv), size, config.sliding_window if sliding else None)
        self._key_norm = RmsNorm.load(parts["k_norm"], size, self._epsilon)
        self._projections.append(parts.matrix("k_proj", kv_heads * size, hidden, rows=keys))
        if sliding or not config.attention_k_eq_v:
            self._projections.append(parts.matrix("v_proj", kv_heads * size, hidden, rows=keys))

    def __call__(self, run: Pass, x: Act) -> Act:
        ops = run.ops
        queries, *own = ops.project(x, *self._projections)
        if own:
            # One projection may serve as both, and still the two differ once normed and turned.
            keys = self._rotary(run, self._key_norm(run, own[0]))
            values = ops.rms_norm(own[-1], None, self._epsilon, self.cache.head_size)
            ops.store_kv(keys, values, self.cache)
        queries = self._rotary(run, self._query_norm(run, queries))
        attended = ops.attend(queries, self.cache, 1.0, bidirectional=self._bidirectional)
        return self._output(ops, attended)
