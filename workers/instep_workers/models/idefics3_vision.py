"""From one square tile to its embeddings: SigLIP, a pixel shuffle and one matrix."""

import math

from instep_core.messages import ImageSpan
from instep_kernels.cache_layers import KvLayer
from instep_kernels.handles import Act
from instep_workers.layers.decoder import Layer, ModelConfig, Pass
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
    def __init__(self, config: ModelConfig, parts: WeightLoader) -> None:
        vision, tower = config.vision_config, parts["vision_model"]
        hidden, patch, heads = vision.hidden_size, vision.patch_size, vision.num_attention_heads
        self._backend = parts.backend
        self._pixels = Pixels(parts.preprocessor, _PIXEL_DEFAULTS)
        self._size, self._patch, self._shuffle = vision.image_size, patch, config.scale_factor
        self._side = self._size // patch
        self._scratch = KvLayer(heads, hidden // heads, encoder=True)

        # The convolution's stride is its size, which makes it a matrix product.
        embeddings = tower["embeddings"]
        self._patches = parts.float_matrix(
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
        self._connector = parts.matrix(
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
        return run_rows(self._backend, lambda run, x: run.ops.linear(x, self._connector), shuffled)

    def _encode(self, run: Pass, patches: Act) -> Act:
        x = run.ops.add(run.ops.linear(patches, self._patches), run.ops.embed(self._positions))
        return apply_all(run, self._layers, x)


def _layer_norm(config: ModelConfig, parts: WeightLoader) -> Layer:
    weight, bias = (parts.vector(name, config.hidden_size) for name in ("weight", "bias"))
    return lambda run, x: run.ops.layer_norm(x, weight, bias, config.layer_norm_eps)


def _block(config: ModelConfig, parts: WeightLoader, scratch: KvLayer) -> Layer:
    hidden, inner = config.hidden_size, config.intermediate_size
    *projections, output = (
        parts.matrix(f"self_attn.{name}_proj", hidden, hidden) for name in ("q", "k", "v", "out")
    )
    up, down = parts.matrix("mlp.fc1", inner, hidden), parts.matrix("mlp.fc2", hidden, inner)
    activation, scale = activation_named(config.hidden_act), 1 / math.sqrt(scratch.head_size)

    def attention(run: Pass, x: Act) -> Act:
        heads = run.ops.project(x, *projections)
        return run.ops.linear(attend_to_all(run, scratch, heads, scale), output)

    def mlp(run: Pass, x: Act) -> Act:
        return run.ops.linear(run.ops.activate(run.ops.linear(x, up), activation), down)

    return Block(
        [
            [_layer_norm(config, parts["layer_norm1"]), attention],
            [_layer_norm(config, parts["layer_norm2"]), mlp],
        ]
    )
