"""Puts activations in the order of a weight's columns, where those are stored permuted."""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from instep_kernels.gpu.kernels.launch import kernel
from instep_kernels.gpu.kernels.pointwise import launch_over, own_tile, stride_of
from instep_kernels.gpu.kernels.weights import PackedWeight


@kernel
def permute_columns(
    out, x, x_stride, orders, routes, route_stride, rows,
    CHOSEN: tl.constexpr, SHARING: tl.constexpr, EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """With routes, a row of `out` is a visit, and `SHARING` of them have one row of `x`."""
    row, column, real = own_tile(rows, WIDTH, ROWS, COLUMNS)
    expert = 0 * row
    if routes is not None:
        route = tl.load(routes + row // CHOSEN * route_stride + row % CHOSEN, row < rows, 0.0)
        # The routes of padding may hold anything.
        expert = tl.where((route >= 0) & (route < EXPERTS), route, 0.0).to(tl.int64)
    source = tl.load(orders + expert * WIDTH + column, real, 0)
    tl.store(
        out + row * WIDTH + column, tl.load(x + row // SHARING * x_stride + source, real), real
    )


def permuted(x: Tensor, weights: Sequence[PackedWeight], routes: Tensor | None = None) -> Tensor:
    """For one weight or, with routes, for each visit's expert. It is `x` if none has an order."""
    if all(weight.order is None for weight in weights):
        return x
    chosen = 1 if routes is None else routes.shape[1] // 2
    out = x.new_empty(len(x) if routes is None else len(routes) * chosen, x.shape[1])
    launch_over(
        permute_columns,
        *out.shape,
        *(out, x, x.stride(0), _orders(weights), routes, stride_of(routes)),
        CHOSEN=chosen,
        SHARING=1 if len(x) == len(out) else chosen,
        EXPERTS=len(weights),
    )
    return out


def _orders(weights: Sequence[PackedWeight]) -> Tensor:
    """A row for each weight. Only the first call builds it."""
    first = weights[0]
    if len(weights) == 1 and first.order is not None:
        return first.order
    key = "orders", *(id(weight.data) for weight in weights)
    if key not in first.stacks:
        plain = torch.arange(first.inputs, dtype=torch.int32, device=first.data.device)
        first.stacks[key] = torch.stack([plain if w.order is None else w.order for w in weights])
    orders: Tensor = first.stacks[key]
    return orders
