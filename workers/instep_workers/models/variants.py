"""Refuses variants of a supported architecture, from config.json alone and without torch."""

from collections.abc import Mapping
from typing import Any

from instep_core.checkpoint.model_folder import text_config
from instep_core.checkpoint.pooling import ENCODERS
from instep_core.errors import ConfigError
from instep_workers.checkpoint.quantization_config import read_quantization
from instep_workers.layers.kinds import ACTIVATIONS, ROTARY_TYPES

_LAYER_TYPES = ("full_attention", "sliding_attention", "linear_attention", "conv", "mlp", "moe")
# Older spellings, which transformers translates.
_OLD_LAYER_TYPES = ("attention", "mamba")
_OLD_ROTARY_TYPES = {"phi3": ("su",)}

_GEMMA3_TEXT = {"attn_logit_softcapping": (), "use_bidirectional_attention": (False,)}
_ENCODER = {"position_embedding_type": ("absolute",), "is_decoder": (False,)}
_IDEFICS3 = {"text_config.model_type": ("llama",)}
_QWEN_HYBRID = {"hidden_act": ("silu", "swish")}
_QWEN_VISION = {
    "text_config.rope_parameters.mrope_interleaved": (True,),
    "text_config.rope_scaling.mrope_interleaved": (True,),
    "vision_config.hidden_act": tuple(ACTIVATIONS),
    "vision_config.in_channels": (3,),
    "vision_config.rope_parameters.rope_type": ("axial", "default"),
}
_QWEN3_5 = {**_QWEN_VISION, "text_config.hidden_act": _QWEN_HYBRID["hidden_act"]}
# DeepSeek-V2 scores and selects experts otherwise, and V3.2's indexer makes attention sparse.
_DEEPSEEK = {
    "scoring_func": ("sigmoid",),
    "topk_method": ("noaux_tc",),
    "moe_layer_freq": (1,),
    "index_topk": (),
    "rope_interleave": (True,),
}
# By `model_type`: settings that must be null or have one of these values. A dot goes down a level.
_ONLY: dict[str, Mapping[str, tuple[object, ...]]] = {
    **dict.fromkeys(("deepseek_v3", "kimi_k2", "glm4_moe", "glm4_moe_lite"), _DEEPSEEK),
    **dict.fromkeys(ENCODERS, _ENCODER),
    "gemma3_text": _GEMMA3_TEXT,
    "gemma3": {
        **{f"text_config.{name}": values for name, values in _GEMMA3_TEXT.items()},
        "text_config.model_type": ("gemma3_text",),
        "vision_config.model_type": ("siglip_vision_model",),
    },
    "granitemoehybrid": {"position_embedding_type": ("rope", "nope")},
    "idefics3": _IDEFICS3,
    "smolvlm": _IDEFICS3,
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), _QWEN_HYBRID),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), _QWEN3_5),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), _QWEN_VISION),
}


def check_variant(config: Mapping[str, Any]) -> None:
    model_type: str = config["model_type"]
    text = text_config(config)
    _check_quantization(config)
    if False in (config.get("is_causal"), text.get("is_causal")) and model_type not in ENCODERS:
        raise ConfigError(
            "is_causal is false, and such a model cannot generate text; expected true or null."
        )
    if text.get("per_layer_config") and not model_type.startswith("gemma4"):
        raise ConfigError(
            f"per_layer_config is not supported for {model_type!r}; expected layers of one shape."
        )
    for kind in _rotary_types(text):
        if kind not in _OLD_ROTARY_TYPES.get(model_type, ()):
            _require("Rotary scaling of type", kind, ROTARY_TYPES)
    if isinstance(kinds := text.get("layer_types"), list):
        for kind in kinds:
            if kind not in _OLD_LAYER_TYPES:
                _require("The layer type", kind, _LAYER_TYPES)
    activation = text.get("hidden_activation") or text.get("hidden_act")
    _require("The activation", activation, tuple(ACTIVATIONS))
    for path, values in _ONLY.get(model_type, {}).items():
        _require(f"For {model_type!r}, {path}", _setting(config, path), values)


def _check_quantization(config: Mapping[str, Any]) -> None:
    """Each library that requantises gpt-oss's experts stores them in a layout of its own."""
    quantization = read_quantization(config)
    if config["model_type"] != "gpt_oss" or not quantization or quantization.layout == "mxfp4":
        return
    if quantization.scheme_of("model.layers.0.mlp.experts.0.down_proj"):
        raise ConfigError(
            f"gpt-oss's experts quantised with {quantization.layout!r} are not supported; "
            "expected the published MXFP4, floats or a GGUF file."
        )


def _rotary_types(text: Mapping[str, Any]) -> list[object]:
    """Of the model, or of each kind of layer."""
    rope = text.get("rope_scaling") or text.get("rope_parameters")
    if not isinstance(rope, Mapping):
        return []
    levels = [rope, *(inner for inner in rope.values() if isinstance(inner, Mapping))]
    return [level.get("rope_type", level.get("type")) for level in levels]


def _setting(config: object, path: str) -> object:
    for name in path.split("."):
        config = config.get(name) if isinstance(config, Mapping) else None
    return config


def _require(what: str, value: object, allowed: tuple[object, ...]) -> None:
    if value is not None and value not in allowed:
        names = ", ".join(map(str, allowed)) or "null"
        expected = f"one of {names}" if len(allowed) > 1 else names
        raise ConfigError(f"{what} {value!r} is not supported; expected {expected}.")
