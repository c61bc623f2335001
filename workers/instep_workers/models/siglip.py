"""SigLIP, the image encoder under Idefics3 and Gemma 3."""

import math
from collections.abc import Mapping
from dataclasses import replace

from instep_core.checkpoint.gguf.families.siglip import mlp_is_swapped
from instep_core.checkpoint.gguf.file import GgufFile
from instep_core.messages import ImageSpan
from instep_kernels.cache_layers import KvLayer
from instep_kernels.handles import Act
from instep_workers.checkpoint.gguf_names import Target, TensorNames
from instep_workers.layers.decoder import Decoder, ForwardContext, Layer, ModelConfig, Vision
from instep_workers.layers.transformer import Block, activation_named, apply_all
from instep_workers.layers.vision import (
    Floats,
    Pixels,
    attend_to_all,
    blank_image,
    check_image,
    load_layer_norm,
    load_plain_mlp,
    run_rows,
    squares,
)
from instep_workers.layers.weight_loader import WeightLoader

_PIXEL_DEFAULTS = {"do_normalize": True, "image_mean": 0.5, "image_std": 0.5}


class Siglip:
    """A SigLIP tower for square images, whose patches a model merges in squares of `merged`."""

    def __init__(self, config: ModelConfig, loader: WeightLoader, merged: int) -> None:
        hidden, patch, heads = config.hidden_size, config.patch_size, config.num_attention_heads
        self._backend = loader.backend
        self._pixels = Pixels(loader.preprocessor, _PIXEL_DEFAULTS)
        self._size, self._patch, self._merged = config.image_size, patch, merged
        self._side = self._size // patch
        self._tokens = (self._side // merged) ** 2
        self._scratch = KvLayer(heads, hidden // heads, encoder=True)

        # The convolution's stride is its size, which makes it a matmul.
        embeddings = loader["embeddings"]
        self._patches = loader.float_matrix(
            embeddings.tensor("patch_embedding.weight", hidden, 3, patch, patch).flatten(1),
            embeddings.tensor("patch_embedding.bias", hidden),
        )
        self._positions = embeddings.matrix(
            "position_embedding", self._side**2, hidden, keep_precision=True
        )
        self._layers = [
            _block(config, loader[f"encoder.layers.{i}"], self._scratch)
            for i in range(config.num_hidden_layers)
        ]
        self._layers.append(_layer_norm(config, loader["post_layernorm"]))

    def example(self) -> ImageSpan:
        return blank_image(self._size, self._tokens)

    def encode(self, image: ImageSpan, connector: Layer) -> Floats:
        """`connector` makes a token's embedding from its patches, which it gets side by side."""
        check_image(
            image,
            fits=image.width == image.height == self._size,
            tokens=self._tokens,
            expected=f"tiles of {self._size}x{self._size} pixels and {self._tokens} tokens",
        )
        patches = squares(self._pixels(image), self._patch).transpose(0, 3, 1, 2)
        encoded = run_rows(self._backend, self._forward, patches, scratch=self._scratch)
        merged = squares(encoded.reshape(self._side, self._side, -1), self._merged)
        return run_rows(self._backend, connector, merged)

    def _forward(self, ctx: ForwardContext, patches: Act) -> Act:
        x = ctx.ops.add(ctx.ops.linear(patches, self._patches), ctx.ops.embed(self._positions))
        return apply_all(ctx, self._layers, x)


def with_images(
    decoder: Decoder, tower: Siglip, connector: Layer, token_id: int, *, bidirectional: bool
) -> Decoder:
    """The text decoder, with the tower's embeddings in the place of each image's tokens."""
    return replace(
        decoder,
        embed=lambda ctx: ctx.ops.place_images(decoder.embed(ctx)),
        vision=Vision(
            encode=lambda image: tower.encode(image, connector),
            example=tower.example(),
            token_id=token_id,
            bidirectional=bidirectional,
        ),
    )


def _layer_norm(config: ModelConfig, loader: WeightLoader) -> Layer:
    return load_layer_norm(loader, config.hidden_size, config.layer_norm_eps)


def _block(config: ModelConfig, loader: WeightLoader, scratch: KvLayer) -> Layer:
    hidden, inner = config.hidden_size, config.intermediate_size
    *projections, output = (
        loader.matrix(f"self_attn.{name}_proj", hidden, hidden) for name in ("q", "k", "v", "out")
    )
    activation, scale = activation_named(config.hidden_act), 1 / math.sqrt(scratch.head_size)
    mlp = load_plain_mlp(loader["mlp"], "fc", (hidden, inner, hidden), activation)

    def attention(ctx: ForwardContext, x: Act) -> Act:
        heads = ctx.ops.project(x, *projections)
        return ctx.ops.linear(attend_to_all(ctx, scratch, heads, scale), output)

    return Block(
        [
            [_layer_norm(config, loader["layer_norm1"]), attention],
            [_layer_norm(config, loader["layer_norm2"]), mlp],
        ]
    )


def projector_names(projector: GgufFile, root: str, connector: Mapping[str, Target]) -> TensorNames:
    """The tensor names in a GGUF projector whose tower transformers keeps under `root`."""
    first, second = ("down", "up") if mlp_is_swapped(projector) else ("up", "down")
    return TensorNames(
        root=root,
        layers="encoder.layers.",
        top=connector,
        outer={
            "v.patch_embd": "embeddings.patch_embedding",
            "v.position_embd": "embeddings.position_embedding",
            "v.post_ln": "post_layernorm",
        },
        inner={
            **{f"attn_{x}": f"self_attn.{x}_proj" for x in ("q", "k", "v", "out")},
            "ln1": "layer_norm1",
            "ln2": "layer_norm2",
            f"ffn_{first}": "mlp.fc1",
            f"ffn_{second}": "mlp.fc2",
        },
    )
