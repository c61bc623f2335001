"""The settings of Idefics3's and SmolVLM's projectors."""

from instep_core.checkpoint.gguf.file import GgufFile
from instep_core.checkpoint.gguf.settings import (
    Config,
    required_token,
)


def mlp_is_swapped(projector: GgufFile) -> bool:
    """Early converters named the two matrices of each MLP the wrong way round."""
    inputs = projector.shape("v.blk.0.ffn_up.weight", 2)[1]
    return inputs != projector.size("clip.vision.embedding_length")


def with_projector(model: GgufFile, projector: GgufFile, vision: Config) -> tuple[Config, Config]:
    tile = projector.size("clip.vision.image_size")
    first_matrix = "ffn_down" if mlp_is_swapped(projector) else "ffn_up"
    config = {
        "model_type": "idefics3",
        "image_token_id": required_token(model, projector, "<image>"),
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
