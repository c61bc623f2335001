"""Idefics3 and SmolVLM: a Llama that reads tiles of an image through a SigLIP encoder."""

from instep_kernels.handles import Act
from instep_workers.checkpoint.gguf_names import TensorNames
from instep_workers.layers.decoder import Decoder, ForwardContext, ModelConfig
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.models.llama_like import LlamaLike
from instep_workers.models.siglip import Siglip, projector_names, with_images

_CONNECTOR = "model.connector.modality_projection.proj"


def build(config: ModelConfig, loader: WeightLoader) -> Decoder:
    text, vision = config.text_config, config.vision_config
    text.tie_word_embeddings = config.tie_word_embeddings
    decoder = LlamaLike(text, loader, "model.text_model").decoder()
    if f"{_CONNECTOR}.weight" not in loader:
        return decoder
    leader, side = loader.only_if(loader.shard.leads), config.scale_factor
    tower = Siglip(vision, leader["model.vision_model"], side)
    matrix = leader.matrix(_CONNECTOR, text.hidden_size, vision.hidden_size * side**2)

    def connector(ctx: ForwardContext, patches: Act) -> Act:
        return ctx.ops.linear(patches, matrix)

    return with_images(decoder, tower, connector, config.image_token_id, bidirectional=False)


GGUF_NAMES = TensorNames(
    paired_rows=True,
    projector=lambda file: projector_names(
        file, "model.vision_model.", {"mm.model.fc": _CONNECTOR}
    ),
    root_with_projector="model.text_model.",
)
