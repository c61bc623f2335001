"""Puts codes and scales, which safetensors checkpoints store apart, into blocks.

No value is rounded. Tensors may have leading dimensions, as a stack of experts does. What does not
fit a format raises ValueError.
"""

from dataclasses import replace

import torch
from torch import Tensor

from instep_kernels.quantization.blocks import INTEGER_KINDS, IntegerFormat
from instep_workers.checkpoint.quantized import Quantized


def integer_kind(bits: int, group: int, *, zero_points: bool) -> str:
    """The kind for a scale on each `group` inputs. A long group repeats it in several blocks."""
    for block in (128, 64, 32):
        wanted = IntegerFormat(bits, block, zero_points)
        if group > 0 and group % block == 0 and wanted.kind in INTEGER_KINDS:
            return wanted.kind
    raise ValueError(
        f"it has {bits}-bit codes in groups of {group}; expected 4 or 8 bits, and a multiple of 32"
    )


def from_integers(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, groups: Tensor | None = None
) -> Quantized:
    """Weights of `scale * (code - zero)`, from unsigned codes of shape [outputs, inputs].

    Scales and zeros are [outputs, groups]. Without zeros, codes count from `2 ** (bits - 1)`.
    `groups` gives each input's group, if they are not runs of neighbours (GPTQ's act-order).
    """
    *rows, inputs = codes.shape
    count = scales.shape[-1]
    if count == 0 or inputs % count:
        raise ValueError(f"its {inputs} inputs do not divide into {count} groups")
    for part in (scales, zeros):
        _check_shape(part, (*rows, count))
    group = inputs // count
    kind = integer_kind(bits, group, zero_points=zeros is not None)
    order = None if groups is None else _sorting_order(groups, count, group)
    codes = (codes if order is None else codes[..., order]).to(torch.uint8)
    block = INTEGER_KINDS[kind].block
    headers = [scales.float(), *([] if zeros is None else [zeros.half()])]
    parts = [_bytes(each.repeat_interleave(group // block, -1)) for each in headers]
    packed = _nibbles(codes, 32) if bits == 4 else codes
    weight = _joined(kind, inputs, *parts, packed.reshape(*rows, inputs // block, -1))
    return replace(weight, order=None if order is None else order.int().numpy())


def from_mxfp4(packed: Tensor, exponents: Tensor) -> Quantized:
    """From two E2M1 codes in each byte, the even one in the low bits, and an E8M0 for each 32."""
    *rows, inputs = (codes := _unpacked(packed, 32)).shape
    _check_shape(exponents, (*rows, inputs // 32))
    nibbles = _nibbles(codes, 32).unflatten(-1, (-1, 16))
    return _joined("MXFP4", inputs, exponents.view(torch.uint8)[..., None], nibbles)


def from_nvfp4(
    packed: Tensor, scales: Tensor, *, multiplier: float = 1.0, divisor: float = 1.0
) -> Quantized:
    """From codes as MXFP4 has them, an E4M3 scale for each 16, and one for the whole."""
    *rows, inputs = (codes := _unpacked(packed, 64)).shape
    _check_shape(scales, (*rows, inputs // 16))
    scales = scales.view(torch.uint8)
    if (scales >= 0x7F).any():
        raise ValueError("it has a scale that is negative or not a number")
    parts = scales.unflatten(-1, (-1, 4)), _nibbles(codes, 16).unflatten(-1, (-1, 32))
    return replace(_joined("NVFP4", inputs, *parts), multiplier=multiplier, divisor=divisor)


def _check_shape(part: Tensor | None, shape: tuple[int, ...]) -> None:
    if part is not None and part.shape != shape:
        raise ValueError(
            f"its scales or zero points have the shape {list(part.shape)}; expected {list(shape)}"
        )


def _sorting_order(groups: Tensor, count: int, size: int) -> Tensor | None:
    """The inputs, group by group. None if they lie so already."""
    in_runs = torch.arange(count).repeat_interleave(size)
    ordered, order = groups.long().sort(stable=True)
    if not torch.equal(ordered, in_runs):
        raise ValueError(f"its inputs are not assigned to {count} groups of {size}")
    return None if torch.equal(groups.long(), in_runs) else order


def _unpacked(packed: Tensor, block: int) -> Tensor:
    if 2 * packed.shape[-1] % block:
        raise ValueError(f"its {2 * packed.shape[-1]} inputs are not a multiple of {block}")
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def _nibbles(codes: Tensor, run: int) -> Tensor:
    """As in GGUF: the first half of each run in the low bits, and the second above it."""
    low, high = torch.unflatten(codes, -1, (-1, 2, run // 2)).unbind(-2)
    return (low | high << 4).flatten(-2)


def _bytes(values: Tensor) -> Tensor:
    return torch.unflatten(values.contiguous().view(torch.uint8), -1, (-1, values.itemsize))


def _joined(kind: str, inputs: int, *parts: Tensor) -> Quantized:
    return Quantized(kind, inputs, torch.cat(parts, -1).flatten(-2).numpy())
