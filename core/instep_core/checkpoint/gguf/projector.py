"""Joins a vision projector's settings to its model's, as transformers would have them."""

from instep_core.checkpoint.gguf.config import Config
from instep_core.checkpoint.gguf.file import GgufFile
from instep_core.checkpoint.gguf.vocabulary import token_id
from instep_core.errors import ConfigError

# From a projector's type to the architecture that it serves.
_TEXT_MODELS = {"gemma4v": "gemma4", "idefics3": "llama"}


def with_projector(text: Config, model: GgufFile, projector: GgufFile) -> tuple[Config, Config]:
    """The configuration of the whole model, and the settings of its image processor."""
    if projector.architecture != "clip":
        raise ConfigError(
            f"{projector.path} is a {projector.architecture!r} model, not a vision projector. "
            "Give --mmproj the file whose name holds 'mmproj'."
        )
    kind = projector.find("clip.vision.projector_type", str) or projector.get(
        "clip.projector_type", str, "none"
    )
    if kind not in _TEXT_MODELS:
        raise ConfigError(
            f"The projector type {kind!r} of {projector.path} is not supported; "
            f"expected {' or '.join(_TEXT_MODELS)}."
        )
    if model.architecture != _TEXT_MODELS[kind]:
        reason = f"it serves {_TEXT_MODELS[kind]!r} models, and this is a {model.architecture!r}"
        raise _mismatch(model, projector, reason)
    if (width := projector.size("clip.vision.projection_dim")) != text["hidden_size"]:
        reason = f"it gives embeddings of width {width}, and the model takes {text['hidden_size']}"
        raise _mismatch(model, projector, reason)

    vision = {
        "hidden_size": projector.size("clip.vision.embedding_length"),
        "num_hidden_layers": projector.size("clip.vision.block_count"),
        "num_attention_heads": projector.size("clip.vision.attention.head_count"),
        "patch_size": projector.size("clip.vision.patch_size"),
    }
    if vision["num_hidden_layers"] > len(projector.tensors):
        raise projector.invalid("it has more layers than tensors")
    config, processor = (_gemma4 if kind == "gemma4v" else _idefics3)(model, projector, vision)
    config |= {"text_config": text, "tie_word_embeddings": text["tie_word_embeddings"]}
    return config, processor | {
        "do_convert_rgb": True,
        "do_resize": True,
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "image_mean": projector.array("clip.vision.image_mean", float, 3),
        "image_std": projector.array("clip.vision.image_std", float, 3),
    }


def mlp_is_swapped(projector: GgufFile) -> bool:
    """Early converters named the two matrices of each MLP the wrong way round."""
    inputs = projector.shape("v.blk.0.ffn_up.weight", 2)[1]
    return inputs != projector.size("clip.vision.embedding_length")


def _gemma4(model: GgufFile, projector: GgufFile, vision: Config) -> tuple[Config, Config]:
    (head_size,) = projector.shape("v.blk.0.attn_q_norm.weight", 1)
    # The file has neither the pooling nor the token budget; all published models use these.
    pooling, soft_tokens = projector.size("clip.vision.projector.scale_factor", 3), 280
    config = {
        "model_type": "gemma4",
        "image_token_id": _required_token(model, projector, "<|image|>"),
        "boi_token_id": _required_token(model, projector, "<|image>"),
        "eoi_token_id": _required_token(model, projector, "<image|>"),
        "vision_config": vision
        | {
            "intermediate_size": projector.shape("v.blk.0.ffn_up.weight", 2)[0],
            "head_dim": head_size,
            "num_key_value_heads": projector.shape("v.blk.0.attn_k.weight", 2)[0] // head_size,
            "rms_norm_eps": projector.get("clip.vision.attention.layer_norm_epsilon", float),
            "pooling_kernel_size": pooling,
            "position_embedding_size": projector.shape("v.position_embd.weight", 3)[1],
            "use_clipped_linears": "v.blk.0.attn_q.input_max" in projector.tensors,
            "standardize": "v.std_bias" in projector.tensors,
        },
    }
    return config, {
        "image_processor_type": "Gemma4ImageProcessor",
        "do_normalize": False,
        "resample": 3,  # bicubic
        "patch_size": vision["patch_size"],
        "pooling_kernel_size": pooling,
        "max_soft_tokens": soft_tokens,
    }


def _idefics3(model: GgufFile, projector: GgufFile, vision: Config) -> tuple[Config, Config]:
    tile = projector.size("clip.vision.image_size")
    first_matrix = "ffn_down" if mlp_is_swapped(projector) else "ffn_up"
    config = {
        "model_type": "idefics3",
        "image_token_id": _required_token(model, projector, "<image>"),
        "scale_factor": projector.size("clip.vision.projector.scale_factor"),
        "vision_config": vision
        | {
            "intermediate_size": projector.shape(f"v.blk.0.{first_matrix}.weight", 2)[0],
            "image_size": tile,
            "layer_norm_eps": projector.get("clip.vision.attention.layer_norm_epsilon", float),
        },
    }
    return config, {
        "image_processor_type": "Idefics3ImageProcessor",
        "do_image_splitting": True,
        "do_normalize": True,
        "resample": 1,  # Lanczos
        "max_image_size": {"longest_edge": tile},
        "size": {"longest_edge": projector.size("clip.vision.preproc_image_size", 4 * tile)},
    }


def _required_token(model: GgufFile, projector: GgufFile, spelling: str) -> int:
    if (found := token_id(model, spelling)) is None:
        raise _mismatch(model, projector, f"the model has no token {spelling}")
    return found


def _mismatch(model: GgufFile, projector: GgufFile, reason: str) -> ConfigError:
    return ConfigError(
        f"The projector {projector.path} belongs to another model than {model.path}: {reason}. "
        "Use the projector that was published with the model."
    )
