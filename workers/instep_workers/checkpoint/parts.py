"""The several tensors in which safetensors files hold one quantised matrix."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import torch

from instep_core.checkpoint.gguf.file import StoredTensor
from instep_workers.checkpoint.mapping import FLOAT_KINDS, map_tensor
from instep_workers.checkpoint.quantized import Weight

_DTYPES = FLOAT_KINDS | {
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.uint8,
    "F8_E8M0": torch.uint8,
}


@dataclass(frozen=True, slots=True)
class PackedMatrix:
    """What a matrix's tensors stand for, as their headers tell it."""

    kind: str
    shape: tuple[int, ...]
    unpack: Callable[[], Weight]
    """Reads the tensors. Raises ValueError, with a clause, if their values are damaged."""


@dataclass(frozen=True, slots=True)
class Parts:
    """The tensors whose names start with `prefix`. A misfit raises ValueError, with a clause."""

    tensors: Mapping[str, StoredTensor]
    prefix: str
    taken: set[str] = field(default_factory=set)
    """The whole names of those that belong to the matrix."""

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def take(self, name: str, kinds: Collection[str], *shapes: tuple[int, ...]) -> StoredTensor:
        """A tensor of one of `kinds`, and of one of `shapes` if any are given."""
        if name not in self:
            raise ValueError(f"it has no {name}")
        stored = self.tensors[self.prefix + name]
        if stored.kind not in kinds:
            raise ValueError(f"its {name} is of type {stored.kind}; expected {' or '.join(kinds)}")
        if shapes and stored.shape not in shapes:
            raise ValueError(
                f"its {name} has the shape {list(stored.shape)}; expected {list(shapes[0])}"
            )
        self.taken.add(self.prefix + name)
        return stored

    def matrix(self, name: str, kinds: Collection[str]) -> StoredTensor:
        stored = self.take(name, kinds)
        if len(stored.shape) != 2 or 0 in stored.shape:
            raise ValueError(f"its {name} has the shape {list(stored.shape)}; expected a matrix")
        return stored


def values(stored: StoredTensor) -> torch.Tensor:
    """Eight-bit floats come as their bytes."""
    return map_tensor(stored, _DTYPES[stored.kind])


def finite(stored: StoredTensor) -> torch.Tensor:
    if not (scales := values(stored)).isfinite().all():
        raise ValueError("it has a scale that is infinite or not a number")
    return scales
