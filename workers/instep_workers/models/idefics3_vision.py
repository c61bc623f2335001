"""From one square tile to its embeddings: SigLIP, a pixel shuffle and one matrix."""

import math

from instep_core.messages import ImageSpan
from instep_kernels.cache_layers import KvLayer
from instep_kernels.handles import Act
from instep_workers.layers.decoder import ForwardContext, Layer, ModelConfig
from instep_workers.layers.transformer import Block, activation_named, apply_all
from instep_workers.layers.vision import (
    Floats,
    Pixels,
    attend_to_all,
    blank_image,
    check_image,
    run_rows,
    squares,
)
from instep_workers.layers.weight_loader import WeightLoader

_PIXEL_DEFAULTS = {"do_normalize": True, "image_mean": 0.5, "image_std": 0.5}


class TileEncoder:
    """Idefics3's image encoder."""

    def __init__(self, config: ModelConfig, loader: WeightLoader) -> None:
        vision, tower = config.vision_config, loader["vision_model"]
        hidden, patch, heads = vision.hidden_size, vision.patch_size, vision.num_attention_heads
        self._backend = loader.backend
        self._pixels = Pixels(loader.preprocessor, _PIXEL_DEFAULTS)
        self._size, self._patch, self._shuffle = vision.image_size, patch, config.scale_factor
        self._side = self._size // patch
        self._scratch = KvLayer(heads, hidden // heads, encoder=True)

        # The convolution's stride is its size, which makes it a matmul.
        embeddings = tower["embeddings"]
        self._patches = loader.float_matrix(
            embeddings.tensor("patch_embedding.weight", hidden, 3, patch, patch).flatten(1),
            embeddings.tensor("patch_embedding.bias", hidden),
        )
        self._positions = embeddings.matrix(
            "position_embedding", self._side**2, hidden, keep_precision=True
        )
        self._layers = [
            _block(vision, tower[f"encoder.layers.{i}"], self._scratch)
            for i in range(vision.num_hidden_layers)
        ]
        self._layers.append(_layer_norm(vision, tower["post_layernorm"]))
        self._connector = loader.matrix(
            "connector.modality_projection.proj",
            config.text_config.hidden_size,
            hidden * self._shuffle**2,
        )

    def example(self) -> ImageSpan:
        return blank_image(self._size, (self._side // self._shuffle) ** 2)

    def __call__(self, image: ImageSpan) -> Floats:
        tokens = (self._side // self._shuffle) ** 2
        check_image(
            image,
            fits=image.width == image.height == self._size,
            tokens=tokens,
            expected=f"tiles of {self._size}x{self._size} pixels and {tokens} tokens",
        )
        patches = squares(self._pixels(image), self._patch).transpose(0, 3, 1, 2)
        encoded = run_rows(self._backend, self._encode, patches, scratch=self._scratch)
        shuffled = squares(encoded.reshape(self._side, self._side, -1), self._shuffle)
        return run_rows(self._backend, lambda ctx, x: ctx.ops.linear(x, self._connector), shuffled)

    def _encode(self, ctx: ForwardContext, patches: Act) -> Act:
        x = ctx.ops.add(ctx.ops.linear(patches, self._patches), ctx.ops.embed(self._positions))
        return apply_all(ctx, self._layers, x)


def _layer_norm(config: ModelConfig, loader: WeightLoader) -> Layer:
    weight, bias = (loader.vector(name, config.hidden_size) for name in ("weight", "bias"))
    return lambda ctx, x: ctx.ops.layer_norm(x, weight, bias, config.layer_norm_eps)


def _block(config: ModelConfig, loader: WeightLoader, scratch: KvLayer) -> Layer:
    hidden, inner = config.hidden_size, config.intermediate_size
    *projections, output = (
        loader.matrix(f"self_attn.{name}_proj", hidden, hidden) for name in ("q", "k", "v", "out")
    )
    up, down = loader.matrix("mlp.fc1", inner, hidden), loader.matrix("mlp.fc2", hidden, inner)
    activation, scale = activation_named(config.hidden_act), 1 / math.sqrt(scratch.head_size)

    def attention(ctx: ForwardContext, x: Act) -> Act:
        heads = ctx.ops.project(x, *projections)
        return ctx.ops.linear(attend_to_all(ctx, scratch, heads, scale), output)

    def mlp(ctx: ForwardContext, x: Act) -> Act:
        return ctx.ops.linear(ctx.ops.activate(ctx.ops.linear(x, up), activation), down)

    return Block(
        [
            [_layer_norm(config, loader["layer_norm1"]), attention],
            [_layer_norm(config, loader["layer_norm2"]), mlp],
        ]
    )
