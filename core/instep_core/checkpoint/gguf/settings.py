"""Reads the settings that many architectures share, under transformers' names.

Where a setting and a tensor's shape tell the same thing, the shape is believed.
"""

from typing import Any

from instep_core.checkpoint.gguf.file import GgufFile
from instep_core.checkpoint.gguf.vocabulary import token_id
from instep_core.errors import ConfigError

Config = dict[str, Any]


def common_config(file: GgufFile) -> Config:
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


def norm_epsilon(file: GgufFile) -> float:
    older = file.find(".attention.layer_norm_epsilon", float)
    return file.get(".attention.layer_norm_rms_epsilon", float, older)


def rope_parameters(file: GgufFile) -> Config:
    head_size = common_config(file)["head_dim"]
    rotated = file.size(".rope.dimension_count", head_size)
    rope: Config = {"rope_type": "default", "rope_theta": file.get(".rope.freq_base", float, 1e4)}
    if rotated != head_size:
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


def layers_with(file: GgufFile, tensor: str) -> list[bool]:
    return [f"blk.{i}.{tensor}.weight" in file.tensors for i in range(file.layer_count)]


def dense_config(file: GgufFile, model_type: str) -> Config:
    # A model with experts in every layer may have no other width.
    inner = file.find(".expert_feed_forward_length", int)
    return {
        "model_type": model_type,
        "intermediate_size": max(file.per_layer(".feed_forward_length", int, inner)),
        "rms_norm_eps": norm_epsilon(file),
        "rope_parameters": rope_parameters(file),
    }


def required_token(model: GgufFile, projector: GgufFile, spelling: str) -> int:
    if (found := token_id(model, spelling)) is None:
        raise mismatch(model, projector, f"the model has no token {spelling}")
    return found


def mismatch(model: GgufFile, projector: GgufFile, reason: str) -> ConfigError:
    return ConfigError(
        f"The projector {projector.path} belongs to another model than {model.path}: {reason}. "
        "Use the projector that was published with the model."
    )
