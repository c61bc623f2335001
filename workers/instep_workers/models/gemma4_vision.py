"""Gemma 4's image encoder, which keeps an image's shape and averages squares of patches."""

import math
from functools import reduce

import numpy as np
import torch

from instep_core.messages import ImageSpan
from instep_kernels.cache_layers import KvLayer
from instep_kernels.handles import Act
from instep_workers.layers.decoder import ForwardContext, Layer, ModelConfig
from instep_workers.layers.rotary import rotary_frequencies
from instep_workers.layers.transformer import Block, RmsNorm, activation_named, apply_all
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

_PIXEL_DEFAULTS = {"do_normalize": False, "image_mean": 0, "image_std": 1}
_ANGLES = object()
_USUAL_TOKENS_ACROSS = 16


class Gemma4ImageEncoder:
    """A vision transformer, with pooling and a projection to the text model's width."""

    def __init__(self, config: ModelConfig, loader: WeightLoader) -> None:
        vision, tower = config.vision_config, loader["vision_tower"]
        hidden = vision.hidden_size
        self._config, self._backend = vision, loader.backend
        self._pixels = Pixels(loader.preprocessor, _PIXEL_DEFAULTS)
        self._scratch = KvLayer(vision.num_key_value_heads, vision.head_dim, encoder=True)

        embedder = tower["patch_embedder"]
        self._patches = embedder.matrix(
            "input_proj", hidden, 3 * vision.patch_size**2, keep_precision=True
        )
        tables = embedder.tensor(
            "position_embedding_table", 2, vision.position_embedding_size, hidden
        )
        self._axes = [loader.float_matrix(table) for table in tables]
        # Half of each head turns with the patch's column, and half with its row.
        plain = {"rope_theta": vision.rope_parameters["rope_theta"]}
        frequencies, _ = rotary_frequencies(plain, vision.head_dim // 2)
        self._frequencies = loader.as_vector(torch.from_numpy(frequencies))

        self._layers = [
            _block(vision, tower[f"encoder.layers.{i}"], self._scratch)
            for i in range(vision.num_hidden_layers)
        ]
        self._standard = [
            tower.tensor(name, hidden).float().clone()
            for name in ("std_bias", "std_scale")
            if vision.standardize
        ]
        self._projection = loader.matrix(
            "embed_vision.embedding_projection", config.text_config.hidden_size, hidden
        )

    def example(self) -> ImageSpan:
        pool = self._config.pooling_kernel_size
        across = min(_USUAL_TOKENS_ACROSS, self._config.position_embedding_size // pool)
        return blank_image(across * pool * self._config.patch_size, across**2)

    def __call__(self, image: ImageSpan) -> Floats:
        patch, pool = self._config.patch_size, self._config.pooling_kernel_size
        cell, longest = patch * pool, patch * self._config.position_embedding_size
        check_image(
            image,
            fits=all(
                0 < side <= longest and side % cell == 0 for side in (image.width, image.height)
            ),
            tokens=image.width * image.height // cell**2,
            expected=f"whole squares of {cell} pixels, a token each, and sides up to {longest}",
        )
        down, across = image.height // patch, image.width // patch
        patches = (squares(self._pixels(image), patch) - 0.5) * 2
        columns = np.tile(self._along(0, across), (down, 1))
        rows = np.repeat(self._along(1, down), across, axis=0)
        encoded = run_rows(
            self._backend, self._encode, patches, columns, rows, scratch=self._scratch
        )
        return run_rows(self._backend, self._project, self._pool(encoded.reshape(down, across, -1)))

    def _along(self, axis: int, count: int) -> Floats:
        """For each place on an axis, its embedding and then its rotary angles."""
        return run_rows(
            self._backend,
            lambda ctx: ctx.ops.concat(
                ctx.ops.embed(self._axes[axis]), ctx.ops.rotary_angles(self._frequencies, 1.0)
            ),
            rows=count,
        )

    def _encode(self, ctx: ForwardContext, patches: Act, *axes: Act) -> Act:
        ops, hidden = ctx.ops, self._config.hidden_size
        half_head = self._config.head_dim // 2
        ctx.shared[_ANGLES] = ops.concat(*(ops.columns(axis, hidden, half_head) for axis in axes))
        places = ops.add(*(ops.columns(axis, 0, hidden) for axis in axes))
        return apply_all(ctx, self._layers, ops.add(ops.linear(patches, self._patches), places))

    def _pool(self, grid: Floats) -> Floats:
        side, hidden = self._config.pooling_kernel_size, self._config.hidden_size
        members = squares(grid, side).reshape(-1, side**2, hidden).swapaxes(0, 1)
        pooled: Floats = reduce(np.add, members) * np.float32(math.sqrt(hidden) / side**2)
        if self._standard:
            bias, scale = self._standard
            pooled = (pooled - bias.numpy()) * scale.numpy()
        return pooled

    def _project(self, ctx: ForwardContext, x: Act) -> Act:
        normed = ctx.ops.rms_norm(x, None, self._config.rms_norm_eps)
        return ctx.ops.linear(normed, self._projection)


def _linear(config: ModelConfig, loader: WeightLoader, outputs: int, inputs: int) -> Layer:
    weight = loader.matrix("linear", outputs, inputs)
    if not config.use_clipped_linears:
        return lambda ctx, x: ctx.ops.linear(x, weight)
    before, after = (
        [float(loader.tensor(f"{side}_{limit}")) for limit in ("min", "max")]
        for side in ("input", "output")
    )
    return lambda ctx, x: ctx.ops.clamp(ctx.ops.linear(ctx.ops.clamp(x, *before), weight), *after)


def _block(config: ModelConfig, loader: WeightLoader, scratch: KvLayer) -> Layer:
    hidden, inner, size = config.hidden_size, config.intermediate_size, config.head_dim
    width, activation = (
        config.num_attention_heads * size,
        activation_named(config.hidden_activation),
    )

    def norm(name: str, columns: int = hidden) -> Layer:
        return RmsNorm.load(loader[name], columns, config.rms_norm_eps)

    def linear(name: str, outputs: int, inputs: int = hidden) -> Layer:
        return _linear(config, loader[name], outputs, inputs)

    def rotate(ctx: ForwardContext, x: Act) -> Act:
        return ctx.ops.rotate(x, ctx.shared[_ANGLES], size, axes=2)

    chains: list[list[Layer]] = [
        [linear("self_attn.q_proj", width), norm("self_attn.q_norm", size), rotate],
        [linear("self_attn.k_proj", scratch.heads * size), norm("self_attn.k_norm", size), rotate],
        [
            linear("self_attn.v_proj", scratch.heads * size),
            lambda ctx, x: ctx.ops.rms_norm(x, None, config.rms_norm_eps, size),
        ],
    ]
    gate, up = linear("mlp.gate_proj", inner), linear("mlp.up_proj", inner)

    def attend(ctx: ForwardContext, x: Act) -> Act:
        return attend_to_all(ctx, scratch, [apply_all(ctx, chain, x) for chain in chains], 1.0)

    def widen(ctx: ForwardContext, x: Act) -> Act:
        return ctx.ops.gate(gate(ctx, x), up(ctx, x), activation)

    output, down = linear("self_attn.o_proj", hidden, width), linear("mlp.down_proj", hidden, inner)
    return Block(
        [
            [norm("input_layernorm"), attend, output, norm("post_attention_layernorm")],
            [norm("pre_feedforward_layernorm"), widen, down, norm("post_feedforward_layernorm")],
        ]
    )
