"""Appends each op that a model calls to a native program."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from instep_kernels.cache_layers import INT16, Q8_0, CacheMemory, KvLayer, RowLayer
from instep_kernels.cpu import _native
from instep_kernels.cpu._native import Pairing, Tensor, Vector, Weight
from instep_kernels.cpu.low_rank import CpuAdapters
from instep_kernels.cpu.mixers import MixerRecorder
from instep_kernels.handles import Activation, Pooling
from instep_kernels.low_rank import AdapterTable, Site
from instep_kernels.ops import Collective

_KV_FORMATS = {torch.float32: "float32", torch.float16: "float16", Q8_0: "q8_0", INT16: "int16"}


class Recorder(MixerRecorder):
    """`Ops` that append to a native program instead of computing."""

    def __init__(self, program: _native.Program, cache: CacheMemory | None) -> None:
        self._program = program
        self._cache = cache
        self.tables: set[CpuAdapters] = set()
        """Those that the program reads, and so must keep alive."""
        self._handover = _native.Handover()
        """That of the latest `project`."""

    def input(self, index: int, width: int) -> Tensor:
        return self._program.input(index, width)

    def embed(self, table: Weight, first: int | None = None) -> Tensor:
        return self._program.embed(table, first)

    def look_up(self, table: Weight, indices: Tensor) -> Tensor:
        return self._program.look_up(table, indices)

    def project(self, x: Tensor, *weights: Weight) -> Sequence[Tensor]:
        self._handover = _native.Handover()
        return self._program.project(x, weights, self._handover)

    def add_low_rank(
        self,
        table: AdapterTable,
        x: Tensor | None,
        sites: Sequence[Site],
        results: Sequence[Tensor],
    ) -> Sequence[Tensor]:
        assert isinstance(table, CpuAdapters)
        self.tables.add(table)
        if x is None:
            (site,), (rows,) = sites, results
            self._program.add_low_rank_lookup(table.native, site.index, site.first_token or 0, rows)
        else:
            indices = [site.index for site in sites]
            self._program.add_low_rank(table.native, x, self._handover, indices, results)
        return results

    def project_heads(self, x: Tensor, weights: Sequence[Weight]) -> Tensor:
        return self._program.project_heads(x, weights)

    def columns(self, x: Tensor, first: int, count: int) -> Tensor:
        return x.columns(first, count)

    def concat(self, *pieces: Tensor) -> Tensor:
        return self._program.concat(pieces)

    def place_images(self, x: Tensor) -> Tensor:
        return self._program.place_images(x)

    def rms_norm(
        self, x: Tensor, weight: Vector | None, epsilon: float, size: int | None = None
    ) -> Tensor:
        return self._program.rms_norm(x, weight, epsilon, size)

    def layer_norm(self, x: Tensor, weight: Vector, bias: Vector, epsilon: float) -> Tensor:
        return self._program.layer_norm(x, weight, bias, epsilon)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return self._program.pairwise(a, b, Pairing.add)

    def multiply(self, a: Tensor, b: Tensor) -> Tensor:
        return self._program.pairwise(a, b, Pairing.multiply)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return self._program.scale(x, factor)

    def clamp(self, x: Tensor, low: float, high: float) -> Tensor:
        return self._program.clamp(x, low, high)

    def activate(self, x: Tensor, kind: Activation) -> Tensor:
        return self._program.activate(x, _native.Activation[kind])

    def gate(self, gate: Tensor, x: Tensor, kind: Activation) -> Tensor:
        return self._program.gate(gate, x, _native.Activation[kind])

    def rotary_angles(self, frequencies: Vector, scale: float) -> Tensor:
        return self._program.rotary_angles(frequencies, scale)

    def multimodal_angles(
        self, frequencies: Vector, scale: float, row_pairs: int, column_pairs: int
    ) -> Tensor:
        return self._program.multimodal_angles(frequencies, scale, row_pairs, column_pairs)

    def rotate(self, x: Tensor, angles: Tensor, head_size: int, axes: int = 1) -> Tensor:
        return self._program.rotate(x, angles, head_size, axes)

    def rotate_pairs(self, x: Tensor, angles: Tensor, head_size: int) -> Tensor:
        return self._program.rotate_pairs(x, angles, head_size)

    def store_kv(self, keys: Tensor, values: Tensor, layer: KvLayer) -> None:
        self._program.store_kv(keys, values, self._placed(layer))

    def store_latent(self, rows: Tensor, layer: KvLayer) -> None:
        self._program.store_latent(rows, self._placed(layer))

    def attend(
        self,
        queries: Tensor,
        layer: KvLayer,
        scale: float,
        *,
        bidirectional: bool = False,
        sinks: Vector | None = None,
    ) -> Tensor:
        return self._program.attend(queries, self._placed(layer), scale, bidirectional, sinks)

    def attend_spans(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        head_size: int,
        scale: float,
        *,
        bias: Vector | None = None,
        half: bool = False,
    ) -> Tensor:
        return self._program.attend_spans(queries, keys, values, head_size, scale, bias)

    def pool(self, x: Tensor, mode: Pooling) -> Tensor:
        return self._program.pool(x, _native.Pooling[mode])

    def store_rows(self, x: Tensor, layer: RowLayer) -> None:
        self._program.store_rows(x, self._placed_rows(layer))

    def previous_rows(self, layer: RowLayer) -> Tensor:
        return self._program.previous_rows(self._placed_rows(layer))

    def select_outputs(self, x: Tensor) -> Tensor:
        return self._program.select_outputs(x)

    def communicate(self, x: Tensor, width: int, collective: Collective) -> Tensor:
        def fill(given: NDArray[np.float32], result: NDArray[np.float32]) -> None:
            result[:] = collective(torch.from_numpy(given)).numpy()

        return self._program.communicate(x, width, fill)

    def _placed(self, layer: KvLayer) -> _native.KvLayer:
        assert self._cache is not None, "a model with attention is compiled with a cache"
        place = self._cache.kv_places[layer]
        return _native.KvLayer(
            self._cache.pages.numpy(),
            offset=place.offset,
            group=place.group,
            heads=layer.heads,
            head_size=layer.head_size,
            window=layer.window or 0,
            format=_native.KvFormat[_KV_FORMATS[self._cache.kv_dtype]],
            first_position=layer.first_key,
            sees_own=layer.sees_own,
            latent=layer.latent,
        )

    def _placed_rows(self, layer: RowLayer) -> _native.RowLayer:
        assert self._cache is not None, "a model that stores rows is compiled with a cache"
        place = self._cache.kv_places[layer]
        return _native.RowLayer(
            self._cache.pages.numpy(),
            offset=place.offset,
            group=place.group,
            width=layer.width,
            bfloat=layer.element(self._cache.kv_dtype) == torch.bfloat16,
        )
