"""Hands a model its weights, checked, sharded and on the back end, and records its cache layers."""

import math
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_kernels.cache_layers import KvLayer, Share, StateLayer
from instep_kernels.handles import Matrix, Vector
from instep_kernels.ops import Backend
from instep_workers.checkpoint.quantized import (
    FALLBACK_KIND,
    Quantized,
    Weight,
    as_floats,
    block_weights,
    cut_out,
)
from instep_workers.checkpoint.reader import Checkpoint, is_quantized
from instep_workers.layers.adaptable import Module, Piece, why_fixed
from instep_workers.sharding.shard import Ranges, Shard

_FLOATS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


@dataclass(slots=True, kw_only=True)
class LoadState:
    """What all `WeightLoader`s of one model share: its checkpoint, and what is read so far."""

    checkpoint: Checkpoint
    backend: Backend | None
    """None is a dry run: no matrix is read, and `kept` says what would have been."""
    config: EngineConfig
    shard: Shard = field(default_factory=Shard)
    preprocessor: Mapping[str, Any] = field(default_factory=dict)
    on_use: Callable[[], object] = lambda: None
    used: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The shape of each tensor that the model calls for, on whichever rank."""
    checksums: dict[str, str] = field(default_factory=dict)
    """Of whole tensors, so the same in any layout. Some rank has that of each tensor in use."""
    kept: Counter[str] = field(default_factory=Counter)
    """How many weights of each stored kind this rank's matrices have."""
    ignored: set[str] = field(default_factory=set)
    """Prefixes of tensors that the model leaves out on purpose."""
    first_key: int = 0
    """The first position that attention sees."""
    stage: range = range(0)
    together: int = 1
    """How many of the last layers cannot be parted."""
    cache_layers: list[KvLayer | StateLayer] = field(default_factory=list)
    modules: dict[str, Module] = field(default_factory=dict)
    """Every rank's linear layers and embeddings, by name, with what this rank holds of them."""


@dataclass(frozen=True, slots=True)
class WeightLoader:
    """Loads weights from under a prefix of the checkpoint: `loader["model"]["layers.0"]`.

    Every rank builds the whole model. What another rank holds comes as None, and is never run.
    """

    _state: LoadState
    _prefix: str = ""
    _held: bool = True

    def __getitem__(self, name: str) -> "WeightLoader":
        return replace(self, _prefix=f"{self._prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._state.checkpoint.names

    def only_if(self, held: bool) -> "WeightLoader":
        """A loader that checks names as usual, but loads nothing unless `held`."""
        return replace(self, _held=self._held and held)

    def stack(self, name: str, count: int, together: int = 1) -> list["WeightLoader"]:
        """A loader for each layer. The last `together` stay on one pipeline stage."""
        stage = self._state.stage = self.shard.layers(count, together)
        self._state.together = together
        return [self[f"{name}.{i}"].only_if(i in stage) for i in range(count)]

    @property
    def stage(self) -> range:
        """The layers of the stack that this rank holds."""
        return self._state.stage

    @property
    def shard(self) -> Shard:
        return self._state.shard

    @property
    def backend(self) -> Backend | None:
        """None for what is not to be loaded."""
        return self._state.backend if self._held else None

    @property
    def preprocessor(self) -> Mapping[str, Any]:
        """The image processor's settings."""
        return self._state.preprocessor

    def ignore(self) -> None:
        """Declares that the tensors under this prefix, if there are any, change no result."""
        self._state.ignored.add(self._prefix)

    def kind(self, name: str) -> str:
        """The format that a tensor is stored in."""
        return self._kind(name)

    def block_size(self, name: str) -> int:
        """How many neighbours in a row of the tensor are quantised together."""
        if is_quantized(kind := self._kind(name)):
            return block_weights(kind)
        return block_weights(FALLBACK_KIND) if self._state.config.quantize else 1

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        """Floats, for small weights that a model reshapes or combines. Every rank gets them."""
        self._use(name, shape)
        return as_floats(self._read(name, shape))

    def matrix(
        self,
        name: str,
        outputs: int,
        inputs: int,
        *,
        rows: Ranges | None = None,
        columns: Ranges | None = None,
        keep_precision: bool = False,
        lookup: bool = False,
    ) -> Matrix:
        """`name.weight`, with `name.bias` if the checkpoint has one.

        With `keep_precision` it is never quantised, as suits a router of experts.
        With `lookup` it is an embedding, with a row for each token.
        """
        whole_bias = bias = matrix = None
        if f"{name}.bias" in self:
            whole_bias = self.tensor(f"{name}.bias", outputs).clone()
            bias = cut_floats(whole_bias, rows)
        weight = self.weight(f"{name}.weight", (outputs, inputs), rows, columns)
        if weight is not None and keep_precision:
            matrix = self.float_matrix(as_floats(weight), bias)
        elif weight is not None:
            matrix = self.as_matrix(weight, bias)
        pieces = [] if matrix is None else [Piece(matrix, rows, columns)]
        state, name = self._state, self._prefix + name
        if known := state.modules.get(name):
            known.pieces += pieces
        elif not why_fixed(name):
            read = partial(_read_again, state.checkpoint, state.checksums, f"{name}.weight")
            module = Module(
                outputs=outputs, inputs=inputs, read=read, bias=whole_bias, pieces=pieces
            )
            state.modules[name] = module.as_lookup() if lookup else module
        return matrix

    def tie(self, loaded: str, table: str, head: str) -> None:
        """Declares that one matrix serves as two modules, which adapters change apart."""
        module = self._state.modules.pop(self._prefix + loaded)
        self._state.modules[self._prefix + table] = module.as_lookup()
        self._state.modules[self._prefix + head] = module

    def stacked(
        self, name: str, count: int, outputs: int, inputs: int, *, rows: Ranges | None = None
    ) -> list[Matrix]:
        """The matrices in one tensor of shape [count, outputs, inputs]."""
        weights = self.weight(name, (count, outputs, inputs), rows, None)
        return [None if weights is None else self.as_matrix(weights[i]) for i in range(count)]

    def weight(
        self,
        name: str,
        shape: tuple[int, ...],
        rows: Ranges | None = None,
        columns: Ranges | None = None,
    ) -> Weight | None:
        """A tensor as it is stored, for a model that cuts it into matrices itself."""
        kind = self._use(name, shape)
        if self._held:
            cuts = zip(shape[-2:], (rows, columns), strict=True)
            sizes = (size if cut is None else sum(map(len, cut)) for size, cut in cuts)
            self._state.kept[kind] += math.prod((*shape[:-2], *sizes))
        return self._read(name, shape, rows, columns) if self.backend else None

    def as_matrix(self, weight: Weight, bias: torch.Tensor | None = None) -> Matrix:
        """In the precision that the settings ask for."""
        config, backend = self._state.config, self.backend
        assert backend is not None, "only what is to be loaded is read"
        if config.dtype != "auto" and not config.quantize:
            dtype = _FLOATS[config.dtype]
            floats = weight.floats(dtype) if isinstance(weight, Quantized) else weight.to(dtype)
            return backend.matrix(floats, bias)
        if isinstance(weight, Quantized):
            return backend.matrix(weight.blocks(backend.block_kinds), bias)
        return backend.matrix(weight, bias, config.quantize)

    def as_transposed(self, weight: Weight, bias: torch.Tensor | None = None) -> Matrix:
        """From [inputs, outputs]. Blocks cannot be transposed, so they become floats."""
        if isinstance(weight, Quantized):
            weight = weight.floats(_FLOATS.get(self._state.config.dtype, torch.bfloat16))
        return self.as_matrix(weight.T.contiguous(), bias)

    def float_matrix(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Matrix:
        """A matrix that keeps the tensor's own precision."""
        return self.backend.matrix(weight, bias) if self.backend else None

    def vector(self, name: str, size: int, own: Ranges | None = None) -> Vector:
        return self.as_vector(cut_floats(self.tensor(name, size), own))

    def as_vector(self, values: torch.Tensor) -> Vector:
        return self.backend.vector(values) if self.backend else None

    def kv_layer(
        self, heads: int, own: range, head_size: int, window: int | None = None
    ) -> KvLayer:
        """The cache of this rank's `own` key heads, of the layer's `heads`."""
        share = Share(heads, [own])
        layer = KvLayer(len(own), head_size, window, self._state.first_key, share=share)
        if self._held:
            self._state.cache_layers.append(layer)
        return layer

    def latent_layer(self, latent: int, rotary: int, window: int | None = None) -> KvLayer:
        """A latent (MLA) cache, which every tensor-parallel rank holds whole."""
        layer = KvLayer(1, latent + rotary, window, self._state.first_key, latent=latent)
        if self._held:
            self._state.cache_layers.append(layer)
        return layer

    def state_layer(self, layer: StateLayer) -> StateLayer:
        if self._held:
            self._state.cache_layers.append(layer)
        return layer

    def _kind(self, name: str) -> str:
        state = self._state
        if name not in self:
            raise ConfigError(
                f"The weights of {state.config.model} have no tensor {self._prefix}{name}, "
                "which its configuration calls for. The files may be incomplete, or from different "
                "models."
            )
        return state.checkpoint.kind(self._prefix + name)

    def _use(self, name: str, shape: tuple[int, ...]) -> str:
        """Returns the kind that the tensor is stored in."""
        kind = self._kind(name)
        if self._prefix + name not in self._state.used:
            self._state.used[self._prefix + name] = shape
            self._state.on_use()
        return kind

    def _read(
        self,
        name: str,
        shape: tuple[int, ...],
        rows: Ranges | None = None,
        columns: Ranges | None = None,
    ) -> Weight:
        state, full_name = self._state, self._prefix + name
        weight = state.checkpoint.read(full_name)
        if tuple(weight.shape) != shape:
            raise ConfigError(
                f"The tensor {full_name} of {state.config.model} has the shape "
                f"{list(weight.shape)}; its configuration calls for {list(shape)}."
            )
        # Every rank of the stage reads a sharded tensor, and only one of them goes through it all.
        sharded, shard = rows is not None or columns is not None, self.shard
        own_turn = not sharded or zlib.crc32(full_name.encode()) % shard.tp_size == shard.tp_rank
        if (
            self.backend
            and self.backend.keeps_values
            and own_turn
            and full_name not in state.checksums
        ):
            state.checksums[full_name] = _checksum(weight)
        return cut_out(weight, rows, columns)


def cut_floats(values: torch.Tensor, own: Ranges | None) -> torch.Tensor:
    """Along the last dimension."""
    return as_floats(cut_out(values, None, own))


def _read_again(checkpoint: Checkpoint, checksums: Mapping[str, str], name: str) -> torch.Tensor:
    gone = ConfigError(
        f"A DoRA adapter needs the model's tensor {name}, whose file has changed or gone since it "
        "was loaded."
    )
    try:
        weight = checkpoint.read(name)
    except (ConfigError, ValueError) as error:
        raise gone from error
    if name in checksums and checksums[name] != _checksum(weight):
        raise gone
    return as_floats(weight)


def _checksum(weight: Weight) -> str:
    """Of the bytes as stored, so blocks are never expanded for it."""
    if isinstance(weight, Quantized):
        scale = "" if weight.scale == 1 else f"*{weight.scale}"
        multiplier = "" if weight.multiplier == 1 else f"x{weight.multiplier}"
        divisor = "" if weight.divisor == 1 else f"/{weight.divisor}"
        order = "" if weight.order is None else f"@{zlib.crc32(weight.order.tobytes())}"
        data = zlib.crc32(np.ascontiguousarray(weight.data).data)
        return f"{weight.kind}/{data}{scale}{multiplier}{divisor}{order}"
    return f"{weight.dtype}/{zlib.crc32(weight.reshape(-1).view(torch.uint8).numpy().data)}"
