"""Idefics3 and SmolVLM: a Llama that reads tiles of an image through a SigLIP encoder."""

from dataclasses import replace

from instep_core.errors import ConfigError
from instep_workers.layers.decoder import Decoder, ModelConfig, Vision
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.models import llama
from instep_workers.models.idefics3_vision import TileEncoder


def build(config: ModelConfig, loader: WeightLoader) -> Decoder:
    text = config.text_config
    if text.model_type != "llama":
        raise ConfigError(f"The text model {text.model_type!r} is not supported; expected llama.")
    text.tie_word_embeddings = config.tie_word_embeddings
    decoder = llama.build(text, loader, prefix="model.text_model")
    if "model.connector.modality_projection.proj.weight" not in loader:
        return decoder
    encoder = TileEncoder(config, loader["model"].only_if(loader.shard.leads))
    return replace(
        decoder,
        embed=lambda ctx: ctx.ops.place_images(decoder.embed(ctx)),
        vision=Vision(
            encode=encoder,
            example=encoder.example(),
            token_id=config.image_token_id,
            bidirectional=False,
        ),
    )
