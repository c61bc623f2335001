"""For each architecture, transformers' name for every GGUF tensor, and how to restore its form.

A name on the left that has no `.weight` or `.bias` stands for both, and keeps its ending.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal

import torch

from instep_workers.checkpoint.quantized import Weight, as_floats

Restore = Callable[[Weight], Weight]
Target = str | tuple[str, Restore]


@dataclass(frozen=True, slots=True, kw_only=True)
class TensorNames:
    """One architecture's map from GGUF tensor names to transformers' names."""

    root: str = "model."
    layers: str = "layers."
    outer: Mapping[str, Target]
    """Under `root`."""
    inner: Mapping[str, Target]
    """Under each layer. `{}` takes an expert's number, where transformers saves them apart."""
    top: Mapping[str, Target] = field(default_factory=lambda: {"output": "lm_head"})


def _flat(weight: Weight) -> Weight:
    return as_floats(weight).flatten()


def _depthwise(weight: Weight) -> Weight:
    return as_floats(weight).unsqueeze(1)


def _minus_one(weight: Weight) -> Weight:
    return as_floats(weight).float() - 1


def _log_of_negated(weight: Weight) -> Weight:
    # In decimals, since the platform's logarithm would give other bits on other machines.
    return torch.tensor([float(Decimal(-a).ln()) for a in as_floats(weight).flatten().tolist()])


def _scalar(weight: Weight) -> Weight:
    return as_floats(weight).squeeze()


def _patch_rows(weight: Weight) -> Weight:
    return as_floats(weight).permute(0, 2, 3, 1).flatten(1)


def halves_apart(head_size: int) -> Restore:
    """The converter puts side by side the two rows of a head that rotate together."""

    def restore(weight: Weight) -> Weight:
        order = torch.arange(weight.shape[0]).view(-1, head_size // 2, 2).transpose(1, 2)
        return weight[order.flatten().tolist()]

    return restore


def _attention(module: str, output: str = "o_proj") -> dict[str, str]:
    return {f"attn_{x}": f"{module}.{x}_proj" for x in "qkv"} | {
        "attn_output": f"{module}.{output}"
    }


def _mlp(module: str, ending: str = "") -> dict[str, str]:
    return {f"ffn_{x}{ending}": f"{module}.{x}_proj" for x in ("gate", "up", "down")}


_OUTER = {"token_embd": "embed_tokens", "output_norm": "norm"}
_HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_DENSE = {
    **_attention("self_attn"),
    **_HEAD_NORMS,
    **_mlp("mlp"),
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
_LLAMA = TensorNames(outer=_OUTER, inner=_DENSE)

_QWEN3_MOE = TensorNames(
    outer=_OUTER,
    inner={
        **_DENSE,
        **_mlp("mlp.experts.{}", "_exps"),
        "ffn_gate_up_exps.weight": "mlp.experts.gate_up_proj",
        "ffn_gate_inp": "mlp.gate",
    },
)

_QWEN35 = TensorNames(
    outer={"token_embd": "embed_tokens", "output_norm": ("norm", _minus_one)},
    inner={
        **_attention("self_attn"),
        **_mlp("mlp"),
        **{name: (target, _minus_one) for name, target in _HEAD_NORMS.items()},
        "attn_norm": ("input_layernorm", _minus_one),
        "post_attention_norm": ("post_attention_layernorm", _minus_one),
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_conv1d.weight": ("linear_attn.conv1d.weight", _depthwise),
        "ssm_a": ("linear_attn.A_log", _log_of_negated),
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
    },
)
QWEN35_PREDICTOR: Mapping[str, Target] = {
    "nextn.eh_proj": "fc",
    "nextn.enorm": ("pre_fc_norm_embedding", _minus_one),
    "nextn.hnorm": ("pre_fc_norm_hidden", _minus_one),
    "nextn.shared_head_norm": ("norm", _minus_one),
}
"""Under `mtp.`"""

_LFM2 = TensorNames(
    outer={"token_embd": "embed_tokens", "token_embd_norm": "embedding_norm"},
    inner={
        **_attention("self_attn", "out_proj"),
        "attn_q_norm": "self_attn.q_layernorm",
        "attn_k_norm": "self_attn.k_layernorm",
        "attn_norm": "operator_norm",
        "ffn_norm": "ffn_norm",
        "ffn_gate": "feed_forward.w1",
        "ffn_down": "feed_forward.w2",
        "ffn_up": "feed_forward.w3",
        "shortconv.conv.weight": ("conv.conv.weight", _depthwise),
        "shortconv.conv.bias": "conv.conv.bias",
        "shortconv.in_proj": "conv.in_proj",
        "shortconv.out_proj": "conv.out_proj",
    },
)

# Queries and keys are reordered alike, which changes nothing where neither is rotated.
_NEMOTRON_H = TensorNames(
    root="backbone.",
    outer={"token_embd": "embeddings", "output_norm": "norm_f"},
    inner={
        **_attention("mixer"),
        **_mlp("mixer"),
        **_mlp("mixer.experts.{}", "_exps"),
        **_mlp("mixer.shared_experts", "_shexp"),
        "attn_norm": "norm",
        "ffn_gate_inp": "mixer.gate",
        "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
        "ffn_latent_down": "mixer.fc1_latent_proj",
        "ffn_latent_up": "mixer.fc2_latent_proj",
        "ssm_in": "mixer.in_proj",
        "ssm_conv1d.weight": ("mixer.conv1d.weight", _depthwise),
        "ssm_conv1d.bias": "mixer.conv1d.bias",
        "ssm_dt.bias": "mixer.dt_bias",
        "ssm_a": ("mixer.A_log", _log_of_negated),
        "ssm_d": ("mixer.D", _flat),
        "ssm_norm": ("mixer.norm", _flat),
        "ssm_out": "mixer.out_proj",
    },
)

_GEMMA4 = TensorNames(
    outer={
        **_OUTER,
        "per_layer_token_embd": "embed_tokens_per_layer",
        "per_layer_model_proj": "per_layer_model_projection",
        "per_layer_proj_norm": "per_layer_projection_norm",
    },
    inner={
        **_DENSE,
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "ffn_gate_up_exps.weight": "experts.gate_up_proj",
        "ffn_gate_exps": "experts.{}.gate_proj",
        "ffn_up_exps": "experts.{}.up_proj",
        "ffn_down_exps.weight": "experts.down_proj",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "layer_output_scale.weight": "layer_scalar",
    },
)

_EAGLE3 = TensorNames(
    root="",
    outer={**_OUTER, "fc": "fc", "enc.output_norm": "input_norm", "d2t": "token_ids"},
    inner={**_DENSE, "attn_norm_2": "hidden_norm"},
)

_GEMMA4_ASSISTANT = TensorNames(
    outer=_OUTER,
    inner=_GEMMA4.inner,
    top={
        "output": "lm_head",
        "nextn.pre_projection": "pre_projection",
        "nextn.post_projection": "post_projection",
    },
)

TENSOR_NAMES = {
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "qwen3moe": _QWEN3_MOE,
    "qwen35": _QWEN35,
    "lfm2": _LFM2,
    "nemotron_h": _NEMOTRON_H,
    "nemotron_h_moe": _NEMOTRON_H,
    "gemma4": _GEMMA4,
    "eagle3": _EAGLE3,
    "gemma4-assistant": _GEMMA4_ASSISTANT,
}

_GEMMA4_LINEARS = {
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **_mlp("mlp"),
    "attn_out": "self_attn.o_proj",
}
_GEMMA4_VISION = TensorNames(
    root="model.vision_tower.",
    layers="encoder.layers.",
    top={"mm.input_projection": "model.embed_vision.embedding_projection"},
    outer={
        "v.patch_embd.weight": ("patch_embedder.input_proj.weight", _patch_rows),
        "v.position_embd.weight": "patch_embedder.position_embedding_table",
        "v.std_bias": "std_bias",
        "v.std_scale": "std_scale",
    },
    inner={
        **{name: f"{target}.linear" for name, target in _GEMMA4_LINEARS.items()},
        **{
            f"{name}.{limit}": (f"{target}.{limit}", _scalar)
            for name, target in _GEMMA4_LINEARS.items()
            for limit in ("input_min", "input_max", "output_min", "output_max")
        },
        **_HEAD_NORMS,
        "ln1": "input_layernorm",
        "attn_post_norm": "post_attention_layernorm",
        "ln2": "pre_feedforward_layernorm",
        "ffn_post_norm": "post_feedforward_layernorm",
    },
)

_IDEFICS3_VISION = TensorNames(
    root="model.vision_model.",
    layers="encoder.layers.",
    top={"mm.model.fc": "model.connector.modality_projection.proj"},
    outer={
        "v.patch_embd": "embeddings.patch_embedding",
        "v.position_embd": "embeddings.position_embedding",
        "v.post_ln": "post_layernorm",
    },
    inner={
        **{f"attn_{x}": f"self_attn.{x}_proj" for x in ("q", "k", "v", "out")},
        "ln1": "layer_norm1",
        "ln2": "layer_norm2",
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
    },
)

# By `model_type`: where a model with a projector keeps its text layers, and the projector's own.
VISION_TENSOR_NAMES = {
    "gemma4": ("model.language_model.", _GEMMA4_VISION),
    "idefics3": ("model.text_model.", _IDEFICS3_VISION),
}
