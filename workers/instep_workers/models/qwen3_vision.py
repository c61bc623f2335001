"""The image encoder of Qwen3-VL and Qwen3.5, and how their text models read its output."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from instep_core.checkpoint.gguf.families.qwen import deepstack_layers
from instep_core.checkpoint.gguf.file import GgufFile
from instep_core.errors import ConfigError
from instep_core.messages import ImageSpan
from instep_kernels.cache_layers import KvLayer
from instep_kernels.handles import Act
from instep_workers.checkpoint.gguf_names import TensorNames
from instep_workers.layers.decoder import (
    Decoder,
    ForwardContext,
    Layer,
    ModelConfig,
    Vision,
    split,
)
from instep_workers.layers.rotary import rotary_frequencies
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

_PIXEL_DEFAULTS = {
    "do_normalize": True,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_EPSILON = 1e-6
_ANGLES = object()
_USUAL_TOKENS_ACROSS = 64


class QwenImageEncoder:
    """A vision transformer for images of any shape, which merges squares of patches into tokens.

    A token's row holds its embedding, and then a deepstack feature from each of some inner layers.
    """

    def __init__(self, config: ModelConfig, loader: WeightLoader) -> None:
        hidden, head_size = config.hidden_size, config.hidden_size // config.num_heads
        self._backend, self._hidden = loader.backend, hidden
        self._pixels = Pixels(loader.preprocessor, _PIXEL_DEFAULTS)
        self._patch, self._merged = config.patch_size, config.spatial_merge_size
        self.token_side: int = self._patch * self._merged
        self._scratch = KvLayer(config.num_heads, head_size, encoder=True)

        embedder = loader["patch_embed.proj"]
        self._patches = loader.float_matrix(
            _still_kernel(config, embedder), embedder.tensor("bias", hidden)
        )
        side = math.isqrt(config.num_position_embeddings)
        table = loader.tensor("pos_embed.weight", config.num_position_embeddings, hidden)
        self._places = table[: side**2].float().reshape(side, side, hidden).clone().numpy()
        # Half of the pairs turn with the patch's row, and half with its column.
        plain = {"rope_theta": config.rope_parameters["rope_theta"]}
        frequencies, _ = rotary_frequencies(plain, head_size // 2)
        self._frequencies = loader.as_vector(torch.from_numpy(frequencies))

        self._blocks = [
            _block(config, loader[f"blocks.{i}"], self._scratch) for i in range(config.depth)
        ]
        self.taps = list(getattr(config, "deepstack_visual_indexes", ()))
        if self.taps != sorted(set(self.taps) & set(range(config.depth))):
            raise ConfigError(
                f"deepstack_visual_indexes is {self.taps}; expected rising numbers of the image "
                f"encoder's {config.depth} layers."
            )
        joined = hidden * self._merged**2
        widths = joined, joined, config.out_hidden_size
        inner = [loader[f"deepstack_merger_list.{i}"] for i in range(len(self.taps))]
        self._last_norm = load_layer_norm(loader["merger.norm"], hidden, _EPSILON)
        # The deepstack mergers normalise a token's patches together, not one by one.
        self._mergers = [
            [load_plain_mlp(loader["merger"], "linear_fc", widths, "gelu")],
            *(
                [
                    load_layer_norm(merger["norm"], joined, _EPSILON),
                    load_plain_mlp(merger, "linear_fc", widths, "gelu"),
                ]
                for merger in inner
            ),
        ]

    def example(self) -> ImageSpan:
        return blank_image(_USUAL_TOKENS_ACROSS * self.token_side, _USUAL_TOKENS_ACROSS**2)

    def __call__(self, image: ImageSpan) -> Floats:
        cell = self.token_side
        check_image(
            image,
            fits=all(side > 0 and side % cell == 0 for side in (image.width, image.height)),
            tokens=image.width * image.height // cell**2,
            expected=f"whole squares of {cell} pixels, a token each",
        )
        down, across = image.height // self._patch, image.width // self._patch
        patches = squares(self._pixels(image), self._patch).transpose(0, 3, 1, 2)
        places = _stretched(_stretched(self._places, down).swapaxes(0, 1), across).swapaxes(0, 1)
        grids = patches.reshape(down, across, -1), places, self._angles(down, across)
        # A token's patches are neighbours from here on.
        inputs = (squares(grid, self._merged).reshape(down * across, -1) for grid in grids)
        states = run_rows(self._backend, self._encode, *inputs, scratch=self._scratch)
        by_token = states.reshape(image.length, self._merged**2, -1, self._hidden)
        return run_rows(self._backend, self._merge, *by_token.transpose(2, 0, 1, 3))

    def _angles(self, down: int, across: int) -> Floats:
        """For each patch, the cosines of its row and its column, and then their sines."""
        along = run_rows(
            self._backend,
            lambda ctx: ctx.ops.rotary_angles(self._frequencies, 1.0),
            rows=max(down, across),
        ).reshape(max(down, across), 2, -1)
        both = np.broadcast_arrays(along[:down, None], along[None, :across])
        return np.concatenate(both, -1).reshape(down, across, -1)

    def _encode(self, ctx: ForwardContext, patches: Act, places: Act, angles: Act) -> Act:
        ctx.shared[_ANGLES] = angles
        x, tapped = ctx.ops.add(ctx.ops.linear(patches, self._patches), places), []
        for index, block in enumerate(self._blocks):
            x = block(ctx, x)
            if index in self.taps:
                tapped.append(x)
        return ctx.ops.concat(self._last_norm(ctx, x), *tapped)

    def _merge(self, ctx: ForwardContext, *states: Act) -> Act:
        pairs = zip(self._mergers, states, strict=True)
        return ctx.ops.concat(*(apply_all(ctx, merger, x) for merger, x in pairs))


def _still_kernel(config: ModelConfig, loader: WeightLoader) -> torch.Tensor:
    """The patch convolution as a matrix. A still image fills all its frames, so they add up."""
    hidden, count, patch = config.hidden_size, config.temporal_patch_size, config.patch_size
    frames: Sequence[torch.Tensor]
    if "weight" in loader:
        frames = loader.tensor("weight", hidden, 3, count, patch, patch).unbind(2)
    else:
        frames = [loader.tensor(f"frames.{i}", hidden, 3, patch, patch) for i in range(count)]
    return sum((frame.float() for frame in frames[1:]), frames[0].float()).flatten(1)


def _stretched(table: Floats, count: int) -> Floats:
    """Linear interpolation along the first axis, with the first and last entries kept in place."""
    at = np.arange(count, dtype=np.float32) * (len(table) - 1) / np.float32(max(count - 1, 1))
    below = at.astype(np.intp)
    weight = (at - np.floor(at))[:, None, None]
    above = np.minimum(below + 1, len(table) - 1)
    return np.asarray(table[below] * (1 - weight) + table[above] * weight, np.float32)


def _block(config: ModelConfig, loader: WeightLoader, scratch: KvLayer) -> Layer:
    hidden, size = config.hidden_size, scratch.head_size
    projection = loader.matrix("attn.qkv", 3 * hidden, hidden)
    output = loader.matrix("attn.proj", hidden, hidden)

    def attention(ctx: ForwardContext, x: Act) -> Act:
        ops = ctx.ops
        *turning, values = split(ctx, ops.linear(x, projection), hidden, hidden, hidden)
        heads = [*(ops.rotate(part, ctx.shared[_ANGLES], size) for part in turning), values]
        return ops.linear(attend_to_all(ctx, scratch, heads, 1 / math.sqrt(size)), output)

    widths = hidden, config.intermediate_size, hidden
    mlp = load_plain_mlp(loader["mlp"], "linear_fc", widths, activation_named(config.hidden_act))
    first, second = (load_layer_norm(loader[f"norm{i}"], hidden, _EPSILON) for i in (1, 2))
    return Block([[first, attention], [second, mlp]])


def with_images(config: ModelConfig, loader: WeightLoader, decoder: Decoder) -> Decoder:
    """The text decoder with the image encoder, if the configuration and the weights have one."""
    tower, vision = loader["model.visual"], getattr(config, "vision_config", None)
    if vision is None or "pos_embed.weight" not in tower:
        tower.ignore()
        return decoder
    hidden = decoder.hidden_size
    if vision.out_hidden_size != hidden:
        raise ConfigError(
            f"The image encoder's out_hidden_size is {vision.out_hidden_size}; "
            f"expected the text model's hidden_size, {hidden}."
        )
    encoder = QwenImageEncoder(vision, tower.only_if(loader.shard.leads))
    # Deepstack: each of the first layers' outputs gains a feature, which is zero for text.
    features = [object() for _ in encoder.taps]

    def embed(ctx: ForwardContext) -> Act:
        ops, x = ctx.ops, decoder.embed(ctx)
        if not features:
            return ops.place_images(x)
        wide = ops.place_images(ops.concat(x, *[ops.scale(x, 0)] * len(features)))
        x, *placed = split(ctx, wide, *[hidden] * (1 + len(features)))
        ctx.shared.update(zip(features, placed, strict=True))
        return x

    def stacked(layer: Layer, feature: object, ctx: ForwardContext, x: Act) -> Act:
        return ctx.ops.add(layer(ctx, x), ctx.shared[feature])

    first = [partial(stacked, *pair) for pair in zip(decoder.layers, features, strict=False)]
    return replace(
        decoder,
        embed=embed,
        layers=[*first, *decoder.layers[len(first) :]],
        carried=dict.fromkeys(features, hidden),
        last_readers={feature: layer for layer, feature in enumerate(features)},
        vision=Vision(
            encode=encoder,
            example=encoder.example(),
            token_id=config.image_token_id,
            bidirectional=False,
            token_side=encoder.token_side,
        ),
    )


def projector_names(projector: GgufFile) -> TensorNames:
    parts = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}
    return TensorNames(
        root="model.visual.",
        layers="blocks.",
        top={},
        outer={
            "v.patch_embd.weight": "patch_embed.proj.frames.0",
            "v.patch_embd.weight.1": "patch_embed.proj.frames.1",
            "v.patch_embd.bias": "patch_embed.proj.bias",
            "v.position_embd": "pos_embed",
            "v.post_ln": "merger.norm",
            "mm.0": "merger.linear_fc1",
            "mm.2": "merger.linear_fc2",
            **{
                f"v.deepstack.{layer}.{part}": f"deepstack_merger_list.{index}.{name}"
                for index, layer in enumerate(deepstack_layers(projector))
                for part, name in parts.items()
            },
        },
        inner={
            "attn_qkv": "attn.qkv",
            "attn_out": "attn.proj",
            "ln1": "norm1",
            "ln2": "norm2",
            "ffn_up": "mlp.linear_fc1",
            "ffn_down": "mlp.linear_fc2",
        },
    )
