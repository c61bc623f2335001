"""A GGUF file's settings, as the config.json and generation_config.json of transformers."""

from collections.abc import Callable

from instep_core.checkpoint.gguf.families import (
    deepseek,
    gemma3,
    gemma4,
    gpt_oss,
    granite,
    lfm2,
    llama,
    nemotron_h,
    phi3,
    qwen,
)
from instep_core.checkpoint.gguf.file import GgufFile
from instep_core.checkpoint.gguf.settings import Config, common_config
from instep_core.checkpoint.gguf.vocabulary import suppressed_token_ids
from instep_core.errors import ConfigError

# What each `general.architecture` adds to `common_config`.
_ARCHITECTURES: dict[str, Callable[[GgufFile], Config]] = {
    "llama": llama.llama,
    "smollm3": llama.smollm3,
    "phi3": phi3.phi3,
    "granite": granite.granite,
    "granitemoe": granite.granite,
    "granitehybrid": granite.granite,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3moe": qwen.qwen3_moe,
    "qwen3vl": qwen.qwen3_vl,
    "qwen3vlmoe": qwen.qwen3_vl_moe,
    "qwen3next": qwen.qwen3_next,
    "qwen35": qwen.qwen35,
    "qwen35moe": qwen.qwen35_moe,
    "lfm2": lfm2.lfm2,
    "lfm2moe": lfm2.lfm2_moe,
    "nemotron_h": nemotron_h.nemotron_h,
    "nemotron_h_moe": nemotron_h.nemotron_h,
    "gpt-oss": gpt_oss.gpt_oss,
    "deepseek2": deepseek.deepseek2,
    "glm4moe": deepseek.glm4_moe,
    "gemma3": gemma3.gemma3,
    "gemma4": gemma4.gemma4,
}
PREDICTOR_TYPES = {
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), "qwen3_5_mtp"),
    **dict.fromkeys(("deepseek2", "glm4moe"), "deepseek_v3_mtp"),
}
"""The `model_type` of a file that holds an MTP layer alone, by its architecture."""
_SAMPLING = {
    "temperature": "temp",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def model_config(file: GgufFile) -> Config:
    architecture = file.architecture
    if architecture == "clip":
        raise ConfigError(
            f"{file.path} is a vision projector, not a model. "
            "Name the model's own file, and give this one with --mmproj."
        )
    if architecture in ("eagle3", "gemma4-assistant", "dflash") or file.is_predictor:
        raise ConfigError(
            f"{file.path} is a drafter, not a model. "
            "Name the model's own file, and give this one with --draft."
        )
    if (kind := file.get("general.type", str, "model")) != "model":
        raise ConfigError(f"{file.path} is of type {kind!r}; expected a whole model.")
    if architecture not in _ARCHITECTURES:
        raise ConfigError(
            f"The architecture {architecture!r} of {file.path} is not supported; "
            f"expected one of {', '.join(_ARCHITECTURES)}."
        )
    if not file.get(".attention.causal", bool, True) or file.get(".pooling_type", int, 0) > 0:
        raise ConfigError(f"{file.path} is an embedding model; expected one that generates text.")
    return common_config(file) | _ARCHITECTURES[architecture](file)


def eagle3_config(file: GgufFile) -> Config:
    config = common_config(file) | llama.llama(file)
    return config | {
        "draft_vocab_size": file.shape("d2t", 1)[0] if "d2t" in file.tensors else None,
        "eagle_aux_hidden_state_layer_ids": file.array(".target_layers", int),
        "target_hidden_size": file.size(".target_hidden_size", config["hidden_size"]),
        "norm_before_residual": file.get(".norm_before_residual", bool, False),
        "norm_before_fc": file.get(".norm_before_fc", bool, False),
    }


def assistant_config(file: GgufFile) -> Config:
    return {
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": file.size(".embedding_length_out"),
        "text_config": common_config(file) | gemma4.gemma4(file),
        "tie_word_embeddings": "output.weight" not in file.tensors,
    }


def predictor_config(file: GgufFile) -> Config:
    return common_config(file) | {"model_type": PREDICTOR_TYPES[file.architecture]}


def generation_config(file: GgufFile) -> Config:
    found: Config = {
        name: file.find(f"general.sampling.{key}", float) for name, key in _SAMPLING.items()
    }
    found["top_k"] = file.find("general.sampling.top_k", int)
    found = {name: value for name, value in found.items() if value is not None}
    # To llama.cpp, a value past these bounds means the bound: greedy, or no filter.
    found |= {n: max(found[n], 0) for n in ("temperature", "top_k", "min_p") if n in found}
    if "top_p" in found:
        found["top_p"] = min(found["top_p"], 1.0)
    if file.find("general.sampling.penalty_last_n", int) == 0:
        found.pop("repetition_penalty", None)
    if suppressed := suppressed_token_ids(file):
        found["suppress_tokens"] = suppressed
    return found
