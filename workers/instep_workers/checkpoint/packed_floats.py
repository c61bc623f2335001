"""Matrices of 4-bit floats as gpt-oss, compressed-tensors and ModelOpt store them."""

from torch import Tensor
from torch.nn.functional import pad

from instep_core.checkpoint.gguf.file import StoredTensor
from instep_workers.checkpoint.mapping import FLOAT_KINDS
from instep_workers.checkpoint.packing import from_mxfp4, from_nvfp4
from instep_workers.checkpoint.parts import PackedMatrix, Parts, finite, values
from instep_workers.checkpoint.quantized import Weight, block_weights
from instep_workers.checkpoint.schemes import MXFP4, NVFP4, Quantization, Scheme

_EXPONENT_KINDS = "U8", "F8_E8M0"
_NOT_A_NUMBER = 255


def kind_for(scheme: Scheme, inputs: int) -> str:
    """A row that is no whole number of blocks becomes float32, which holds its values exactly."""
    kind = scheme.number.upper()
    return "F32" if inputs % block_weights(kind) else kind


def gpt_oss(parts: Parts, quantization: Quantization) -> PackedMatrix:
    """A stack of experts, with the 16 bytes of each block in a dimension of their own."""
    codes = parts.take("blocks", ["U8"])
    if len(codes.shape) < 3 or codes.shape[-1] != 16 or 0 in codes.shape:
        raise ValueError(f"its blocks have the shape {list(codes.shape)}; expected [..., 16]")
    *rows, blocks, _ = codes.shape
    exponents = parts.take("scales", _EXPONENT_KINDS, (*rows, blocks))
    return PackedMatrix(
        "MXFP4",
        (*rows, 32 * blocks),
        lambda: from_mxfp4(values(codes).flatten(-2), _exponents(exponents)),
    )


def compressed(parts: Parts, quantization: Quantization) -> PackedMatrix:
    """compressed-tensors' layout, in which NVFP4's global scale divides."""
    codes = parts.matrix("weight_packed", ["U8"])
    if parts.take("weight_scale", [*_EXPONENT_KINDS, "F8_E4M3"]).kind == "F8_E4M3":
        return _nvfp4(parts, quantization, codes, "weight_global_scale", "divisor")
    outputs, inputs = _shape(quantization, MXFP4, codes, 32)
    exponents = parts.take("weight_scale", _EXPONENT_KINDS, (outputs, inputs // 32))
    return PackedMatrix(
        "MXFP4", (outputs, inputs), lambda: from_mxfp4(values(codes), _exponents(exponents))
    )


def modelopt(parts: Parts, quantization: Quantization) -> PackedMatrix:
    """ModelOpt's layout, in which NVFP4's global scale multiplies."""
    codes = parts.matrix("weight", ["U8"])
    return _nvfp4(parts, quantization, codes, "weight_scale_2", "multiplier")


def _nvfp4(
    parts: Parts, quantization: Quantization, codes: StoredTensor, global_name: str, role: str
) -> PackedMatrix:
    outputs, inputs = _shape(quantization, NVFP4, codes, 16)
    scales = parts.take("weight_scale", ["F8_E4M3"], (outputs, inputs // 16))
    overall = parts.take(global_name, FLOAT_KINDS, (), (1,))
    missing = -inputs % block_weights("NVFP4")

    def unpack() -> Weight:
        factor = float(finite(overall))
        if factor < 0 or (factor == 0 and role == "divisor"):
            raise ValueError(f"its {global_name} is {factor}")
        weight = from_nvfp4(
            pad(values(codes), (0, missing // 2)),
            pad(values(scales), (0, missing // 16)),
            **{role: factor},
        )
        return weight.floats()[:, :inputs].contiguous() if missing else weight

    return PackedMatrix(kind_for(NVFP4, inputs), (outputs, inputs), unpack)


def _shape(
    quantization: Quantization, scheme: Scheme, codes: StoredTensor, group: int
) -> tuple[int, int]:
    outputs, inputs = codes.shape[0], 2 * codes.shape[1]
    if scheme not in quantization.schemes:
        raise ValueError(f"it is {scheme.number.upper()}, which its quantization_config lacks")
    if inputs % group:
        raise ValueError(f"its {inputs} inputs are no multiple of {group}")
    return outputs, inputs


def _exponents(stored: StoredTensor) -> Tensor:
    if ((exponents := values(stored)) == _NOT_A_NUMBER).any():
        raise ValueError("it has a scale that is not a number")
    return exponents
