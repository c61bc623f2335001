"""The supported architectures. Importing this module does not import torch."""

from collections.abc import Callable, Mapping
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, cast

from instep_core.checkpoint.pooling import ENCODERS
from instep_core.errors import ConfigError
from instep_workers.models.variants import check_variant

if TYPE_CHECKING:
    from instep_workers.checkpoint.gguf_names import TensorNames
    from instep_workers.layers.decoder import Decoder, ModelConfig
    from instep_workers.layers.predictor import Predictor
    from instep_workers.layers.weight_loader import WeightLoader

# From a configuration's `model_type` to the function that builds it. The module also
# has the family's `GGUF_NAMES`.
_BUILDERS = {
    "llama": "llama:build",
    "mistral": "llama:build_mistral",
    "mixtral": "mixtral:Mixtral.build",
    "smollm3": "smollm3:SmolLm3.build",
    "phi3": "phi3:Phi3.build",
    "granite": "granite:Granite.build",
    "granitemoe": "granite:GraniteMoe.build",
    "granitemoeshared": "granite:GraniteMoe.build",
    "granitemoehybrid": "granite:GraniteHybrid.build",
    "qwen2": "qwen:Qwen2.build",
    "qwen3": "qwen:Qwen3.build",
    "qwen3_moe": "qwen3_moe:Qwen3Moe.build",
    "qwen3_next": "qwen3_5:build",
    "qwen3_5": "qwen3_5:build",
    "qwen3_5_text": "qwen3_5:build",
    "qwen3_5_moe": "qwen3_5:build",
    "qwen3_5_moe_text": "qwen3_5:build",
    "qwen3_vl": "qwen3_vl:build",
    "qwen3_vl_text": "qwen3_vl:build",
    "qwen3_vl_moe": "qwen3_vl:build",
    "qwen3_vl_moe_text": "qwen3_vl:build",
    "lfm2": "lfm2:Lfm2.build",
    "lfm2_moe": "lfm2:Lfm2Moe.build",
    "nemotron_h": "nemotron_h:build",
    "gpt_oss": "gpt_oss:GptOss.build",
    "deepseek_v3": "deepseek_v3:DeepseekV3.build",
    "kimi_k2": "deepseek_v3:DeepseekV3.build",
    "glm4_moe": "glm4_moe:Glm4Moe.build",
    "glm4_moe_lite": "glm4_moe:Glm4MoeLite.build",
    "gemma3": "gemma3:build_with_images",
    "gemma3_text": "gemma3:Gemma3.build",
    "gemma4": "gemma4:build",
    "gemma4_text": "gemma4:build",
    "idefics3": "idefics3:build",
    "smolvlm": "idefics3:build",
}
# From a text model's `model_type` to the function that loads its MTP layer.
_PREDICTORS = {
    "qwen3_next": "qwen3_5:predictor",
    "qwen3_5_text": "qwen3_5:predictor",
    "qwen3_5_moe_text": "qwen3_5:predictor",
    "deepseek_v3": "deepseek_v3:DeepseekV3.predictor",
    "glm4_moe": "glm4_moe:Glm4Moe.predictor",
    "glm4_moe_lite": "glm4_moe:Glm4MoeLite.predictor",
}
# The tensor names of drafters' files, by their GGUF architecture or else their `model_type`.
_DRAFTER_NAMES = {
    "eagle3": "llama:EAGLE3_NAMES",
    "gemma4-assistant": "gemma4_gguf:ASSISTANT_NAMES",
    "qwen3_5_mtp": "qwen3_5:GGUF_NAMES",
    "deepseek_v3_mtp": "deepseek_v3:GGUF_NAMES",
}


def check_supported(config: Mapping[str, Any]) -> None:
    """Refuses what can be told from config.json alone, before any weights are fetched."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in (*_BUILDERS, *ENCODERS):
        raise ConfigError(
            f"The architecture {model_type!r} is not supported; "
            f"expected a model_type among {', '.join((*_BUILDERS, *ENCODERS))}."
        )
    check_variant(config)


def builder_for(config: Mapping[str, Any]) -> "Callable[[ModelConfig, WeightLoader], Decoder]":
    check_supported(config)
    if config["model_type"] in ENCODERS:
        raise ConfigError(
            f"The architecture {config['model_type']!r} is an encoder, which only embeds or "
            "reranks; expected a model that generates text."
        )
    builder = resolve_name(f"{__package__}.{_BUILDERS[config['model_type']]}")
    return cast("Callable[[ModelConfig, WeightLoader], Decoder]", builder)


def predictor_for(model_type: str) -> "Callable[[ModelConfig, WeightLoader], Predictor] | None":
    """None for a family that has no MTP layer."""
    place = _PREDICTORS.get(model_type)
    return resolve_name(f"{__package__}.{place}") if place else None


def gguf_names_for(architecture: str, model_type: str) -> "TensorNames":
    place = _DRAFTER_NAMES.get(architecture) or _DRAFTER_NAMES.get(model_type)
    place = place or f"{_BUILDERS[model_type].partition(':')[0]}:GGUF_NAMES"
    return cast("TensorNames", resolve_name(f"{__package__}.{place}"))
