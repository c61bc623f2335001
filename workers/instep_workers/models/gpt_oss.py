"""gpt-oss: attention with sinks, and experts with biases and a clamped gate."""

from collections.abc import Sequence
from typing import Any

from instep_kernels.handles import Act, Activation, Matrix
from instep_kernels.mixer_ops import ClampedSwiglu, ExpertWeights, Routing
from instep_workers.checkpoint.gguf_names import LAYER_NAMES, TensorNames, mlp_names
from instep_workers.checkpoint.quantized import as_floats
from instep_workers.layers.decoder import ForwardContext, Layer
from instep_workers.layers.experts import ExpertNames, Experts
from instep_workers.layers.transformer import Attention
from instep_workers.layers.weight_loader import WeightLoader, cut_floats
from instep_workers.models.llama_like import Windowed
from instep_workers.sharding.shard import widened


class GptOss(Windowed):
    """gpt-oss's builder."""

    def attention(self, index: int, heads: WeightLoader, **options: Any) -> Attention:
        return super().attention(index, heads, sinks_name="sinks", **options)

    def feed_forward(self, index: int, layer: WeightLoader) -> Layer:
        config, count = self.config, self.config.num_local_experts
        router = layer.matrix("mlp.router", count, self.hidden, keep_precision=True)
        # Equal to a softmax over the chosen experts alone.
        routing = Routing(chosen=config.num_experts_per_tok, renormalize=True)
        gating = ClampedSwiglu(slope=config.swiglu_alpha, limit=config.swiglu_limit)
        # GGUF files store the gate separately, and transpose no matrix.
        kind = AlternatingExperts if "mlp.experts.gate_up_proj" in layer else Experts
        experts = kind(layer["mlp.experts"], count, self.hidden, config.intermediate_size, gating)

        def mix(ctx: ForwardContext, x: Act) -> Act:
            return experts(ctx.ops, x, ctx.ops.route(ctx.ops.linear(x, router), routing))

        return mix


class AlternatingExperts(Experts):
    """Experts as gpt-oss's safetensors hold them, with the outputs of gate and up interleaved."""

    @staticmethod
    def load(
        loader: WeightLoader,
        count: int,
        hidden: int,
        inner: int,
        activation: Activation | ClampedSwiglu,
        gated: bool,
        names: ExpertNames,
    ) -> ExpertWeights:
        own_pairs, own = widened(loader.shard.split(inner), 2), loader.shard.split(hidden)
        gate, up = _dealt(loader, names.gate_up, (count, 2 * inner, hidden), own_pairs, 2)
        (down,) = _dealt(loader, names.down, (count, hidden, inner), own, 1)
        return ExpertWeights(activation=activation, gate=gate, up=up, down=down)


def _dealt(
    loader: WeightLoader, name: str, shape: tuple[int, int, int], own: range, hands: int
) -> list[Sequence[Matrix]]:
    """Each expert's outputs `own`, de-interleaved into `hands` matrices.

    MXFP4 is stored as `shape`, [experts, outputs, inputs], and floats with the last two swapped.
    """
    count, outputs, inputs = shape
    biases = cut_floats(loader.tensor(f"{name}_bias", count, outputs), [own])
    if in_blocks := loader.kind(name) == "MXFP4":
        stack = loader.weight(name, shape, rows=[own])
    else:
        stack = loader.weight(name, (count, inputs, outputs), columns=[own])

    def matrix(expert: int, turns: slice) -> Matrix:
        if stack is None:
            return None
        weight, bias = stack[expert], biases[expert, turns].contiguous()
        if in_blocks:
            return loader.as_matrix(weight[turns], bias)
        return loader.as_transposed(as_floats(weight)[:, turns], bias)

    return [[matrix(i, slice(hand, None, hands)) for i in range(count)] for hand in range(hands)]


GGUF_NAMES = TensorNames(
    inner={
        **LAYER_NAMES,
        **mlp_names("mlp.experts.{}", "_exps"),
        "attn_sinks.weight": "self_attn.sinks",
        "post_attention_norm": "post_attention_layernorm",
        "ffn_gate_inp": "mlp.router",
    },
)
