"""Our Triton ops, with attention handed to whichever package the table names."""

from functools import cached_property

from instep_kernels.cache_layers import CacheMemory, KvLayer
from instep_kernels.gpu.attention.library import AttentionSpec
from instep_kernels.gpu.attention.pages import Pages
from instep_kernels.gpu.attention.table import AttentionTable
from instep_kernels.gpu.kernels.deferred import tensor
from instep_kernels.gpu.kernels.fast import FastTritonOps
from instep_kernels.gpu.kernels.kv_format import operand_type
from instep_kernels.gpu.kernels.ops import TritonOps
from instep_kernels.gpu.kernels.step import DeviceStep
from instep_kernels.gpu.padding import StepShape
from instep_kernels.handles import Act, Vector


class ExactOps(TritonOps):
    """The batch-invariant GPU ops."""

    def __init__(
        self, step: DeviceStep, cache: CacheMemory | None, shape: StepShape, table: AttentionTable
    ) -> None:
        super().__init__(step, cache)
        self._shape, self._table = shape, table

    @cached_property
    def _pages(self) -> Pages:
        return Pages(self.step, self._shape, self.cache)

    def attend(
        self,
        queries: Act,
        layer: KvLayer,
        scale: float,
        *,
        bidirectional: bool = False,
        sinks: Vector | None = None,
    ) -> Act:
        pages, cache = self._pages, self.cache
        queries = tensor(queries, operand_type(cache))
        spec = AttentionSpec(
            query_heads=queries.shape[1] // layer.head_size,
            heads=layer.heads,
            head_size=layer.head_size,
            dtype=cache.kv_dtype,
            window=layer.window,
            first_key=layer.first_key,
            sees_own=layer.sees_own,
            bidirectional=bidirectional,
            encoder=layer.encoder,
            latent=layer.latent,
            sinks=sinks is not None,
            even_strides=cache.pages.stride(0) % layer.page_bytes(cache.kv_dtype) == 0,
        )
        library = self._table.library_for(layer, spec, decoding=pages.shape.longest_span == 1)
        if library is None:
            return super().attend(queries, layer, scale, bidirectional=bidirectional, sinks=sinks)
        heads = queries.contiguous().unflatten(1, (-1, layer.head_size))
        return library.attend(heads, layer, scale, pages).flatten(1).float()


class FastOps(ExactOps, FastTritonOps):
    """The GPU ops of `--numerics fast`."""
