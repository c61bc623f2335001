"""The settings of a SigLIP tower in a projector's file."""

from instep_core.checkpoint.gguf.file import GgufFile
from instep_core.checkpoint.gguf.settings import Config


def mlp_is_swapped(projector: GgufFile) -> bool:
    """Early converters named the two matrices of each MLP the wrong way round."""
    inputs = projector.shape("v.blk.0.ffn_up.weight", 2)[1]
    return inputs != projector.size("clip.vision.embedding_length")


def siglip_config(projector: GgufFile, vision: Config) -> Config:
    first_matrix = "ffn_down" if mlp_is_swapped(projector) else "ffn_up"
    return vision | {
        "intermediate_size": projector.shape(f"v.blk.0.{first_matrix}.weight", 2)[0],
        "image_size": projector.size("clip.vision.image_size"),
        "layer_norm_eps": projector.get("clip.vision.attention.layer_norm_epsilon", float),
    }
