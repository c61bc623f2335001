"""Joins a vision projector's settings to its model's, as transformers would have them."""

from instep_core.checkpoint.gguf.families import gemma3, gemma4, idefics3, qwen
from instep_core.checkpoint.gguf.file import GgufFile
from instep_core.checkpoint.gguf.settings import Config, mismatch
from instep_core.errors import ConfigError

# For each type of projector: the architectures that it serves, and what reads its settings.
_PROJECTORS = {
    "gemma3": (("gemma3",), gemma3.with_projector),
    "gemma4v": (("gemma4",), gemma4.with_projector),
    "idefics3": (("llama",), idefics3.with_projector),
    "qwen3vl_merger": (qwen.SEEING_ARCHITECTURES, qwen.with_projector),
}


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
    if kind not in _PROJECTORS:
        raise ConfigError(
            f"The projector type {kind!r} of {projector.path} is not supported; "
            f"expected {' or '.join(_PROJECTORS)}."
        )
    served, read_settings = _PROJECTORS[kind]
    if model.architecture not in served:
        names = " or ".join(map(repr, served))
        reason = f"it serves {names} models, and this is a {model.architecture!r}"
        raise mismatch(model, projector, reason)
    if (width := projector.size("clip.vision.projection_dim")) != text["hidden_size"]:
        reason = f"it gives embeddings of width {width}, and the model takes {text['hidden_size']}"
        raise mismatch(model, projector, reason)

    vision = {
        "hidden_size": projector.size("clip.vision.embedding_length"),
        "num_hidden_layers": projector.size("clip.vision.block_count"),
        "num_attention_heads": projector.size("clip.vision.attention.head_count"),
        "patch_size": projector.size("clip.vision.patch_size"),
    }
    if vision["num_hidden_layers"] > len(projector.tensors):
        raise projector.invalid("it has more layers than tensors")
    config, processor = read_settings(model, projector, vision)
    config |= {"text_config": text, "tie_word_embeddings": text["tie_word_embeddings"]}
    return config, processor | {
        "do_convert_rgb": True,
        "do_resize": True,
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "image_mean": projector.array("clip.vision.image_mean", float, 3),
        "image_std": projector.array("clip.vision.image_std", float, 3),
    }
