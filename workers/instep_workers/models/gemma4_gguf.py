"""Gemma 4's tensor names in GGUF files: the model's, its projector's and its assistant's."""

from instep_workers.checkpoint.gguf_names import (
    HEAD_NORM_NAMES,
    LAYER_NAMES,
    OUTER_NAMES,
    TensorNames,
    mlp_names,
)
from instep_workers.checkpoint.quantized import Weight, as_floats


def _scalar(weight: Weight) -> Weight:
    return as_floats(weight).squeeze()


def _patch_rows(weight: Weight) -> Weight:
    return as_floats(weight).permute(0, 2, 3, 1).flatten(1)


_LINEARS = {
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **mlp_names("mlp"),
    "attn_out": "self_attn.o_proj",
}


_PROJECTOR_NAMES = TensorNames(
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
        **{name: f"{target}.linear" for name, target in _LINEARS.items()},
        **{
            f"{name}.{limit}": (f"{target}.{limit}", _scalar)
            for name, target in _LINEARS.items()
            for limit in ("input_min", "input_max", "output_min", "output_max")
        },
        **HEAD_NORM_NAMES,
        "ln1": "input_layernorm",
        "attn_post_norm": "post_attention_layernorm",
        "ln2": "pre_feedforward_layernorm",
        "ffn_post_norm": "post_feedforward_layernorm",
    },
)


GGUF_NAMES = TensorNames(
    outer={
        **OUTER_NAMES,
        "per_layer_token_embd": "embed_tokens_per_layer",
        "per_layer_model_proj": "per_layer_model_projection",
        "per_layer_proj_norm": "per_layer_projection_norm",
    },
    inner={
        **LAYER_NAMES,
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
    projector=lambda _: _PROJECTOR_NAMES,
)

ASSISTANT_NAMES = TensorNames(
    outer=OUTER_NAMES,
    inner=GGUF_NAMES.inner,
    top={
        "output": "lm_head",
        "nextn.pre_projection": "pre_projection",
        "nextn.post_projection": "post_projection",
    },
)
