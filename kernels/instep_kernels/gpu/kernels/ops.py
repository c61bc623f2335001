"""Each op, as launches that neither wait for the GPU nor read from it."""

from collections import deque
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from instep_kernels.cache_layers import CacheMemory, KvLayer, RowLayer
from instep_kernels.collectives import AllGather
from instep_kernels.gpu.kernels import recurrences, spans
from instep_kernels.gpu.kernels.adapter_table import GpuAdapters
from instep_kernels.gpu.kernels.attention import PagedAttention
from instep_kernels.gpu.kernels.cache import access_rows, store_kv
from instep_kernels.gpu.kernels.convolution import convolve
from instep_kernels.gpu.kernels.deferred import Lazy, Pointwise, Sum, tensor
from instep_kernels.gpu.kernels.experts import mix_experts
from instep_kernels.gpu.kernels.gather import all_gather
from instep_kernels.gpu.kernels.headwise import project_heads, rotate_pairs
from instep_kernels.gpu.kernels.kv_format import operand_type
from instep_kernels.gpu.kernels.low_rank import add_low_rank
from instep_kernels.gpu.kernels.matmul import gated, project
from instep_kernels.gpu.kernels.norms import Normed
from instep_kernels.gpu.kernels.pointwise import copy
from instep_kernels.gpu.kernels.rotary import Rotated, rotary_angles
from instep_kernels.gpu.kernels.routing import route
from instep_kernels.gpu.kernels.step import DeviceStep
from instep_kernels.gpu.kernels.unpacking import embed
from instep_kernels.gpu.kernels.weights import PackedWeight
from instep_kernels.handles import Act, Activation, Pooling
from instep_kernels.low_rank import AdapterTable, Site
from instep_kernels.mixer_ops import Convolution, ExpertWeights, GatedDelta, Mamba2, Routing
from instep_kernels.ops import Collective, Ops


class TritonOps(Ops):
    """`Ops` as Triton launches. An `Act` is a float32 tensor or a `Deferred`."""

    def __init__(self, step: DeviceStep, cache: CacheMemory | None) -> None:
        self.step = step
        self.may_adapt = step.adapter_slots is not None
        self._memory = cache
        self._rotations: deque[Rotated] = deque(maxlen=2)
        """The latest, which are usually a layer's queries and keys."""
        self._attention = PagedAttention(step)

    @property
    def cache(self) -> CacheMemory:
        assert self._memory is not None, "a model that keeps anything is compiled with a cache"
        return self._memory

    def input(self, index: int, width: int) -> Act:
        return self.step.inputs[index].view(self.step.rows, width)

    def embed(self, table: PackedWeight, first: int | None = None) -> Act:
        return embed(table, self.step.tokens, first or 0)

    def look_up(self, table: PackedWeight, indices: Act) -> Act:
        return embed(table, tensor(indices)[:, 0].to(torch.int32), 0)

    def project(self, x: Act, *weights: PackedWeight) -> Sequence[Act]:
        return project(x, weights)

    def add_low_rank(
        self, table: AdapterTable, x: Act | None, sites: Sequence[Site], results: Sequence[Act]
    ) -> Sequence[Act]:
        assert isinstance(table, GpuAdapters)
        if (slots := self.step.adapter_slots) is None:
            return results
        if results[0].shape[0] != self.step.rows:
            slots = slots.index_select(0, self.step.outputs)

        def updated(site: Site, y: Act) -> Act:
            # Rounded as for the matmul, which is all that other ranks send of it.
            given = self.step.tokens if x is None else tensor(x, site.matrix.operand)
            return add_low_rank(table.directory, slots, site, given, tensor(y))

        return list(map(updated, sites, results))

    def project_heads(self, x: Act, weights: Sequence[PackedWeight]) -> Act:
        return project_heads(x, weights)

    def columns(self, x: Act, first: int, count: int) -> Act:
        return tensor(x).narrow(1, first, count)

    def concat(self, *pieces: Act) -> Act:
        sources = [tensor(piece) for piece in pieces]
        widths = [source.shape[1] for source in sources]
        out = sources[0].new_empty(len(sources[0]), sum(widths))
        for place, source in zip(torch.split(out, widths, 1), sources, strict=True):
            copy(place, source)
        return out

    def place_images(self, x: Act) -> Act:
        embeddings, sources = self.step.image_embeddings, self.step.image_sources
        if embeddings is None or sources is None:
            return x
        out = self.concat(x)
        return copy(out, embeddings.view(len(embeddings), out.shape[1]), sources)

    def rms_norm(
        self, x: Act, weight: Tensor | None, epsilon: float, size: int | None = None
    ) -> Act:
        return Normed(x, weight, None, epsilon, size)

    def layer_norm(self, x: Act, weight: Tensor, bias: Tensor, epsilon: float) -> Act:
        return Normed(x, weight, bias, epsilon, None)

    def add(self, a: Act, b: Act) -> Act:
        return Sum(tensor(a), b)

    def multiply(self, a: Act, b: Act) -> Act:
        return Pointwise(tensor(a), times=tensor(b))

    def scale(self, x: Act, factor: float) -> Act:
        return Pointwise(tensor(x), times=factor)

    def clamp(self, x: Act, low: float, high: float) -> Act:
        return Pointwise(tensor(x), limits=(low, high))

    def activate(self, x: Act, kind: Activation) -> Act:
        return Pointwise(tensor(x), kind)

    def gate(self, gate: Act, x: Act, kind: Activation) -> Act:
        return gated(gate, x, kind)

    def rotary_angles(self, frequencies: Tensor, scale: float) -> Act:
        return rotary_angles(self.step.positions, frequencies, scale)

    def multimodal_angles(
        self, frequencies: Tensor, scale: float, row_pairs: int, column_pairs: int
    ) -> Act:
        positions, shifts = self.step.positions, self.step.rotary_shifts
        return rotary_angles(positions, frequencies, scale, shifts, row_pairs, column_pairs)

    def rotate(self, x: Act, angles: Act, head_size: int, axes: int = 1) -> Act:
        self._rotations.append(Rotated(tensor(x), tensor(angles), head_size, axes))
        return self._rotations[-1]

    def rotate_pairs(self, x: Act, angles: Act, head_size: int) -> Act:
        return rotate_pairs(tensor(x), tensor(angles), head_size)

    def store_kv(self, keys: Act, values: Act, layer: KvLayer) -> None:
        queries = next((each for each in self._rotations if each is not keys), None)
        self._rotations.clear()
        store_kv(self.step, self.cache, layer, keys, tensor(values), queries)

    def store_latent(self, rows: Act, layer: KvLayer) -> None:
        store_kv(self.step, self.cache, layer, rows, None, None)

    def attend(
        self,
        queries: Act,
        layer: KvLayer,
        scale: float,
        *,
        bidirectional: bool = False,
        sinks: Tensor | None = None,
    ) -> Act:
        queries = tensor(queries, operand_type(self.cache))
        attend = partial(self._attention.attend, self.cache, layer, queries, scale, sinks=sinks)
        rows, width = len(queries), queries.shape[1] // layer.head_size * layer.value_size
        return Lazy(rows, width, lambda dtype: attend(bidirectional=bidirectional, dtype=dtype))

    def attend_spans(
        self,
        queries: Act,
        keys: Act,
        values: Act,
        head_size: int,
        scale: float,
        *,
        bias: Tensor | None = None,
        half: bool = False,
    ) -> Act:
        operand = torch.float16 if half else torch.float32
        heads = tensor(queries, operand), tensor(keys, operand), tensor(values, operand)
        rows, width = heads[0].shape
        attend = partial(spans.attend_spans, self.step, heads, head_size, scale, bias)
        return Lazy(rows, width, attend)

    def pool(self, x: Act, mode: Pooling) -> Act:
        return spans.pool(self.step, tensor(x), mode)

    def store_rows(self, x: Act, layer: RowLayer) -> None:
        access_rows(self.step, self.cache, layer, tensor(x), stores=True)

    def previous_rows(self, layer: RowLayer) -> Act:
        out = self._empty(self.step.rows, layer.width)
        access_rows(self.step, self.cache, layer, out, stores=False)
        return out

    def select_outputs(self, x: Act) -> Act:
        source, outputs = tensor(x), self.step.outputs
        return copy(self._empty(len(outputs), source.shape[1]), source, outputs)

    def communicate(self, x: Act, width: int, collective: Collective) -> Act:
        return collective(tensor(x)).contiguous()

    def all_gather(self, x: Act, gather: AllGather, reader: PackedWeight | None = None) -> Act:
        return all_gather(x, gather, reader.operand if reader else torch.float32)

    def convolve(self, x: Act, layer: Convolution) -> Act:
        return convolve(self.step, self.cache, tensor(x), layer)

    def mamba2(self, x: Act, b: Act, c: Act, dt: Act, layer: Mamba2) -> Act:
        x, b, c, dt = map(tensor, (x, b, c, dt))
        return recurrences.mamba2(self.step, self.cache, x, b, c, dt, layer)

    def gated_delta(
        self, queries: Act, keys: Act, values: Act, dt: Act, beta: Act, layer: GatedDelta
    ) -> Act:
        inputs = tuple(map(tensor, (queries, keys, values, dt, beta)))
        return recurrences.gated_delta(self.step, self.cache, inputs, layer)

    def deinterleave(self, x: Act, size: int) -> tuple[Act, Act]:
        source = tensor(x)
        rows, width = source.shape
        if width % (2 * size):
            raise ValueError(f"{width} columns are not pairs of runs of {size}.")
        even = copy(self._empty(rows, width // 2), source, run=size)
        return even, copy(self._empty(rows, width // 2), source[:, size:], run=size)

    def route(self, logits: Act, routing: Routing) -> Act:
        return route(tensor(logits), routing)

    def experts(
        self, x: Act, routes: Act, weights: ExpertWeights, gather: AllGather | None = None
    ) -> Act:
        routes = tensor(routes)
        real_rows = self.step.span_starts[-1:] if len(routes) == self.step.rows else None
        return mix_experts(x, routes, weights, real_rows, gather)

    def _empty(self, rows: int, width: int) -> Tensor:
        return self.step.tokens.new_empty(rows, width, dtype=torch.float32)
