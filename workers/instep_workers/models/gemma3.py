"""Gemma 3's text model, alone or with its SigLIP encoder."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from instep_kernels.handles import Act, Activation
from instep_workers.checkpoint.gguf_names import (
    HEAD_NORM_NAMES,
    LAYER_NAMES,
    OUTER_NAMES,
    Target,
    TensorNames,
    minus_one,
)
from instep_workers.layers.decoder import Decoder, ForwardContext, Layer, ModelConfig, split
from instep_workers.layers.rope_settings import rope_of
from instep_workers.layers.rotary import Rotary
from instep_workers.layers.transformer import (
    RmsNorm,
    activation_named,
    soft_capped,
)
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.models.llama_like import Windowed
from instep_workers.models.siglip import Siglip, projector_names, with_images

_PROJECTOR = "model.multi_modal_projector"


class Gemma3(Windowed):
    """The builder of Gemma 3's text model."""

    head_norms = ("q_norm", "k_norm")

    def __init__(
        self, config: ModelConfig, loader: WeightLoader, root: str = "model", images: bool = False
    ) -> None:
        super().__init__(config, loader, root)
        self._images = images
        self._rotaries = {
            kind: Rotary(loader, rope_of(config, kind), self.head_size)
            for kind in dict.fromkeys(config.layer_types)
        }

    def decoder(self) -> Decoder:
        plain, cap = super().decoder(), self.config.final_logit_softcapping

        def embed(ctx: ForwardContext) -> Act:
            return ctx.ops.scale(plain.embed(ctx), math.sqrt(self.hidden))

        return replace(
            plain,
            embed=embed,
            embed_tokens=embed,
            head=lambda ctx, x: soft_capped(ctx, plain.head(ctx, x), cap),
        )

    def branches(self, index: int, layer: WeightLoader) -> list[list[Layer]]:
        def norm(name: str) -> Layer:
            return self.norm(layer[f"{name}_layernorm"])

        return [
            [norm("input"), self.mixer(index, layer), norm("post_attention")],
            [norm("pre_feedforward"), self.feed_forward(index, layer), norm("post_feedforward")],
        ]

    def mixer(self, index: int, layer: WeightLoader) -> Layer:
        scale = 1 / math.sqrt(self.config.query_pre_attn_scalar)
        return self.attention(index, layer["self_attn"], scale=scale, bidirectional=self._images)

    def positions(self, index: int) -> Sequence[Layer]:
        return [self._rotaries[self.config.layer_types[index]]]

    @property
    def activation(self) -> Activation:
        return activation_named(self.config.hidden_activation)

    def norm(self, loader: WeightLoader, size: int | None = None) -> Layer:
        return RmsNorm.load_centred(loader, size or self.hidden, self.config.rms_norm_eps)


def build_with_images(config: ModelConfig, loader: WeightLoader) -> Decoder:
    text, vision = config.text_config, config.vision_config
    # transformers' multimodal class has a head of its own, which caps nothing.
    text.tie_word_embeddings, text.final_logit_softcapping = config.tie_word_embeddings, None
    has_tower = f"{_PROJECTOR}.mm_input_projection_weight" in loader
    decoder = Gemma3(text, loader, "model.language_model", has_tower).decoder()
    if not has_tower:
        return decoder
    leader = loader.only_if(loader.shard.leads)
    side = vision.image_size // vision.patch_size // math.isqrt(config.mm_tokens_per_image)
    weights = leader["model.vision_tower"]
    # Published checkpoints have this level, which transformers has since dropped.
    if "vision_model.post_layernorm.weight" in weights:
        weights = weights["vision_model"]
    weights["head"].ignore()
    connector = _connector(vision, leader[_PROJECTOR], side**2, text.hidden_size)
    # The placeholder's own id may lie past the embedding table.
    return with_images(decoder, Siglip(vision, weights, side), connector, 0, bidirectional=True)


def _connector(vision: ModelConfig, loader: WeightLoader, patches: int, outputs: int) -> Layer:
    """Averages a token's patches, then normalises and projects them."""
    width = vision.hidden_size
    norm = RmsNorm.load_centred(loader["mm_soft_emb_norm"], width, vision.layer_norm_eps)
    saved = loader.tensor("mm_input_projection_weight", width, outputs)
    projection = loader.float_matrix(saved.T.contiguous())

    def connect(ctx: ForwardContext, x: Act) -> Act:
        total = reduce(ctx.ops.add, split(ctx, x, *[width] * patches))
        return ctx.ops.linear(norm(ctx, ctx.ops.scale(total, 1 / patches)), projection)

    return connect


_NORMS = {
    **HEAD_NORM_NAMES,
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_CONNECTOR_NAMES: dict[str, Target] = {
    "mm.input_projection.weight": f"{_PROJECTOR}.mm_input_projection_weight",
    "mm.soft_emb_norm": (f"{_PROJECTOR}.mm_soft_emb_norm", minus_one),
}
GGUF_NAMES = TensorNames(
    outer={**OUTER_NAMES, "output_norm": ("norm", minus_one)},
    inner={**LAYER_NAMES, **{name: (target, minus_one) for name, target in _NORMS.items()}},
    projector=lambda file: projector_names(file, "model.vision_tower.", _CONNECTOR_NAMES),
)
