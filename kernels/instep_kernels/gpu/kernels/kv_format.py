"""How kernels write and read a token's keys and values, be they floats or Q8_0."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from instep_kernels.cache_layers import (
    PAGE_TOKENS,
    Q8_0,
    Q8_BLOCK,
    Q8_LARGEST,
    CacheMemory,
    KvLayer,
    kv_share,
)
from instep_kernels.gpu.kernels.arithmetic import clamped, narrow

PAGE = tl.constexpr(PAGE_TOKENS)
_BLOCK = tl.constexpr(Q8_BLOCK)
_LARGEST = tl.constexpr(Q8_LARGEST)
_ROUNDER = tl.constexpr(1.5 * 2**23)
"""Adding it to a small float leaves no fraction, with ties to even."""


@dataclass(frozen=True, slots=True)
class KvFormat:
    """The shape of a layer's `kv_share`, which a kernel is compiled for."""

    head_size: int
    value_size: int
    sides: int
    blocks: int
    """How many scales a key has in Q8_0."""
    # In elements.
    token_stride: int
    side_stride: int
    head_stride: int


def kv_format(cache: CacheMemory, layer: KvLayer) -> KvFormat:
    blocks, strides = -(-layer.head_size // Q8_BLOCK), kv_share(cache, layer).stride()[1:4]
    return KvFormat(layer.head_size, layer.value_size, layer.sides, blocks, *strides)


def operand_type(cache: CacheMemory) -> torch.dtype:
    """What attention multiplies: the cache's own floats, or float16 for Q8_0."""
    return torch.float16 if cache.kv_dtype == Q8_0 else cache.kv_dtype


def narrowest_tile(cache: CacheMemory) -> int:
    """In columns: what tensor cores take, or a block with its scale."""
    return Q8_BLOCK if cache.kv_dtype == Q8_0 else 16


@triton.jit
def _elements_at(cache, page_stride, page, position, head, SIDE: tl.constexpr, KV: tl.constexpr):
    token = page * page_stride + position % PAGE * KV.token_stride
    return cache + head * KV.head_stride + token + SIDE * KV.side_stride


@triton.jit
def _scales_at(scales, page_stride, page, position, head, SIDE: tl.constexpr, KV: tl.constexpr):
    """A scale is two codes wide."""
    token = (position % PAGE * KV.sides + SIDE) * KV.blocks
    pages_before = page * tl.multiple_of(page_stride // 2, 8)
    return scales + head * (KV.head_stride // 2) + pages_before + token


@triton.jit
def store_side(
    cache, scales, page_stride, page, position, head, real, x,
    SIDE: tl.constexpr, KV: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A row of `x` is a head's key or value, padded with zeros. `page` to `real` are columns."""
    within = tl.arange(0, COLUMNS)[None, :]
    if scales is not None:
        blocks = tl.reshape(clamped(x, -_LARGEST, _LARGEST), [ROWS, COLUMNS // _BLOCK, _BLOCK])
        # No code stands for NaN, so the scale must.
        peak = tl.max(tl.where(blocks == blocks, tl.abs(blocks), float("inf")), 2)
        scale = (tl.div_rn(peak, 127.0) + (peak - peak)).to(tl.float16)
        block = tl.arange(0, COLUMNS // _BLOCK)[None, :]
        place = _scales_at(scales, page_stride, page, position, head, SIDE, KV)
        tl.store(place + block, scale, real & (block < KV.blocks))
        step = tl.broadcast_to(scale.to(tl.float32)[:, :, None], blocks.shape)
        codes = clamped(tl.where(step > 0, tl.div_rn(blocks, step), 0.0), -127.0, 127.0)
        x = tl.reshape(codes + _ROUNDER - _ROUNDER, [ROWS, COLUMNS])
    place = _elements_at(cache, page_stride, page, position, head, SIDE, KV)
    tl.store(place + within, narrow(x, cache.dtype.element_ty), real & (within < KV.head_size))


@triton.jit
def load_side(
    cache, scales, page_stride, page, position, head, real,
    SIDE: tl.constexpr, FIRST: tl.constexpr, END: tl.constexpr, KV: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Dimensions [FIRST, END) of some tokens' keys or values, and zeros where there are none."""
    within = FIRST + tl.arange(0, COLUMNS)[None, :]
    place = _elements_at(cache, page_stride, page, position, head, SIDE, KV)[:, None]
    x = tl.load(place + within, real[:, None] & (within < END), 0.0)
    if scales is not None:
        block = FIRST // _BLOCK + tl.arange(0, COLUMNS // _BLOCK)[None, :]
        own = _scales_at(scales, page_stride, page, position, head, SIDE, KV)[:, None]
        scale = tl.load(own + block, real[:, None] & (block < (END + _BLOCK - 1) // _BLOCK), 0.0)
        steps = tl.broadcast_to(scale[:, :, None], [ROWS, COLUMNS // _BLOCK, _BLOCK])
        x = x.to(tl.float16) * tl.reshape(steps, [ROWS, COLUMNS])
    return x
