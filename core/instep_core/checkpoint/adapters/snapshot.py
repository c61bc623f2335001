"""An adapter's content in one buffer: what travels to workers, and what its digest is of.

The buffer is a header's length, the header in JSON, and the tensors. It has nothing that does not
decide an answer, so an adapter that is saved again, or elsewhere, keeps its digest.
"""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from instep_core.errors import ConfigError

MAX_ADAPTER_BYTES = 4 * 2**30
ITEM_BYTES = {"F32": 4, "F16": 2, "BF16": 2}
_ALIGNMENT = 64


@dataclass(frozen=True, slots=True, eq=False)
class Floats:
    """A tensor as bytes, since numpy has no bfloat16."""

    kind: str
    shape: tuple[int, ...]
    data: NDArray[np.uint8] = field(repr=False)

    @classmethod
    def of(cls, kind: str, items: NDArray[Any]) -> "Floats":
        return cls(kind, items.shape, np.ascontiguousarray(items).reshape(-1).view(np.uint8))

    @property
    def items(self) -> NDArray[Any]:
        """Each as an integer of its width, to be moved and not computed with."""
        return self.data.view(f"<u{ITEM_BYTES[self.kind]}").reshape(self.shape)


@dataclass(frozen=True, slots=True)
class LowRank:
    """What an adapter adds to one module: `scale` times `b` [outputs, rank] `a` [rank, inputs]."""

    a: Floats
    b: Floats
    scale: float
    magnitude: Floats | None = None
    """DoRA's length of each output row."""


@dataclass(frozen=True, slots=True)
class Adapter:
    """A LoRA adapter, whatever file it came from."""

    modules: Mapping[str, LowRank]
    gguf_architecture: str | None = None
    """If set, names and the order of rows are GGUF's. Otherwise they are transformers'."""
    base_samples: Mapping[str, Floats] = field(default_factory=dict)
    """The first columns of the base's embedding or head, where the file has a copy of it."""


@dataclass(frozen=True, slots=True)
class AdapterSnapshot:
    """A copy of an adapter, which no later change to its files can reach."""

    digest: str
    data: bytes = field(repr=False)
    rank: int
    """The highest of any module."""


def digest_of(data: bytes | NDArray[np.uint8]) -> str:
    return hashlib.sha256(memoryview(data)).hexdigest()  # type: ignore[arg-type]


def check_size(size: int) -> None:
    if size > MAX_ADAPTER_BYTES:
        raise ConfigError(
            f"It takes {size:,} bytes, and the limit is {MAX_ADAPTER_BYTES:,}. "
            "Save it in bfloat16, or merge it into the model."
        )


def pack(adapter: Adapter) -> AdapterSnapshot:
    parts: list[bytes] = []
    size = 0

    def place(tensor: Floats) -> list[object]:
        nonlocal size
        offset, padding = size, -len(tensor.data) % _ALIGNMENT
        parts.extend((tensor.data.tobytes(), bytes(padding)))
        size += len(tensor.data) + padding
        return [tensor.kind, tensor.shape, offset]

    modules = {
        name: [place(x.a), place(x.b), x.scale, x.magnitude and place(x.magnitude)]
        for name, x in sorted(adapter.modules.items())
    }
    samples = {name: place(sample) for name, sample in sorted(adapter.base_samples.items())}
    header = json.dumps([modules, adapter.gguf_architecture, samples]).encode()
    header += b" " * (-(8 + len(header)) % _ALIGNMENT)
    check_size(size)
    # A join of `bytes` releases the GIL, as the hash does, so a router's streams go on.
    data = b"".join([len(header).to_bytes(8, "little"), header, *parts])
    rank = max(module.a.shape[0] for module in adapter.modules.values())
    return AdapterSnapshot(digest_of(data), data, rank)


def unpack(data: NDArray[np.uint8]) -> Adapter:
    """For a snapshot whose digest has been checked. The tensors are views of `data`."""
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    modules, architecture, samples = json.loads(data[8:start].tobytes())

    def view(kind: str, shape: list[int], offset: int) -> Floats:
        size = math.prod(shape) * ITEM_BYTES[kind]
        return Floats(kind, tuple(shape), data[start + offset : start + offset + size])

    return Adapter(
        {
            name: LowRank(view(*a), view(*b), scale, magnitude and view(*magnitude))
            for name, (a, b, scale, magnitude) in modules.items()
        },
        architecture,
        {name: view(*sample) for name, sample in samples.items()},
    )
