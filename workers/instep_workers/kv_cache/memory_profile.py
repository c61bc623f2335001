"""Measures what steps take on a GPU, by running them on a scratch cache.

That also compiles their kernels and chooses their attention before any request waits for it.
"""

import numpy as np

from instep_kernels.batch import NO_SLOT, Batch
from instep_kernels.cache_layers import CacheMemory
from instep_kernels.gpu.backend import GpuBackend
from instep_kernels.gpu.padding import GRAPH_ROWS
from instep_kernels.sampling import SampleRequest
from instep_workers.kv_cache.profile_run import ProfileRun
from instep_workers.kv_cache.storage import pages_for
from instep_workers.layers.decoder import Vision

# With a mask and a bias, logits are copied and every sampling kernel runs.
_COSTLY_DRAW = SampleRequest(logit_bias=((0, 1.0),), allowed=np.full(1, -1, np.int32))


def step_bytes(backend: GpuBackend, rehearsal: ProfileRun, max_running: int) -> int:
    """The most that one step and the graphs of smaller ones hold at once."""
    layout, largest = rehearsal.layout, rehearsal.rows
    memory = CacheMemory(
        pages=backend.reserve(max(len(layout.windows), 1) * pages_for(largest), layout.page_bytes),
        kv_dtype=layout.kv_dtype,
        kv_places=layout.kv_places,
        states=backend.reserve(1, layout.slot_bytes),
        state_offsets=layout.state_offsets,
    )
    # Rising, since a graph cannot use the memory of smaller ones: no order takes more.
    graphs = [
        (rows, 1) if rows <= max_running else (1, rows) for rows in GRAPH_ROWS if rows < largest
    ]

    def run_steps() -> None:
        program = backend.compile(rehearsal.forward, rehearsal.view(memory))
        for spans, length in [*graphs, (1, largest)]:
            batch = _batch(rehearsal, spans, length)
            program(batch)
            # A shape is captured when it comes a second time.
            results = program(batch)
        if results and results[0].numel():
            backend.sample(results[0], [_COSTLY_DRAW] * len(results[0]))

    return backend.card.peak(run_steps)


def image_bytes(backend: GpuBackend, vision: Vision) -> int:
    """What encoding an image of the usual size holds. Nothing where a CPU stands in for a card."""

    def encode() -> None:
        vision.encode(vision.example)

    return backend.card.peak(encode) if backend.card.capability else 0


def _batch(rehearsal: ProfileRun, spans: int, length: int) -> Batch:
    """The spans are equal, and so may share their pages and slot."""
    rows, pages, groups = spans * length, pages_for(length), len(rehearsal.layout.windows)
    state_writes = np.full(rows, NO_SLOT, np.int32)
    state_writes[length - 1 :: length] = 0
    return Batch(
        tokens=np.zeros(rows, np.int32),
        positions=np.tile(np.arange(length, dtype=np.int32), spans),
        span_starts=np.arange(0, rows + 1, length, dtype=np.int32),
        outputs=np.arange(min(rows, rehearsal.outputs), dtype=np.int32),
        pages=np.tile(np.arange(groups * pages, dtype=np.int32), spans),
        page_starts=np.arange(0, spans * groups * pages + 1, pages, dtype=np.int32),
        state_reads=np.full(spans, NO_SLOT, np.int32),
        state_writes=state_writes,
        inputs=tuple(np.zeros((rows, width), np.float32) for width in rehearsal.input_widths),
    )
