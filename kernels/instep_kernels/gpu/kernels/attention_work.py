"""Divides a step's attention into tasks, on the GPU, so that one graph serves every context.

A task is a tile of a span's (query, head) pairs, with either all of its keys or one run of them.
Both ways give the same bits, so the choice is free to follow the rest of the step.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from instep_kernels.cache_layers import KvLayer
from instep_kernels.gpu.kernels.launch import kernel, launch
from instep_kernels.gpu.kernels.step import DeviceStep

SCRATCH_SLOTS = 4096
"""A slot holds one row's partials for one run. A span that finds too few left is not split."""
NO_WINDOW = 2**30

_MOST_SPLIT_ROWS = tl.constexpr(64)
"""A longer span has tiles enough, and would take the scratch from the decoding ones."""
_FAIR_SHARE = tl.constexpr(256)
"""A tile with less than one part in this many of the step's keys holds up no other."""
_CHUNK = tl.constexpr(256)


@triton.jit
def _measure(span, spans, span_starts, positions, window, first_key, RUN: tl.constexpr):
    """Each span's number of rows, its first run, and its number of runs. Padding has no rows."""
    start = tl.load(span_starts + span, span < spans, 0)
    count = tl.load(span_starts + span + 1, span < spans, 0) - start
    position = tl.load(positions + start, count > 0, 0)
    first_run = tl.maximum(position - window + 1, first_key) // RUN
    return count, first_run, tl.maximum(tl.cdiv(position + count, RUN) - first_run, 1)


@kernel
def divide_work(
    table, arrivals, span_starts, positions, window, first_key, rows, spans,
    HEADS: tl.constexpr, SHARING: tl.constexpr, PAIRS: tl.constexpr, RUN: tl.constexpr,
    SLOTS: tl.constexpr,
):  # fmt: skip
    """One program fills in a `Work`."""
    chunk = tl.arange(0, _CHUNK)
    total = tl.full([], 0, tl.int32)
    for start in range(0, spans, _CHUNK):
        count, _, runs = _measure(
            start + chunk, spans, span_starts, positions, window, first_key, RUN
        )
        total += tl.sum(tl.cdiv(count * SHARING, PAIRS) * runs)

    tasks_before, slots_before = tl.full([], 0, tl.int32), tl.full([], 0, tl.int32)
    for start in range(0, spans, _CHUNK):
        span = start + chunk
        count, first_run, runs = _measure(
            span, spans, span_starts, positions, window, first_key, RUN
        )
        worth = (runs > 1) & (runs * _FAIR_SHARE > total) & (count <= _MOST_SPLIT_ROWS)
        slots = tl.where(worth & (count * runs <= SLOTS), count * runs, 0)
        end_slot = slots_before + tl.cumsum(slots, 0)
        parts = tl.where((slots > 0) & (end_slot <= SLOTS), runs, 1)
        tasks = tl.cdiv(count * SHARING, PAIRS) * parts
        entry = table + 1 + span
        tl.store(entry, tasks_before + tl.cumsum(tasks, 0) - tasks, span < spans)
        tl.store(entry + spans, parts, span < spans)
        tl.store(entry + 2 * spans, first_run, span < spans)
        tl.store(entry + 3 * spans, end_slot - slots, span < spans)
        tasks_before += tl.sum(tasks)
        slots_before += tl.sum(slots)
    tl.store(table, tasks_before)

    counters = (rows * SHARING // PAIRS + spans) * HEADS
    for start in range(0, counters, _CHUNK):
        tl.store(arrivals + start + chunk, 0, start + chunk < counters)


@triton.jit
def find_task(table, task, spans):
    """Its span, its tile and part there, and the span's parts, first run and first slot."""
    span = tl.full([], -1, tl.int32)
    for start in range(0, spans, _CHUNK):
        at = start + tl.arange(0, _CHUNK)
        span += tl.sum((tl.load(table + 1 + at, at < spans, task + 1) <= task).to(tl.int32))
    entry = table + 1 + span
    own, parts = task - tl.load(entry), tl.load(entry + spans)
    first_run, first_slot = tl.load(entry + 2 * spans), tl.load(entry + 3 * spans)
    return span, own // parts, own % parts, parts, first_run, first_slot


@dataclass(frozen=True, slots=True)
class Work:
    """A step's tasks, for all layers of one kind."""

    table: Tensor
    """The number of tasks. Then, span by span: first tasks, parts, first runs, first slots."""
    arrivals: Tensor
    """[tile, key head]: how many of a split tile's runs are stored. Zero between launches.

    Span i starts at tile `first pair // pairs + i`, which leaves room for ragged ends.
    """


def scratch_slots(layer: KvLayer) -> int:
    """A latent layer's partials are four times as wide as those of a usual head."""
    return SCRATCH_SLOTS // 4 if layer.latent else SCRATCH_SLOTS


def divide(step: DeviceStep, layer: KvLayer, sharing: int, pairs: int, run: int) -> Work:
    tiles = step.rows * sharing // pairs + step.spans
    work = Work(
        table=step.positions.new_empty(1 + 4 * step.spans, dtype=torch.int32),
        arrivals=step.positions.new_empty(tiles, layer.heads, dtype=torch.int32),
    )
    launch(
        divide_work,
        (1,),
        *(work.table, work.arrivals, step.span_starts, step.positions),
        *(layer.window or NO_WINDOW, layer.first_key, step.rows, step.spans),
        HEADS=layer.heads,
        SHARING=sharing,
        PAIRS=pairs,
        RUN=run,
        SLOTS=scratch_slots(layer),
    )
    return work
