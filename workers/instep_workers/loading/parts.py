"""What a model is built from: checked weights on a back end, and layers of the cache."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_kernels.cache_layers import KvLayer, StateLayer
from instep_kernels.handles import Matrix, Vector
from instep_kernels.ops import Backend
from instep_workers.loading.checkpoint import Checkpoint
from instep_workers.loading.quantized import Quantized, Weight, as_floats

_FLOATS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


@dataclass(slots=True, kw_only=True)
class Assembly:
    """One model's source and destination, and what it has taken so far."""

    checkpoint: Checkpoint
    backend: Backend
    config: EngineConfig
    preprocessor: Mapping[str, Any] = field(default_factory=dict)
    on_read: Callable[[], object] = lambda: None
    checksums: dict[str, str] = field(default_factory=dict)
    ignored: set[str] = field(default_factory=set)
    """Prefixes of tensors that the model leaves out on purpose."""
    first_key: int = 0
    """Where the model's attention starts."""
    cache_layers: list[KvLayer | StateLayer] = field(default_factory=list)


class Parts:
    """A view of the checkpoint under a prefix: `parts["model"]["layers.0"]`."""

    def __init__(self, assembly: Assembly, prefix: str = "") -> None:
        self._assembly = assembly
        self._prefix = prefix

    def __getitem__(self, name: str) -> "Parts":
        return Parts(self._assembly, f"{self._prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._assembly.checkpoint.names

    @property
    def backend(self) -> Backend:
        """For an image encoder, which runs as a program of its own."""
        return self._assembly.backend

    @property
    def preprocessor(self) -> Mapping[str, Any]:
        """The image processor's settings."""
        return self._assembly.preprocessor

    def ignore(self) -> None:
        """Declares that the tensors under this prefix, if there are any, change no result."""
        self._assembly.ignored.add(self._prefix)

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        """Floats, for small weights that a model reshapes or combines."""
        return as_floats(self.weight(name, *shape))

    def weight(self, name: str, *shape: int) -> Weight:
        """As it is stored. A model may pick rows of it, and hands those to `as_matrix`."""
        assembly, full_name = self._assembly, self._prefix + name
        if name not in self:
            raise ConfigError(
                f"The weights of {assembly.config.model} have no tensor {full_name}, which its "
                "configuration calls for. The files may be incomplete, or from different models."
            )
        weight = assembly.checkpoint.read(full_name)
        if tuple(weight.shape) != shape:
            raise ConfigError(
                f"The tensor {full_name} of {assembly.config.model} has the shape "
                f"{list(weight.shape)}; its configuration calls for {list(shape)}."
            )
        if full_name not in assembly.checksums:
            assembly.checksums[full_name] = _checksum(weight)
            assembly.on_read()
        return weight

    def matrix(
        self, name: str, outputs: int, inputs: int, *, keep_precision: bool = False
    ) -> Matrix:
        """`name.weight`, with `name.bias` if the checkpoint has one.

        With `keep_precision` it is never quantised, as suits a router of experts.
        """
        bias = self.tensor(f"{name}.bias", outputs) if f"{name}.bias" in self else None
        weight = self.weight(f"{name}.weight", outputs, inputs)
        if keep_precision:
            return self._assembly.backend.matrix(as_floats(weight), bias)
        return self.as_matrix(weight, bias)

    def stacked(self, name: str, count: int, outputs: int, inputs: int) -> list[Matrix]:
        """The matrices in one tensor of shape [count, outputs, inputs]."""
        weights = self.weight(name, count, outputs, inputs)
        return [self.as_matrix(weights[index]) for index in range(count)]

    def as_matrix(self, weight: Weight, bias: torch.Tensor | None = None) -> Matrix:
        config, backend = self._assembly.config, self._assembly.backend
        if config.dtype != "auto" and not config.quantize:
            dtype = _FLOATS[config.dtype]
            floats = weight.floats(dtype) if isinstance(weight, Quantized) else weight.to(dtype)
            return backend.matrix(floats, bias)
        if isinstance(weight, Quantized):
            return backend.matrix(weight.blocks(backend.block_kinds), bias)
        return backend.matrix(weight, bias, config.quantize)

    def vector(self, name: str, size: int) -> Vector:
        return self.as_vector(self.tensor(name, size))

    def as_vector(self, values: torch.Tensor) -> Vector:
        return self._assembly.backend.vector(values)

    def kv_layer(self, heads: int, head_size: int, window: int | None = None) -> KvLayer:
        layer = KvLayer(heads, head_size, window, self._assembly.first_key)
        self._assembly.cache_layers.append(layer)
        return layer

    def state_layer(self, size: int) -> StateLayer:
        layer = StateLayer(size)
        self._assembly.cache_layers.append(layer)
        return layer


def _checksum(weight: Weight) -> str:
    """Of the bytes as stored, so blocks are never expanded for it."""
    if isinstance(weight, Quantized):
        return f"{weight.kind}/{zlib.crc32(np.ascontiguousarray(weight.data).data)}"
    return f"{weight.dtype}/{zlib.crc32(weight.reshape(-1).view(torch.uint8).numpy().data)}"
