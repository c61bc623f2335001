"""Describes a profile run, which measures the memory of a step before the cache is sized."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from instep_core.config import EngineConfig
from instep_kernels.batch import NO_SLOT, Batch
from instep_kernels.cache_layers import CacheMemory
from instep_kernels.ops import Backend, Forward
from instep_workers.kv_cache.layout import CacheLayout
from instep_workers.kv_cache.storage import pages_for

# Few steps want more logits than this, and one that finds no room for them is tried again smaller.
USUAL_OUTPUTS = 512


@dataclass(frozen=True, slots=True, kw_only=True)
class ProfileRun:
    """One program, and the largest step that it will be given."""

    forward: Forward
    layout: CacheLayout
    rows: int
    outputs: int
    input_widths: Sequence[int] = ()
    view: Callable[[CacheMemory], CacheMemory] = lambda memory: memory
    """How the program sees a cache of that layout."""
    on_all_ranks: bool = True
    """Whether every rank of the stage runs it, and not rank 0 alone."""

    def scratch_cache(self, backend: Backend) -> CacheMemory:
        """Just large enough for any `batch`."""
        layout = self.layout
        pages = max(len(layout.windows), 1) * pages_for(self.rows)
        memory = CacheMemory(
            pages=backend.reserve(pages, layout.page_bytes),
            kv_dtype=layout.kv_dtype,
            kv_places=layout.kv_places,
            states=backend.reserve(1, layout.slot_bytes),
            state_offsets=layout.state_offsets,
        )
        return self.view(memory)

    def batch(self, spans: int, length: int) -> Batch:
        """The spans are equal, and so may share their pages and slot."""
        rows, pages, groups = spans * length, pages_for(length), len(self.layout.windows)
        state_writes = np.full(rows, NO_SLOT, np.int32)
        state_writes[length - 1 :: length] = 0
        return Batch(
            tokens=np.zeros(rows, np.int32),
            positions=np.tile(np.arange(length, dtype=np.int32), spans),
            span_starts=np.arange(0, rows + 1, length, dtype=np.int32),
            outputs=np.arange(min(rows, self.outputs), dtype=np.int32),
            pages=np.tile(np.arange(groups * pages, dtype=np.int32), spans),
            page_starts=np.arange(0, spans * groups * pages + 1, pages, dtype=np.int32),
            state_reads=np.full(spans, NO_SLOT, np.int32),
            state_writes=state_writes,
            inputs=tuple(np.zeros((rows, width), np.float32) for width in self.input_widths),
        )


def profiled_outputs(config: EngineConfig) -> int:
    """A tensor-parallel rank may not outlive a lack of memory for more than the usual outputs.

    So it gets room for the most, if drafts or a large batch can ask for more.
    """
    # The other half is for the prompts that a step scores.
    may_want_more = config.named_draft or config.max_running > USUAL_OUTPUTS // 2
    return config.largest_step if config.tensor_parallel > 1 and may_want_more else USUAL_OUTPUTS
