"""The settings of Gemma 3's files and projectors."""

from instep_core.checkpoint.gguf.families.siglip import siglip_config
from instep_core.checkpoint.gguf.file import GgufFile
from instep_core.checkpoint.gguf.settings import (
    Config,
    common_config,
    dense_config,
    required_token,
    rope_parameters,
)
from instep_core.checkpoint.gguf.vocabulary import token_id

_PATTERN = ".attention.sliding_window_pattern"
_LAYERS_OF_27B = 62


def gemma3(file: GgufFile) -> Config:
    common, window = common_config(file), file.find(".attention.sliding_window", int) or None
    # Not stored. As llama.cpp does, the one model that differs is told by its depth.
    scalar = common["head_dim"]
    if file.layer_count == _LAYERS_OF_27B:
        scalar = common["hidden_size"] // common["num_attention_heads"]
    return dense_config(file, "gemma3_text") | {
        "sliding_window": window,
        "layer_types": [
            "sliding_attention" if window and slides else "full_attention"
            for slides in _sliding_layers(file)
        ],
        "query_pre_attn_scalar": scalar,
        "final_logit_softcapping": file.find(".final_logit_softcapping", float) or None,
        "rope_parameters": {
            "full_attention": rope_parameters(file),
            "sliding_attention": {
                "rope_type": "default",
                "rope_theta": file.get(".rope.freq_base_swa", float, 1e4),
            },
        },
    }


def _sliding_layers(file: GgufFile) -> list[bool]:
    """The file lists them, or says how often a full layer comes."""
    if isinstance(file.metadata.get(file.architecture + _PATTERN), list):
        return file.per_layer(_PATTERN, bool)
    period = file.size(_PATTERN, 6)
    return [(layer + 1) % period != 0 for layer in range(file.layer_count)]


def with_projector(model: GgufFile, projector: GgufFile, vision: Config) -> tuple[Config, Config]:
    vision = siglip_config(projector, vision) | {"vision_use_head": False}
    size, pooling = vision["image_size"], projector.size("clip.vision.projector.scale_factor", 4)
    # Some converters cut the vocabulary short of the placeholder, whose embedding is never read.
    placeholder = token_id(model, "<image_soft_token>")
    config = {
        "model_type": "gemma3",
        "image_token_index": placeholder or 0,
        "boi_token_index": required_token(model, projector, "<start_of_image>"),
        "eoi_token_index": required_token(model, projector, "<end_of_image>"),
        "mm_tokens_per_image": (size // vision["patch_size"] // pooling) ** 2,
        "vision_config": vision,
    }
    return config, {
        "image_processor_type": "Gemma3ImageProcessor",
        "do_normalize": True,
        "resample": 2,  # bilinear
        "size": {"height": size, "width": size},
    }
