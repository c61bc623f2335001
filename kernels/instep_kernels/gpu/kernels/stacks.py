"""Lets one launch multiply by several weights, wherever each of them lies in memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from instep_kernels.gpu.kernels.weights import PackedWeight

ARRIVALS = 1024


@dataclass(frozen=True, slots=True)
class Stack:
    """An address table over several weights, for one fused matmul."""

    table: Tensor
    """int64. For each tile of outputs: how far its weights and its biases lie from those of the
    first weight, its first column in the result, and its number of columns."""
    width: int
    alignment: int
    """Divides every first column and every number of columns."""
    arrivals: Tensor
    """int32. Counts the programs that have finished each tile, and is zero between launches."""
    held: tuple[Tensor | None, ...]
    """What the table points to."""


def kind_of(weight: PackedWeight) -> tuple[object, ...]:
    """Weights of one kind can share a stack."""
    return weight.format, weight.data.dtype, weight.bias is None


def stack_of(weights: Sequence[PackedWeight], tile: int, sets: int = 1) -> Stack:
    """The weights side by side, or as equal `sets` of them that each start at column zero.

    Only the first call copies anything to the GPU.
    """
    key = tile, sets, *(id(weight.data) for weight in weights)
    known = weights[0].stacks
    if key not in known:
        known[key] = _build(weights, tile, len(weights) // sets)
    stack: Stack = known[key]
    return stack


def _build(weights: Sequence[PackedWeight], tile: int, beside: int) -> Stack:
    first, entries, column = weights[0], [], 0
    for index, weight in enumerate(weights):
        if kind_of(weight) != kind_of(first) or weight.outputs != weights[index % beside].outputs:
            raise ValueError("A layer's experts differ in shape or in format.")
        column = column if index % beside else 0
        starts = np.arange(0, weight.outputs, tile, dtype=np.int64)
        fields = (
            _distance(first.data, weight.data) + starts * weight.format.stride,
            _distance(first.bias, weight.bias) + starts,
            column + starts,
            np.minimum(weight.outputs - starts, tile),
        )
        entries.append(np.stack(fields, 1))
        column += weight.outputs
    return Stack(
        table=torch.from_numpy(np.concatenate(entries)).to(first.data.device),
        width=column,
        alignment=math.gcd(16, *(weight.outputs for weight in weights)),
        arrivals=torch.zeros(ARRIVALS, dtype=torch.int32, device=first.data.device),
        held=tuple(part for weight in weights for part in (weight.data, weight.bias)),
    )


def _distance(first: Tensor | None, other: Tensor | None) -> int:
    """In elements. Torch's allocators align to 64 bytes or more, so it is a multiple of 16."""
    if first is None or other is None:
        return 0
    return (other.data_ptr() - first.data_ptr()) // first.element_size()
