"""A GGUF file's settings, as the config.json and generation_config.json of transformers.

Where a setting and a tensor's shape tell the same thing, the shape is believed.
"""

from collections.abc import Callable
from typing import Any

from instep_core.checkpoint.gguf.file import GgufFile
from instep_core.checkpoint.gguf.vocabulary import suppressed_token_ids
from instep_core.errors import ConfigError

Config = dict[str, Any]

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
    return _common(file) | _ARCHITECTURES[architecture](file)


def eagle3_config(file: GgufFile) -> Config:
    config = _common(file) | _llama(file)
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
        "text_config": _common(file) | _gemma4(file),
        "tie_word_embeddings": "output.weight" not in file.tensors,
    }


def predictor_config(file: GgufFile) -> Config:
    return _common(file) | {"model_type": "qwen3_5_mtp"}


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


def _common(file: GgufFile) -> Config:
    if file.architecture == "eagle3" and "token_embd.weight" not in file.tensors:
        vocab_size, hidden = file.size(".vocab_size"), file.size(".embedding_length")
    else:
        vocab_size, hidden = file.shape("token_embd.weight", 2)
    heads = max(file.per_layer(".attention.head_count", int))
    if heads <= 0:
        raise file.invalid("it has no attention heads")
    return {
        "vocab_size": vocab_size,
        "hidden_size": hidden,
        "num_hidden_layers": file.layer_count,
        "num_attention_heads": heads,
        "num_key_value_heads": max(file.per_layer(".attention.head_count_kv", int, heads)),
        "head_dim": file.size(".attention.key_length", hidden // heads),
        "max_position_embeddings": file.size(".context_length"),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        # The vocabulary names the end tokens. Left out, these would get a family's defaults.
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }


def _epsilon(file: GgufFile) -> float:
    older = file.find(".attention.layer_norm_epsilon", float)
    return file.get(".attention.layer_norm_rms_epsilon", float, older)


def _rope(file: GgufFile) -> Config:
    head_size = _common(file)["head_dim"]
    rotated = file.size(".rope.dimension_count", head_size)
    rope: Config = {"rope_type": "default", "rope_theta": file.get(".rope.freq_base", float, 1e4)}
    if rotated != head_size or file.architecture == "qwen35":
        rope["partial_rotary_factor"] = rotated / head_size
    if "rope_freqs.weight" in file.tensors:
        rope["frequency_divisors"] = file.floats("rope_freqs.weight", rotated // 2)

    factor = file.find(".rope.scaling.factor", float) or file.find(".rope.scale_linear", float)
    kind = file.get(".rope.scaling.type", str, "linear" if factor else "none")
    if kind != "none":
        rope |= {"rope_type": kind, "factor": factor or 1.0}
    if kind == "yarn":
        rope["original_max_position_embeddings"] = file.size(
            ".rope.scaling.original_context_length", file.size(".context_length")
        )
        optional = {
            "attention_factor": "attn_factor",
            "beta_fast": "beta_fast",
            "beta_slow": "beta_slow",
        }
        for name, key in optional.items():
            if (value := file.find(f".rope.scaling.yarn_{key}", float)) is not None:
                rope[name] = value
    return rope


def _layers_with(file: GgufFile, tensor: str) -> list[bool]:
    return [f"blk.{i}.{tensor}.weight" in file.tensors for i in range(file.layer_count)]


def _dense(file: GgufFile, model_type: str) -> Config:
    return {
        "model_type": model_type,
        "intermediate_size": max(file.per_layer(".feed_forward_length", int)),
        "rms_norm_eps": _epsilon(file),
        "rope_parameters": _rope(file),
    }


def _llama(file: GgufFile) -> Config:
    if file.get(".expert_count", int, 0):
        raise ConfigError(
            f"{file.path} is a llama with experts, as Mixtral is, which is not supported."
        )
    # Unlike Llama's class, Mistral's allows heads that do not divide the hidden size.
    window = file.find(".attention.sliding_window", int) or None
    common = _common(file)
    if window or common["hidden_size"] % common["num_attention_heads"]:
        return _dense(file, "mistral") | {"sliding_window": window}
    return _dense(file, "llama")


def _qwen3_moe(file: GgufFile) -> Config:
    return _dense(file, "qwen3_moe") | {
        "num_experts": file.size(".expert_count"),
        "num_experts_per_tok": file.size(".expert_used_count"),
        "moe_intermediate_size": file.size(".expert_feed_forward_length"),
        "mlp_only_layers": [i for i, dense in enumerate(_layers_with(file, "ffn_up")) if dense],
        # Not stored. It holds for every published model, and llama.cpp assumes it too.
        "norm_topk_prob": True,
    }


def _qwen35(file: GgufFile) -> Config:
    value_heads = file.size(".ssm.time_step_rank")
    return _dense(file, "qwen3_5_text") | {
        "layer_types": [
            "full_attention" if full else "linear_attention"
            for full in _layers_with(file, "attn_q")
        ],
        "linear_conv_kernel_dim": file.size(".ssm.conv_kernel"),
        "linear_key_head_dim": file.size(".ssm.state_size"),
        "linear_num_key_heads": file.size(".ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": file.size(".ssm.inner_size") // value_heads,
        # The order also runs along quantised rows, where it cannot be undone.
        "value_heads_tiled": True,
        "mtp_num_hidden_layers": file.block_count - file.layer_count,
    }


def _lfm2(file: GgufFile) -> Config:
    return {
        "model_type": "lfm2",
        "layer_types": ["full_attention" if a else "conv" for a in _layers_with(file, "attn_q")],
        "intermediate_size": file.shape("blk.0.ffn_up.weight", 2)[0],
        "block_auto_adjust_ff_dim": False,
        "conv_L_cache": file.size(".shortconv.l_cache"),
        "conv_bias": any(name.endswith(".shortconv.conv.bias") for name in file.tensors),
        "norm_eps": _epsilon(file),
        "rope_parameters": _rope(file),
    }


def _nemotron_h(file: GgufFile) -> Config:
    def mixer(layer: int) -> str:
        for tensor, letter in {"ssm_in": "M", "attn_q": "*", "ffn_gate_inp": "E"}.items():
            if f"blk.{layer}.{tensor}.weight" in file.tensors:
                return letter
        return "-"

    pattern = "".join(map(mixer, range(file.layer_count)))
    heads = file.size(".ssm.time_step_rank")
    config = {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": pattern,
        "layer_norm_epsilon": _epsilon(file),
        "mamba_num_heads": heads,
        "mamba_head_dim": file.size(".ssm.inner_size") // heads,
        "ssm_state_size": file.size(".ssm.state_size"),
        "n_groups": file.size(".ssm.group_count"),
        "conv_kernel": file.size(".ssm.conv_kernel"),
        "use_conv_bias": any(name.endswith(".ssm_conv1d.bias") for name in file.tensors),
    }
    if "-" in pattern:
        config["intermediate_size"] = file.shape(f"blk.{pattern.index('-')}.ffn_up.weight", 2)[0]
    if "E" in pattern:
        config |= {
            "n_routed_experts": file.size(".expert_count"),
            "num_experts_per_tok": file.size(".expert_used_count"),
            "moe_intermediate_size": file.size(".expert_feed_forward_length"),
            "moe_shared_expert_intermediate_size": file.size(".expert_shared_feed_forward_length"),
            "moe_latent_size": file.find(".moe_latent_size", int) or None,
            "n_group": file.find(".expert_group_count", int) or 1,
            "topk_group": file.find(".expert_group_used_count", int) or 1,
            "norm_topk_prob": file.get(".expert_weights_norm", bool, False),
            "routed_scaling_factor": file.find(".expert_weights_scale", float) or 1.0,
        }
    return config


def _gemma4(file: GgufFile) -> Config:
    sliding = file.per_layer(".attention.sliding_window_pattern", bool)
    if all(sliding) or not any(sliding):
        raise file.invalid("it does not have both sliding and full attention")
    first_full = sliding.index(False)
    kv_heads = file.per_layer(".attention.head_count_kv", int)
    widths = file.per_layer(".feed_forward_length", int)
    per_layer_input = file.get(".embedding_length_per_layer_input", int, 0)
    config = {
        "model_type": "gemma4_text",
        "layer_types": ["sliding_attention" if s else "full_attention" for s in sliding],
        "sliding_window": file.size(".attention.sliding_window"),
        "head_dim": file.size(".attention.key_length_swa"),
        "global_head_dim": file.size(".attention.key_length"),
        "num_key_value_heads": kv_heads[sliding.index(True)],
        "num_global_key_value_heads": kv_heads[first_full],
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in file.tensors,
        "num_kv_shared_layers": file.get(".attention.shared_kv_layers", int, 0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": per_layer_input,
        "final_logit_softcapping": file.find(".final_logit_softcapping", float) or None,
        "rms_norm_eps": _epsilon(file),
        "rope_parameters": {
            "full_attention": _rope(file),
            "sliding_attention": {
                "rope_type": "default",
                "rope_theta": file.get(".rope.freq_base_swa", float, 1e4),
            },
        },
        # Not stored. The published models have either this or per-layer embeddings.
        "use_bidirectional_attention": None if per_layer_input else "vision",
    }
    if per_layer_input:
        config["vocab_size_per_layer_input"] = file.shape("per_layer_token_embd.weight", 2)[0]
    if any(_layers_with(file, "ffn_gate_inp")):
        config |= {
            "enable_moe_block": True,
            "num_experts": file.size(".expert_count"),
            "top_k_experts": file.size(".expert_used_count"),
            "moe_intermediate_size": file.size(".expert_feed_forward_length"),
        }
    return config


_ARCHITECTURES: dict[str, Callable[[GgufFile], Config]] = {
    "llama": _llama,
    "qwen2": lambda file: _dense(file, "qwen2"),
    "qwen3": lambda file: _dense(file, "qwen3"),
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen35,
    "lfm2": _lfm2,
    "nemotron_h": _nemotron_h,
    "nemotron_h_moe": _nemotron_h,
    "gemma4": _gemma4,
}
