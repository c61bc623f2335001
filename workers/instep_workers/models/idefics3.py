"""Idefics3 and SmolVLM: a Llama that reads tiles of an image through a SigLIP encoder."""

from dataclasses import replace

from instep_core.checkpoint.gguf.families.idefics3 import mlp_is_swapped
from instep_core.checkpoint.gguf.file import GgufFile
from instep_core.errors import ConfigError
from instep_workers.checkpoint.gguf_names import (
    TensorNames,
)
from instep_workers.layers.decoder import Decoder, ModelConfig, Vision
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.models import llama
from instep_workers.models.idefics3_vision import TileEncoder
from instep_workers.models.llama_like import LlamaLike


def build(config: ModelConfig, loader: WeightLoader) -> Decoder:
    text = config.text_config
    if text.model_type != "llama":
        raise ConfigError(f"The text model {text.model_type!r} is not supported; expected llama.")
    text.tie_word_embeddings = config.tie_word_embeddings
    decoder = LlamaLike(text, loader, "model.text_model").decoder()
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


_PROJECTOR_NAMES = TensorNames(
    root="model.vision_model.",
    layers="encoder.layers.",
    top={"mm.model.fc": "model.connector.modality_projection.proj"},
    outer={
        "v.patch_embd": "embeddings.patch_embedding",
        "v.position_embd": "embeddings.position_embedding",
        "v.post_ln": "post_layernorm",
    },
    inner={
        **{f"attn_{x}": f"self_attn.{x}_proj" for x in ("q", "k", "v", "out")},
        "ln1": "layer_norm1",
        "ln2": "layer_norm2",
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
    },
)


def _projector_names(projector: GgufFile) -> TensorNames:
    swapped = {"ffn_up": "mlp.fc2", "ffn_down": "mlp.fc1"} if mlp_is_swapped(projector) else {}
    return replace(_PROJECTOR_NAMES, inner={**_PROJECTOR_NAMES.inner, **swapped})


GGUF_NAMES = replace(
    llama.GGUF_NAMES, projector=_projector_names, root_with_projector="model.text_model."
)
