"""A model's tensors, by the names that transformers saves them under."""

import json
import mmap
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from instep_core.errors import ConfigError
from instep_core.gguf.file import StoredTensor
from instep_workers.loading.quantized import Quantized, Weight

FLOAT_KINDS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Checkpoint(Protocol):
    @property
    def names(self) -> Collection[str]: ...

    def read(self, name: str) -> Weight:
        """The caller must not keep or change the tensor: it may be the file's own memory."""


@dataclass(frozen=True, slots=True)
class Entry:
    stored: StoredTensor
    restore: Callable[[Weight], Weight] | None = None
    """Undoes what a converter did to the tensor."""


class FileCheckpoint(Checkpoint):
    """Maps each tensor by itself, so its pages leave this process when the caller drops it."""

    def __init__(
        self, entries: Mapping[str, Entry], kinds: Mapping[str, torch.dtype] = FLOAT_KINDS
    ) -> None:
        self.entries = entries
        self._kinds = kinds

    @property
    def names(self) -> Collection[str]:
        return self.entries.keys()

    def read(self, name: str) -> Weight:
        entry = self.entries[name]
        stored, data = entry.stored, _map(entry.stored)
        weight: Weight
        if (dtype := self._kinds.get(stored.kind)) is not None:
            aligned = data.copy() if stored.offset % dtype.itemsize else data
            weight = torch.from_numpy(aligned).view(dtype).reshape(stored.shape)
        elif is_quantized(stored.kind):
            weight = Quantized(stored.kind, stored.shape[-1], data.reshape(*stored.shape[:-1], -1))
        else:
            raise ConfigError(
                f"The tensor {name} in {stored.path} is of type {stored.kind}; "
                f"expected {', '.join(FLOAT_KINDS)} or one of GGUF's quantisations."
            )
        try:
            return entry.restore(weight) if entry.restore else weight
        except (ArithmeticError, IndexError, RuntimeError) as error:
            raise ConfigError(
                f"The tensor {name} in {stored.path}, of shape {list(stored.shape)}, does not suit "
                "the file's settings. Fetch or convert the model again."
            ) from error


def is_quantized(kind: str) -> bool:
    """Q8_1 and Q8_K are for activations, and `gguf` cannot read Q1_0."""
    return kind.startswith(("Q", "IQ", "TQ", "MXFP", "NVFP")) and kind not in (
        "Q8_1",
        "Q8_K",
        "Q1_0",
    )


def safetensors_entries(paths: Iterable[Path]) -> dict[str, Entry]:
    """For files that `resolve_model` has checked. The library would keep them mapped whole."""
    entries = {}
    for path in paths:
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
        header.pop("__metadata__", None)
        for name, listed in header.items():
            first, end = listed["data_offsets"]
            shape = tuple(listed["shape"])
            entries[name] = Entry(
                StoredTensor(listed["dtype"], shape, path, start + first, end - first)
            )
    return entries


def _map(stored: StoredTensor) -> NDArray[np.uint8]:
    lead = stored.offset % mmap.ALLOCATIONGRANULARITY
    try:
        with stored.path.open("rb") as file:
            # A private mapping, since torch takes only memory that it could write to.
            pages = mmap.mmap(
                file.fileno(),
                lead + stored.size,
                access=mmap.ACCESS_COPY,
                offset=stored.offset - lead,
            )
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"Cannot read the weights in {stored.path}: {error}. "
            "Check that the file is whole and that nothing is writing to it."
        ) from error
    return np.frombuffer(pages, np.uint8, stored.size, lead)
