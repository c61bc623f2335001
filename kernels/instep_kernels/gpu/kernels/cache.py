"""Where layers lie in the cache, and the kernels that write to its pages."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from instep_kernels.cache_layers import (
    CacheMemory,
    KvLayer,
    PagedLayer,
    RowLayer,
    StateLayer,
    kv_scales,
    kv_share,
)
from instep_kernels.gpu.kernels.arithmetic import narrow, widen
from instep_kernels.gpu.kernels.deferred import Deferred, tensor
from instep_kernels.gpu.kernels.kv_format import (
    PAGE,
    kv_format,
    narrowest_tile,
    operand_type,
    store_side,
)
from instep_kernels.gpu.kernels.launch import kernel, launch, power_of_two, rows_beside, tiles
from instep_kernels.gpu.kernels.pointwise import launch_over, own_tile, stride_of
from instep_kernels.gpu.kernels.rotary import Rotated, rotated
from instep_kernels.gpu.kernels.step import DeviceStep


def kv_views(cache: CacheMemory, layer: KvLayer) -> tuple[Tensor, Tensor]:
    """The keys and the values of a cache of floats, each [page, token, head, dimension]."""
    keys, values = kv_share(cache, layer)[..., : layer.head_size].unbind(2)
    return keys, values


def state_share(cache: CacheMemory, layer: StateLayer, size: int, spare: int = 0) -> Tensor:
    """[slot, value], for a kernel that keeps `size` values and `spare` more."""
    if (size, spare) != (layer.size, layer.spare):
        found = layer.size + layer.spare
        raise ValueError(f"A layer with {found} values of state needs {size + spare}.")
    offset = cache.state_offsets[layer]
    return cache.states[:, offset : offset + layer.slot_bytes].view(torch.float32)


def page_tables(step: DeviceStep, cache: CacheMemory, layer: PagedLayer) -> tuple[Any, ...]:
    """A kernel's `pages`, `page_starts`, `groups` and `group`."""
    group = cache.kv_places[layer].group
    if group >= step.groups:
        raise ValueError(f"The step has no page table for cache group {group}.")
    return step.pages, step.page_starts, step.groups, group


@triton.jit
def _page_of(pages, page_starts, groups, group, span, position, wanted):
    table = tl.load(page_starts + span * groups + group, wanted, 0)
    return tl.load(pages + table + position // PAGE, wanted, 0).to(tl.int64)


@triton.jit
def _turn_queries(
    out, queries, query_stride, angles, angle_stride, at, within, rows,
    HEADS: tl.constexpr, HEAD: tl.constexpr, AXES: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    row, column = (at // HEADS).to(tl.int64), at % HEADS * HEAD + within
    real = (row < rows) & (within < HEAD)
    query_row, angle_row = queries + row * query_stride, angles + row * angle_stride
    query = rotated(query_row, angle_row, column, real, HEAD, AXES, PAIRS)
    tl.store(out + row * (HEADS * HEAD) + column, narrow(query, out.dtype.element_ty), real)


@triton.jit
def _not_finite(x):
    return (x != x) | (tl.abs(x) == float("inf"))


@kernel
def write_kv(
    cache, scales, page_stride, keys, key_stride, values, value_stride, angles, angle_stride,
    turned, queries, query_stride, positions, row_spans, pages, page_starts, groups, group, rows,
    QUERY_HEADS: tl.constexpr, HEADS: tl.constexpr, HEAD: tl.constexpr, KV: tl.constexpr,
    AXES: tl.constexpr, PAIRS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A tile's rows are heads. With `angles`, the keys are rotated on their way.

    With `queries`, programs after those of the keys rotate them into `turned`. A latent layer
    has no `values`.
    """
    at = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    within = tl.arange(0, COLUMNS)[None, :]
    if queries is not None:
        first = (rows * HEADS + ROWS - 1) // ROWS * ROWS
        if tl.program_id(0) * ROWS >= first:
            _turn_queries(
                turned, queries, query_stride, angles, angle_stride, at - first, within, rows,
                QUERY_HEADS, HEAD, AXES, PAIRS,
            )  # fmt: skip
            return
    row, head = (at // HEADS).to(tl.int64), at % HEADS
    span = tl.load(row_spans + row, row < rows, -1)
    position = tl.load(positions + row, span >= 0, 0)
    page = _page_of(pages, page_starts, groups, group, span, position, span >= 0)
    column, real = head * HEAD + within, (span >= 0) & (within < HEAD)
    key_row = keys + row * key_stride
    if angles is None:
        key = tl.load(key_row + column, real, 0.0)
    else:
        key = rotated(key_row, angles + row * angle_stride, column, real, HEAD, AXES, PAIRS)
    # Earlier queries of a tile weigh this value by zero, which would not keep a NaN from them.
    # In the key it reaches only those that see it.
    if values is None:
        broken, key_only = _not_finite(key), within >= KV.value_size
        any_broken = tl.max(broken.to(tl.int32), 1, keep_dims=True) > 0
        key = tl.where(any_broken, tl.where(key_only, float("nan"), 0.0), key)
    else:
        value = tl.load(values + row * value_stride + column, real, 0.0)
        broken = _not_finite(value)
        key, value = tl.where(broken, float("nan"), key), tl.where(broken, 0.0, value)
        store_side(
            cache, scales, page_stride, page, position, head, span >= 0, value, 1, KV, ROWS, COLUMNS
        )
    store_side(
        cache, scales, page_stride, page, position, head, span >= 0, key, 0, KV, ROWS, COLUMNS
    )


def store_kv(
    step: DeviceStep,
    cache: CacheMemory,
    layer: KvLayer,
    keys: Tensor | Deferred,
    values: Tensor | None,
    rotation: Rotated | None,
) -> None:
    """If `rotation` turns like the keys, it is taken for the queries and computed here too."""
    if (values is None) != bool(layer.latent):
        raise ValueError("A latent layer stores keys alone, and any other stores values too.")
    angles, axes, pairs = None, 0, 0
    turned, queries, query_heads = None, None, 0
    if isinstance(keys, Rotated) and keys.head_size == layer.head_size:
        if rotation is not None and not rotation.results and rotation.turns_like(keys):
            queries, query_heads = rotation.x, rotation.shape[1] // layer.head_size
            turned = queries.new_empty(queries.shape, dtype=operand_type(cache))
            rotation.results[turned.dtype] = turned
        angles, axes, pairs, keys = keys.angles, keys.axes, keys.pairs, keys.x
    keys = tensor(keys)
    _check_shapes(step, layer.heads * layer.head_size, keys, keys if values is None else values)
    share = kv_share(cache, layer)
    columns = max(power_of_two(layer.head_size), narrowest_tile(cache))
    height = rows_beside(columns)
    launch(
        write_kv,
        (tiles(step.rows * layer.heads, height) + tiles(step.rows * query_heads, height),),
        *(share, kv_scales(cache, layer), share.stride(0)),
        *(keys, keys.stride(0), values, stride_of(values)),
        *(angles, stride_of(angles), turned, queries, stride_of(queries)),
        *(step.positions, step.row_spans, *page_tables(step, cache, layer), step.rows),
        QUERY_HEADS=query_heads,
        HEADS=layer.heads,
        HEAD=layer.head_size,
        KV=kv_format(cache, layer),
        AXES=axes,
        PAIRS=pairs,
        ROWS=height,
        COLUMNS=columns,
    )


@kernel
def move_rows(
    cache, page_stride, x, x_stride, positions, row_spans, pages, page_starts, groups, group, rows,
    STORES: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Stores each row of `x` at its position, or reads into it the row before that."""
    row, column, real = own_tile(rows, WIDTH, ROWS, COLUMNS)
    span = tl.load(row_spans + row, row < rows, -1)
    position = tl.load(positions + row, row < rows, 0) - (0 if STORES else 1)
    kept = (span >= 0) & (position >= 0)
    page = _page_of(pages, page_starts, groups, group, span, position, kept)
    place = cache + page * page_stride + position % PAGE * WIDTH + column
    own = x + row * x_stride + column
    if STORES:
        tl.store(place, narrow(tl.load(own, real), cache.dtype.element_ty), real & kept)
    else:
        tl.store(own, tl.where(kept, widen(tl.load(place, real & kept)), 0.0), real)


def access_rows(
    step: DeviceStep, cache: CacheMemory, layer: RowLayer, x: Tensor, *, stores: bool
) -> None:
    _check_shapes(step, layer.width, x)
    offset = cache.kv_places[layer].offset
    dtype = layer.element(cache.kv_dtype)
    share = cache.pages[:, offset : offset + layer.page_bytes(dtype)].view(dtype)
    launch_over(
        move_rows,
        *x.shape,
        *(share, share.stride(0), x, x.stride(0), step.positions, step.row_spans),
        *page_tables(step, cache, layer),
        STORES=stores,
    )


def _check_shapes(step: DeviceStep, width: int, *stored: Tensor) -> None:
    for x in stored:
        if x.shape != (step.rows, width):
            raise ValueError(f"Cannot store {list(x.shape)}; expected [{step.rows}, {width}].")
