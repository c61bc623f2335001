"""Runs whole texts through a pooled model, packed end to end with no padding."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from instep_core.errors import ConfigError
from instep_kernels.batch import Batch, Ints
from instep_kernels.cache_layers import PAGE_TOKENS, CacheLayer, CacheMemory, KvLayer, KvPlace
from instep_kernels.ops import Backend
from instep_workers.hardware import devices
from instep_workers.kv_cache.layout import plan_layout
from instep_workers.kv_cache.storage import pages_for
from instep_workers.models.bert import Encoder
from instep_workers.pooling.model import PooledModel


@dataclass(frozen=True, slots=True)
class Text:
    tokens: Ints
    second_start: int
    """Where the tokens of type 1 begin."""
    unpooled: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class StepLimits:
    """A step takes texts up to `tokens` and `texts`, or one longer text alone."""

    tokens: int
    texts: int
    longest_text: int


class PoolingRunner:
    """A pooled model, compiled for a back end."""

    def __init__(
        self,
        backend: Backend,
        model: PooledModel,
        cache_layers: Sequence[CacheLayer],
        kv_dtype: torch.dtype,
        limits: StepLimits,
    ) -> None:
        self.backend, self.limits, self.vocab_size = backend, limits, model.body.vocab_size
        self._encoder = model.body if isinstance(model.body, Encoder) else None
        scratch = None
        if not isinstance(model.body, Encoder):
            layers = [layer for layer in cache_layers if isinstance(layer, KvLayer)]
            if not len(layers) == len(cache_layers) == len(model.body.layers):
                raise ConfigError(
                    "This embedder or reranker has recurrent layers, or layers that share keys; "
                    "expected a decoder with attention of its own in every layer."
                )
            scratch = _scratch_cache(backend, layers, kv_dtype, limits)
        self._program = backend.compile(model.forward, scratch)

    def run(self, texts: Sequence[Text]) -> NDArray[np.float32]:
        """A row for each text."""
        rows = self._program(self._batch(texts))[0]
        # A GPU reports a step's fault when its results are awaited.
        with self.backend.gpu.working() if devices.on_gpu(self.backend) else nullcontext():
            return np.array(rows.cpu().numpy(), np.float32)

    def _batch(self, texts: Sequence[Text]) -> Batch:
        lengths = np.array([len(text.tokens) for text in texts], np.int32)
        starts = _starts(lengths)
        batch = Batch(
            tokens=np.concatenate([text.tokens for text in texts]),
            positions=np.arange(starts[-1], dtype=np.int32) - np.repeat(starts[:-1], lengths),
            span_starts=starts,
            outputs=starts[:-1] + np.array([text.unpooled for text in texts], np.int32),
        )
        if encoder := self._encoder:
            indices = [encoder.indices(text.tokens, text.second_start) for text in texts]
            return replace(batch, inputs=(np.concatenate(indices),))
        tables = _starts(-(-lengths // PAGE_TOKENS))
        return replace(batch, pages=np.arange(tables[-1], dtype=np.int32), page_starts=tables)


def _starts(lengths: Ints) -> Ints:
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)


def _scratch_cache(
    backend: Backend, layers: Sequence[KvLayer], kv_dtype: torch.dtype, limits: StepLimits
) -> CacheMemory:
    """No step reads another's keys, so each layer overwrites the last one's."""
    widest = max(layers, key=lambda layer: layer.page_bytes(kv_dtype))
    pages = max(pages_for(limits.tokens) + limits.texts, pages_for(limits.longest_text))
    return CacheMemory(
        pages=backend.reserve(pages, plan_layout([widest], kv_dtype).page_bytes),
        kv_dtype=kv_dtype,
        kv_places=dict.fromkeys(layers, KvPlace(group=0, offset=0)),
        states=torch.empty(0, 0, dtype=torch.uint8),
        state_offsets={},
    )
