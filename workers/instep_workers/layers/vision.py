"""What image encoders share.

Their arithmetic runs on the back end. Numpy only moves values or does single IEEE operations,
never a sum of its own, so an image has the same bits on every CPU.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from instep_core.errors import InvalidRequestError
from instep_core.messages import ImageSpan
from instep_kernels.batch import Batch
from instep_kernels.cache_layers import PAGE_TOKENS, CacheMemory, KvLayer, KvPlace
from instep_kernels.handles import Act, Activation
from instep_kernels.ops import Backend
from instep_workers.layers.decoder import ForwardContext, Layer
from instep_workers.layers.weight_loader import WeightLoader

Floats = NDArray[np.float32]

# Pages a power of two apart would compete for the same few sets of the processor's cache.
_STAGGER_BYTES = 1024


class Pixels:
    """Rescales and normalises 8-bit colours as a preprocessor's settings say."""

    def __init__(self, settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        given = {**defaults, **{key: value for key, value in settings.items() if value is not None}}
        factor = given.get("rescale_factor", 1 / 255) if given.get("do_rescale", True) else 1
        levels = (np.arange(256, dtype=np.float64) * factor).astype(np.float32)[:, None]
        if given["do_normalize"]:
            mean, spread = (np.array(given[key], np.float32) for key in ("image_mean", "image_std"))
            levels = (levels - mean) / spread
        self._levels = np.broadcast_to(levels, (256, 3))

    def __call__(self, image: ImageSpan) -> Floats:
        """[row, column, channel]"""
        colours = np.frombuffer(image.pixels, np.uint8).reshape(image.height, image.width, 3)
        return np.asarray(self._levels[colours, np.arange(3)])


def check_image(image: ImageSpan, *, fits: bool, tokens: int, expected: str) -> None:
    """The router resizes images by the same files, so a misfit means that those disagree."""
    if not fits or image.length != tokens or len(image.pixels) != 3 * image.width * image.height:
        raise InvalidRequestError(
            f"The image at token {image.start} has {image.width}x{image.height} pixels, "
            f"{len(image.pixels)} bytes and {image.length} tokens; the encoder takes {expected}. "
            "Check that the preprocessor's settings belong to this model."
        )


def blank_image(side: int, tokens: int) -> ImageSpan:
    pixels = bytes(3 * side * side)
    return ImageSpan(start=0, length=tokens, width=side, height=side, pixels=pixels, digest=b"")


def squares(grid: Floats, side: int) -> Floats:
    """From [row, column, channel] to [square, row, column, channel]; a ragged edge is dropped."""
    down, across = grid.shape[0] // side, grid.shape[1] // side
    cut = grid[: down * side, : across * side].reshape(down, side, across, side, -1)
    return cut.swapaxes(1, 2).reshape(down * across, side, side, -1)


def load_layer_norm(loader: WeightLoader, size: int, epsilon: float) -> Layer:
    weight, bias = (loader.vector(name, size) for name in ("weight", "bias"))
    return lambda ctx, x: ctx.ops.layer_norm(x, weight, bias, epsilon)


def load_plain_mlp(
    loader: WeightLoader, stem: str, widths: tuple[int, int, int], activation: Activation
) -> Layer:
    """The matrices `stem`1 and `stem`2. `widths` are of the input, the middle and the output."""
    inputs, inner, outputs = widths
    up, down = loader.matrix(f"{stem}1", inner, inputs), loader.matrix(f"{stem}2", outputs, inner)
    return lambda ctx, x: ctx.ops.linear(ctx.ops.activate(ctx.ops.linear(x, up), activation), down)


def attend_to_all(ctx: ForwardContext, scratch: KvLayer, heads: Sequence[Act], scale: float) -> Act:
    """`heads` is the queries, keys and values. Each layer overwrites the last one's."""
    queries, keys, values = heads
    ctx.ops.store_kv(keys, values, scratch)
    return ctx.ops.attend(queries, scratch, scale, bidirectional=True)


def run_rows(
    backend: Backend | None,
    forward: Callable[..., Act],
    *inputs: Floats,
    rows: int | None = None,
    scratch: KvLayer | None = None,
) -> Floats:
    """`forward(ctx, *inputs)` for one sequence, whose tokens and positions count up from zero.

    Recording takes far less time than running, so each call compiles anew and holds no memory.
    """
    assert backend is not None, "images are encoded by the rank that holds the encoder"
    count = len(inputs[0]) if rows is None else rows
    flat = tuple(np.ascontiguousarray(values.reshape(count, -1)) for values in inputs)
    pages = -(-count // PAGE_TOKENS)
    batch = Batch(
        tokens=np.arange(count, dtype=np.int32),
        positions=np.arange(count, dtype=np.int32),
        span_starts=np.array([0, count], np.int32),
        pages=np.arange(pages, dtype=np.int32),
        page_starts=np.array([0, pages], np.int32),
        visible_ends=np.full(count, count, np.int32),
        inputs=flat,
    )
    program = backend.compile(
        lambda ops: [
            forward(ForwardContext(ops), *(ops.input(i, x.shape[1]) for i, x in enumerate(flat)))
        ],
        _memory_for(backend, scratch, pages) if scratch else None,
    )
    result: Floats = program(batch)[0].cpu().numpy().copy()
    return result


def _memory_for(backend: Backend, scratch: KvLayer, pages: int) -> CacheMemory:
    return CacheMemory(
        pages=backend.reserve(pages, scratch.page_bytes(torch.float32) + _STAGGER_BYTES),
        kv_dtype=torch.float32,
        kv_places={scratch: KvPlace(group=0, offset=0)},
        states=torch.empty(0, 0, dtype=torch.uint8),
        state_offsets={},
    )
