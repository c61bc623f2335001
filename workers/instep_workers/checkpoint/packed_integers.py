"""Integer matrices as GPTQ, AWQ and compressed-tensors store them."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from instep_workers.checkpoint.mapping import FLOAT_KINDS
from instep_workers.checkpoint.packing import from_integers, integer_kind
from instep_workers.checkpoint.parts import PackedMatrix, Parts, finite, values
from instep_workers.checkpoint.quantized import Weight
from instep_workers.checkpoint.schemes import Quantization, Scheme

# Which nibble of a word holds each of AWQ's eight neighbouring outputs.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
# GPTQ's first version takes 1 from each zero point, by one subtraction from their word.
_ONES = {4: 0x11111111, 8: 0x01010101}

_Unpacked = tuple[Tensor, Tensor, Tensor | None, Tensor | None]
"""Unsigned codes [outputs, inputs]; scales and zero points [outputs, groups]; inputs' groups."""


def kind_for(scheme: Scheme, inputs: int) -> str:
    """A row that is no whole number of blocks becomes float32, which holds its values exactly."""
    run = _run(scheme, inputs)
    return "F32" if run % 32 else integer_kind(scheme.bits, run, zero_points=scheme.zero_points)


def gptq(parts: Parts, quantization: Quantization) -> PackedMatrix:
    """Words run along the inputs in `qweight`, and along the outputs in `qzeros`."""
    codes, scales = parts.matrix("qweight", ["I32"]), parts.matrix("scales", FLOAT_KINDS)
    words, outputs = codes.shape
    groups = scales.shape[0]
    parts.take("scales", FLOAT_KINDS, (groups, outputs))
    bits = 32 * parts.matrix("qzeros", ["I32"]).shape[1] // outputs
    inputs = 32 * words // max(bits, 1)
    scheme = _declared(quantization, bits, inputs, groups)
    zeros = parts.take("qzeros", ["I32"], (groups, _words(outputs, bits)))
    order = parts.take("g_idx", ["I32", "I64"], (inputs,)) if "g_idx" in parts else None

    def read() -> _Unpacked:
        points = values(zeros) + (_ONES[bits] if quantization.layout == "gptq" else 0)
        return (
            _codes(values(codes).T, bits),
            finite(scales).T,
            _codes(points, bits)[:, :outputs].T,
            values(order) if order else None,
        )

    return _matrix(scheme, outputs, inputs, read)


def awq(parts: Parts, quantization: Quantization) -> PackedMatrix:
    """Words run along the outputs, whose order within each is shuffled."""
    codes = parts.matrix("qweight", ["I32"])
    inputs, words = codes.shape
    groups = parts.matrix("scales", FLOAT_KINDS).shape[0]
    scales = parts.take("scales", FLOAT_KINDS, (groups, 8 * words))
    zeros = parts.take("qzeros", ["I32"], (groups, words))

    def by_output(packed: Tensor) -> Tensor:
        nibbles = _codes(packed.T, 4).view(words, -1, 8).transpose(1, 2)
        return nibbles[:, _AWQ_NIBBLES].flatten(0, 1)

    def read() -> _Unpacked:
        return by_output(values(codes)), finite(scales).T, by_output(values(zeros)), None

    return _matrix(_declared(quantization, 4, inputs, groups), 8 * words, inputs, read)


def compressed(parts: Parts, quantization: Quantization) -> PackedMatrix:
    """`weight_packed` has words of unsigned codes along the inputs; `weight` has signed bytes."""
    groups = math.prod(parts.take("weight_scale", FLOAT_KINDS).shape[1:])
    if packed := "weight_packed" in parts:
        codes = parts.matrix("weight_packed", ["I32"])
        outputs, inputs = values(parts.take("weight_shape", ["I64", "I32"], (2,))).tolist()
        bits = 32 * codes.shape[1] // max(inputs, 1)
        parts.take("weight_packed", ["I32"], (outputs, _words(inputs, bits)))
    else:
        codes = parts.matrix("weight", ["I8"])
        outputs, inputs = codes.shape
        # W4A8 keeps each 4-bit code in a byte.
        bits = 8 if _fitting(quantization, 8, inputs, groups) else 4
    shapes = (outputs, groups), (outputs,), (1, 1), (1,), ()
    scales = parts.take("weight_scale", FLOAT_KINDS, *shapes)
    scheme = _declared(quantization, bits, inputs, groups)
    zeros = order = None
    if "weight_zero_point" in parts:
        in_words = parts.take("weight_zero_point", ["I32", "I8"]).kind == "I32"
        shape = (_words(outputs, bits), groups) if in_words else scales.shape
        zeros = parts.take("weight_zero_point", ["I32", "I8"], shape)
    elif all(each.zero_points for each in _fitting(quantization, bits, inputs, groups)):
        raise ValueError("it has no weight_zero_point")
    else:
        scheme = Scheme("int", bits, scheme.group)
    if "weight_g_idx" in parts:
        order = parts.take("weight_g_idx", ["I32", "I64"], (inputs,))

    def by_row(some: Tensor) -> Tensor:
        return some.reshape(-1, groups).expand(outputs, groups)

    def read() -> _Unpacked:
        data, points = values(codes), values(zeros) if zeros else None
        if points is not None and points.dtype == torch.int32:
            points = _codes(points.T, bits)[:, :outputs].T
        elif points is not None:
            points = by_row(_unsigned(points, bits))
        assigned = values(order) if order else None
        return (
            _codes(data, bits)[:, :inputs] if packed else _unsigned(data, bits),
            by_row(finite(scales)),
            points,
            # The library fills it with -1 until it has an order.
            None if assigned is None or (assigned == -1).all() else assigned,
        )

    return _matrix(scheme, outputs, inputs, read)


def _fitting(quantization: Quantization, bits: int, inputs: int, groups: int) -> list[Scheme]:
    return [
        scheme
        for scheme in quantization.schemes
        if (scheme.number, scheme.bits) == ("int", bits)
        and inputs > 0
        and math.ceil(inputs / _group(scheme, inputs)) == groups
    ]


def _declared(quantization: Quantization, bits: int, inputs: int, groups: int) -> Scheme:
    """The configuration's scheme that has these sizes. Only it tells where a short group starts."""
    fitting = _fitting(quantization, bits, inputs, groups)
    sizes = {_group(scheme, inputs) for scheme in fitting}
    if len(sizes) != 1:
        raise ValueError(
            f"it has {inputs} inputs of {bits} bits in {groups} groups, which fits "
            f"{'several schemes' if sizes else 'no scheme'} of its quantization_config"
        )
    return Scheme("int", bits, sizes.pop(), any(scheme.zero_points for scheme in fitting))


def _matrix(
    scheme: Scheme, outputs: int, inputs: int, read: Callable[[], _Unpacked]
) -> PackedMatrix:
    kind, group, run = kind_for(scheme, inputs), _group(scheme, inputs), _run(scheme, inputs)
    middle = 2 ** (scheme.bits - 1)

    def unpack() -> Weight:
        codes, scales, zeros, groups = read()
        if zeros is not None and not scheme.zero_points:
            if (zeros != middle).any():
                raise ValueError(
                    f"its zero points are not all {middle}, though its quantization_config says "
                    "that it is symmetric"
                )
            zeros = None
        in_runs = torch.arange(inputs) // group
        runs = None
        if groups is not None and not torch.equal(groups.long(), in_runs):
            ordered, order = groups.long().sort(stable=True)
            if not torch.equal(ordered, in_runs):
                raise ValueError(f"its g_idx does not assign {inputs} inputs to groups of {group}")
            runs = order.argsort() // run
        if kind == "F32":
            own = in_runs if groups is None else groups.long()
            return (codes.float() - (middle if zeros is None else zeros[:, own])) * scales[:, own]
        of_run = in_runs[::run]
        zeros = None if zeros is None else zeros[:, of_run]
        return from_integers(codes, scales[:, of_run], zeros, scheme.bits, runs)

    return PackedMatrix(kind, (outputs, inputs), unpack)


def _group(scheme: Scheme, inputs: int) -> int:
    return min(scheme.group or inputs, inputs)


def _run(scheme: Scheme, inputs: int) -> int:
    """The longest run of inputs that divides every group, a short last one included."""
    return math.gcd(_group(scheme, inputs), inputs)


def _words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def _unsigned(signed: Tensor, bits: int) -> Tensor:
    codes: Tensor = signed.view(torch.uint8) + 2 ** (bits - 1)
    if bits == 4 and (codes > 15).any():
        raise ValueError("it has codes of more than 4 bits")
    return codes


def _codes(words: Tensor, bits: int) -> Tensor:
    """Each row's codes, from the lowest bits of its first word on."""
    data = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    return data if bits == 8 else torch.stack([data & 15, data >> 4], -1).flatten(-2)
