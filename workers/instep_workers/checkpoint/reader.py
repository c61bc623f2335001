"""A model's tensors, by the names that transformers saves them under."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from instep_core.checkpoint.gguf.file import StoredTensor
from instep_core.checkpoint.model_folder import list_tensors
from instep_core.errors import ConfigError
from instep_kernels.quantization.blocks import FP8_BLOCK_WEIGHTS, FP8_KIND, INTEGER_KINDS
from instep_workers.checkpoint import fp8
from instep_workers.checkpoint.mapping import FLOAT_KINDS, map_bytes, map_tensor
from instep_workers.checkpoint.packed import find_packed
from instep_workers.checkpoint.quantized import Quantized, Weight, as_floats
from instep_workers.checkpoint.schemes import Quantization

_STORED_FP8 = "F8_E4M3"
_SCALE_KINDS = {**FLOAT_KINDS, "F8_E8M0": torch.float8_e8m0fnu}
# Both are factors, whatever the second one's name suggests.
_SCALE_SUFFIXES = ("_scale", "_scale_inv")
# Only weights are quantised here, so activations and the cache need no scales.
_SPARE_SCALE = re.compile(
    r".*(\.(input|output|k|v|q|kv|prob)|[._]activation)_(scale|global_scale|zero_point)$"
)


class Checkpoint(Protocol):
    """A model's stored tensors, by name."""

    @property
    def names(self) -> Collection[str]: ...

    def kind(self, name: str) -> str:
        """As `kind_of` names it. It reads nothing."""

    def read(self, name: str) -> Weight:
        """The caller must not keep or change the tensor: it may be the file's own memory."""


@dataclass(frozen=True, slots=True)
class TensorEntry:
    """Where one tensor is stored, and how to decode it."""

    stored: StoredTensor
    restore: Callable[[Weight], Weight] | None = None
    """Undoes what a converter did to the tensor."""
    scales: StoredTensor | None = None
    """Of an FP8 tensor."""
    unpack: Callable[[], Weight] | None = None
    """Reads a tensor that is packed or transposed in the file. `stored` describes the result."""


class FileCheckpoint(Checkpoint):
    """A checkpoint in safetensors or GGUF files.

    Maps each tensor by itself, so its pages leave this process when the caller drops it.
    """

    def __init__(
        self, entries: Mapping[str, TensorEntry], kinds: Mapping[str, torch.dtype] = FLOAT_KINDS
    ) -> None:
        self.entries = entries
        self._kinds = kinds

    @property
    def names(self) -> Collection[str]:
        return self.entries.keys()

    def kind(self, name: str) -> str:
        return kind_of(self.entries[name].stored)

    def read(self, name: str) -> Weight:
        entry = self.entries[name]
        stored = entry.stored
        weight: Weight
        if entry.unpack:
            weight = entry.unpack()
        elif (dtype := self._kinds.get(stored.kind)) is not None:
            weight = map_tensor(stored, dtype)
        elif stored.kind == "F64":
            weight = map_tensor(stored, torch.float64).float()
        elif stored.kind == _STORED_FP8:
            weight = _read_fp8(name, entry, map_bytes(stored).reshape(stored.shape))
        elif is_quantized(stored.kind):
            rows = map_bytes(stored).reshape(*stored.shape[:-1], -1)
            weight = Quantized(stored.kind, stored.shape[-1], rows)
        else:
            raise ConfigError(
                f"The tensor {name} in {stored.path} is of type {stored.kind}; "
                f"expected {', '.join(FLOAT_KINDS)}, {_STORED_FP8} or one of GGUF's quantisations."
            )
        try:
            return entry.restore(weight) if entry.restore else weight
        except (ArithmeticError, IndexError, RuntimeError) as error:
            raise ConfigError(
                f"The tensor {name} in {stored.path}, of shape {list(stored.shape)}, does not suit "
                "the file's settings. Fetch or convert the model again."
            ) from error


def kind_of(stored: StoredTensor) -> str:
    """What it is once read. FP8 rows that are no whole number of blocks become floats."""
    if stored.kind != _STORED_FP8:
        return "F32" if stored.kind == "F64" else stored.kind
    return "BF16" if math.prod(stored.shape[-1:]) % FP8_BLOCK_WEIGHTS else FP8_KIND


def is_quantized(kind: str) -> bool:
    """Q8_1 and Q8_K are for activations, and `gguf` cannot read Q1_0."""
    families = "Q", "IQ", "TQ", "MXFP", "NVFP", FP8_KIND, *INTEGER_KINDS
    return kind.startswith(families) and kind not in ("Q8_1", "Q8_K", "Q1_0")


def safetensors_entries(
    paths: Iterable[Path], quantization: Quantization | None = None
) -> dict[str, TensorEntry]:
    """For files that `resolve_model` has checked."""
    tensors = {name: stored for path in paths for name, stored in list_tensors(path).items()}
    packed = find_packed(tensors, quantization)
    parts = {name for matrix in packed.values() for name in matrix.replaces}
    entries = {name: TensorEntry(stored) for name, stored in tensors.items() if name not in parts}
    entries |= {name: TensorEntry(each.stored, unpack=each.read) for name, each in packed.items()}
    if _join_fp8_scales(entries) or quantization:
        return {name: entry for name, entry in entries.items() if not _SPARE_SCALE.match(name)}
    return entries


def transposed(name: str, entry: TensorEntry) -> TensorEntry:
    """The entry of a tensor that is stored as [..., inputs, outputs]. FP8 stays FP8."""
    stored = entry.stored
    if stored.kind != _STORED_FP8:
        return replace(entry, restore=lambda weight: as_floats(weight).mT.contiguous())
    *stack, inputs, outputs = stored.shape
    upright = replace(entry, stored=replace(stored, shape=(*stack, outputs, inputs)))

    def read() -> Weight:
        data = map_bytes(stored).reshape(stored.shape).swapaxes(-1, -2)
        return _read_fp8(name, upright, data, was_transposed=True)

    return replace(upright, unpack=read)


def _join_fp8_scales(entries: dict[str, TensorEntry]) -> bool:
    """Makes the scales of each FP8 tensor a part of its entry. Returns whether there is any."""
    scaled = [name for name, entry in entries.items() if entry.stored.kind == _STORED_FP8]
    for name in scaled:
        if found := [name + end for end in _SCALE_SUFFIXES if name + end in entries]:
            entries[name] = TensorEntry(entries[name].stored, scales=entries.pop(found[0]).stored)
    return bool(scaled)


def _read_fp8(
    name: str, entry: TensorEntry, data: NDArray[np.uint8], *, was_transposed: bool = False
) -> Weight:
    stored, given = entry.stored, entry.scales
    if given is None or given.kind not in _SCALE_KINDS:
        raise ConfigError(
            f"The FP8 tensor {name} in {stored.path} has no scales; "
            f"expected floats in {name}_scale or {name}_scale_inv."
        )
    factors = map_tensor(given, _SCALE_KINDS[given.kind])
    # Tiles' scales lie as their weights do, but a column of outputs' scales is always upright.
    if was_transposed and factors.ndim == data.ndim and given.shape[-2:] != (stored.shape[-2], 1):
        factors = factors.mT
    try:
        scales = fp8.block_scales(factors, stored.shape)
    except ValueError:
        raise ConfigError(
            f"The FP8 tensor {name} in {stored.path}, of shape {list(stored.shape)}, has scales of "
            f"shape {list(given.shape)}; expected one for the tensor, for each row, or for each "
            "tile of 128 by 128."
        ) from None
    if kind_of(stored) != FP8_KIND:
        return torch.from_numpy(fp8.to_floats(data, scales)).bfloat16()
    return Quantized(FP8_KIND, stored.shape[-1], fp8.to_blocks(data, scales))
