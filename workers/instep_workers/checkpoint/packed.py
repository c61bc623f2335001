"""Finds the quantised matrices among safetensors, and gives each the name of its floats."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

from instep_core.checkpoint.gguf.file import StoredTensor
from instep_core.errors import ConfigError
from instep_kernels.quantization.blocks import FP8_KIND
from instep_workers.checkpoint import packed_floats, packed_integers
from instep_workers.checkpoint.mapping import FLOAT_KINDS
from instep_workers.checkpoint.parts import PackedMatrix, Parts, values
from instep_workers.checkpoint.quantized import Weight
from instep_workers.checkpoint.schemes import Layout, Quantization, Scheme

_Reader = Callable[[Parts, Quantization], PackedMatrix]

# Each layout's readers, by the suffix and the type of the tensor that holds a matrix's codes.
_READERS: dict[Layout, dict[tuple[str, str], _Reader]] = {
    "gptq": {("qweight", "I32"): packed_integers.gptq},
    "gptq_v2": {("qweight", "I32"): packed_integers.gptq},
    "awq": {("qweight", "I32"): packed_integers.awq},
    "compressed-tensors": {
        ("weight_packed", "I32"): packed_integers.compressed,
        ("weight", "I8"): packed_integers.compressed,
        ("weight_packed", "U8"): packed_floats.compressed,
    },
    "modelopt": {("weight", "U8"): packed_floats.modelopt},
    "mxfp4": {("blocks", "U8"): packed_floats.gpt_oss},
}


@dataclass(frozen=True, slots=True)
class Packed:
    """A quantised matrix that several stored tensors make up."""

    stored: StoredTensor
    """Its kind and shape once it is read, and the size of all its tensors."""
    read: Callable[[], Weight]
    replaces: frozenset[str]


def find_packed(
    tensors: Mapping[str, StoredTensor], quantization: Quantization | None
) -> dict[str, Packed]:
    """Checks the tensors' types and shapes, and reads no codes or scales."""
    readers = _READERS.get(quantization.layout, {}) if quantization else {}
    found = {}
    for name, codes in tensors.items():
        stacked = name.endswith("_proj_blocks")
        module, separator, end = name.rpartition("_" if stacked else ".")
        reader = readers.get((end, codes.kind))
        if not (reader or stacked or end in ("qweight", "weight_packed")):
            continue
        whole, parts = module if stacked else f"{module}.weight", Parts(tensors, module + separator)
        with _reporting(module, codes):
            if not quantization:
                raise ValueError("config.json has no quantization_config")
            if not reader:
                raise ValueError(f"{quantization.layout!r} has no {end} of type {codes.kind}")
            if whole != name and whole in tensors:
                raise ValueError("it is also stored unpacked")
            found[whole] = _packed(module, codes, parts, reader(parts, quantization))
    return found


def kind_for(scheme: Scheme, inputs: int) -> str:
    """The kind that a matrix of this scheme and width is read as."""
    if scheme.number == "fp8":
        return FP8_KIND
    if scheme.number == "int":
        return packed_integers.kind_for(scheme, inputs)
    return packed_floats.kind_for(scheme, inputs)


def _packed(module: str, codes: StoredTensor, parts: Parts, matrix: PackedMatrix) -> Packed:
    def read() -> Weight:
        with _reporting(module, codes):
            return matrix.unpack()

    # AutoGPTQ saves a bias of zeros for a layer that has none.
    if "qweight" in parts and "bias" in parts:
        bias = parts.tensors[f"{parts.prefix}bias"]
        if bias.kind in FLOAT_KINDS and bias.size and not values(bias).any():
            parts.take("bias", FLOAT_KINDS)
    size = sum(parts.tensors[name].size for name in parts.taken)
    stored = replace(codes, kind=matrix.kind, shape=matrix.shape, size=size)
    return Packed(stored, read, frozenset(parts.taken))


@contextmanager
def _reporting(module: str, codes: StoredTensor) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ConfigError(
            f"The quantised matrix {module} in {codes.path} cannot be read: {error}. "
            "Fetch or quantise the model again."
        ) from error
