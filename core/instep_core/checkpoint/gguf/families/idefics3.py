"""The settings of Idefics3's and SmolVLM's projectors."""

from instep_core.checkpoint.gguf.families.siglip import siglip_config
from instep_core.checkpoint.gguf.file import GgufFile
from instep_core.checkpoint.gguf.settings import Config, required_token


def with_projector(model: GgufFile, projector: GgufFile, vision: Config) -> tuple[Config, Config]:
    tile = projector.size("clip.vision.image_size")
    config = {
        "model_type": "idefics3",
        "image_token_id": required_token(model, projector, "<image>"),
        "scale_factor": projector.size("clip.vision.projector.scale_factor"),
        "vision_config": siglip_config(projector, vision),
    }
    return config, {
        "image_processor_type": "Idefics3ImageProcessor",
        "do_image_splitting": True,
        "do_normalize": True,
        "resample": 1,  # Lanczos
        "max_image_size": {"longest_edge": tile},
        "size": {"longest_edge": projector.size("clip.vision.preproc_image_size", 4 * tile)},
    }
