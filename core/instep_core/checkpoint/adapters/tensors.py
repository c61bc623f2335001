"""Copies an adapter's tensors out of its file, and pairs them."""

from collections.abc import Mapping

import numpy as np

from instep_core.checkpoint.adapters.snapshot import ITEM_BYTES, Floats
from instep_core.checkpoint.gguf.file import StoredTensor
from instep_core.errors import ConfigError


def read_bytes(stored: StoredTensor) -> np.ndarray[tuple[int, ...], np.dtype[np.uint8]]:
    """Read and not mapped, since a process dies if a file that it has mapped is cut short."""
    data = np.fromfile(stored.path, np.uint8, stored.size, offset=stored.offset)
    if len(data) != stored.size:
        raise ConfigError(f"{stored.path} is cut off. Save or fetch it again.")
    return data


def read_floats(name: str, stored: StoredTensor) -> Floats:
    if stored.kind not in ITEM_BYTES:
        raise ConfigError(f"{name} is of type {stored.kind}; expected {', '.join(ITEM_BYTES)}.")
    return Floats(stored.kind, stored.shape, read_bytes(stored))


def factors(module: str, parts: Mapping[str, Floats]) -> tuple[Floats, Floats]:
    """A module's `a` and `b`, which must be matrices of one rank."""
    if missing := [part for part in "ab" if part not in parts]:
        raise ConfigError(f"{module} lacks its matrix {missing[0].upper()}. Save it again.")
    a, b = parts["a"], parts["b"]
    if not (len(a.shape) == len(b.shape) == 2 and a.shape[0] == b.shape[1] > 0):
        raise ConfigError(
            f"{module} has A of shape {list(a.shape)} and B of shape {list(b.shape)}; expected "
            "[rank, inputs] and [outputs, rank]. Convolutions and experts take no adapter."
        )
    return a, b
