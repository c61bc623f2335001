"""Executes a step plan on a back end."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain
from typing import Protocol

import numpy as np

from instep_kernels.batch import NO_SLOT, Batch, Ints
from instep_kernels.ops import Backend, Program
from instep_kernels.sampling import SampledToken, SampleRequest
from instep_workers.engine.image_encoder import ImageEncoder
from instep_workers.engine.plan import StepPlan
from instep_workers.kv_cache.grids import rotary_shifts
from instep_workers.kv_cache.items import is_token

Wait = Callable[[], list[SampledToken]]
"""Waits for a step's tokens."""
StartSampling = Callable[[list[SampleRequest] | None], Wait]
"""Starts to sample a step's outputs. None gives the step up."""


class Runner(Protocol):
    """Runs step plans for the engine: in this process, or on all of a worker's ranks."""

    encoder: ImageEncoder | None = None
    steps_in_flight: int = 1
    """How many steps may be started and not finished. They run in order, and so do page copies."""
    feeds_sampled: bool = False
    """Whether a span may end in a token that the step just before it is still sampling."""

    def run(self, plan: StepPlan, requests: list[SampleRequest]) -> list[SampledToken]:
        """Computes the spans, then samples once for each of their outputs, in order."""

    def start(self, plan: StepPlan) -> StartSampling:
        """`run` in three parts. Each part must be called for every step, in the steps' order.

        With `feeds_sampled`, a step's sampling must be started before the next step is.
        """
        return lambda requests: list if requests is None else partial(self.run, plan, requests)

    def ops_run(self) -> int:
        """A count of the kernel ops run on all ranks. Safe from any thread."""
        return 0

    def close(self) -> None:
        return


class ModelRunner(Runner):
    """The runner for a model on one device: builds the batch, runs the model, and samples."""

    def __init__(self, backend: Backend, program: Program, encoder: ImageEncoder | None) -> None:
        self._backend = backend
        self._program = program
        self.encoder = encoder
        if backend.overlaps:
            self.steps_in_flight, self.feeds_sampled = 2, True

    def run(self, plan: StepPlan, requests: list[SampleRequest]) -> list[SampledToken]:
        logits = self._program(build_batch(plan, self.encoder))[0]
        return self._backend.sample(logits, requests) if requests else []

    def start(self, plan: StepPlan) -> StartSampling:
        if not self._backend.overlaps:
            return super().start(plan)
        logits = self._program(build_batch(plan, self.encoder))[0]
        return lambda requests: self._backend.start_sampling(logits, requests) if requests else list

    def ops_run(self) -> int:
        return self._backend.ops_run()


def _ints(values: Iterable[int]) -> Ints:
    return np.fromiter(values, np.int32)


def build_batch(plan: StepPlan, encoder: ImageEncoder | None = None) -> Batch:
    starts = list(accumulate((len(span.items) for span in plan), initial=0))
    outputs: list[int] = []
    state_writes = np.full(starts[-1], NO_SLOT, np.int32)
    for span, first_row in zip(plan, starts, strict=False):
        outputs += (first_row + position - span.start for position in span.outputs)
        for length, slot in span.state_writes:
            state_writes[first_row + length - 1 - span.start] = slot
    tables = [table for span in plan for table in span.pages]
    stand_in = encoder.vision.token_id if encoder else 0
    batch = Batch(
        tokens=_ints(item if is_token(item) else stand_in for span in plan for item in span.items),
        positions=_ints(chain.from_iterable(range(span.start, span.end) for span in plan)),
        span_starts=_ints(starts),
        outputs=_ints(outputs),
        pages=_ints(chain.from_iterable(tables)),
        page_starts=_ints(accumulate(map(len, tables), initial=0)),
        state_reads=_ints(span.state_read for span in plan),
        state_writes=state_writes,
    )
    if fed := [(i, span.pending) for i, span in enumerate(plan) if span.pending is not None]:
        batch = replace(
            batch,
            fed_rows=_ints(starts[index + 1] - 1 for index, _ in fed),
            fed_samples=_ints(sample_index for _, sample_index in fed),
        )
    if any(span.adapter_slot != NO_SLOT for span in plan):
        slots = _ints(span.adapter_slot for span in plan)
        batch = replace(batch, adapter_slots=slots.repeat(np.diff(batch.span_starts)))
    if any(span.grids for span in plan):
        shifts = [rotary_shifts(span.grids, span.start, span.end) for span in plan]
        batch = replace(batch, rotary_shifts=np.concatenate(shifts).ravel())
    if encoder and any(span.images for span in plan):
        return _with_images(batch, plan, encoder)
    return batch


def without_embeddings(batch: Batch) -> Batch:
    """For the stages after the first, which alone places images."""
    return replace(
        batch, image_rows=batch.image_rows[:0], image_embeddings=batch.image_embeddings[:0]
    )


def _with_images(batch: Batch, plan: StepPlan, encoder: ImageEncoder) -> Batch:
    rows: list[int] = []
    embeddings = []
    visible_ends = batch.positions + np.int32(1)
    for span, first_row in zip(plan, batch.span_starts.tolist(), strict=False):
        for image in span.images:
            start, end = max(image.start, span.start), min(image.start + image.length, span.end)
            own_rows = range(first_row + start - span.start, first_row + end - span.start)
            rows += own_rows
            embeddings.append(encoder.embeddings(image, start - image.start, end - image.start))
            if encoder.vision.bidirectional:
                visible_ends[own_rows] = end
    return replace(
        batch,
        image_rows=_ints(rows),
        image_embeddings=np.concatenate(embeddings),
        visible_ends=visible_ends,
    )
