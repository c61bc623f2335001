"""Runs a model's steps: small ones as replayed graphs, the others kernel by kernel."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from instep_kernels.batch import Batch, Ints
from instep_kernels.gpu.device import Array, Gpu, GraphRecorder, Work, offsets_of
from instep_kernels.gpu.kernels.step import NO_IMAGE, DeviceStep
from instep_kernels.gpu.padding import (
    GRAPH_ROWS,
    StepShape,
    common_shapes,
    graph_shape,
    own_shape,
    padded,
)

_log = logging.getLogger(__name__)
FIRST_BUFFER_BYTES = 4 << 20
_MAX_FAILED_CAPTURES = 3

Launch = Callable[[DeviceStep, StepShape], Sequence[Tensor]]
"""Starts all of a step's kernels."""
Feed = Callable[[Tensor, Ints, Ints], None]
"""Copies the last step's sampled tokens, by index, into some rows of this step's tokens."""


@dataclass(slots=True)
class _Graph:
    step: DeviceStep
    results: list[Tensor]
    """Where a replay leaves them."""
    replay: Work | None = None


class GpuProgram:
    """A compiled forward pass, with a CUDA graph for each padded shape.

    `capture_common` captures graphs ahead. Any other is captured when its shape comes a second
    time. A first run has then compiled its kernels, and made every allocation and check that a
    capture cannot hold. See `capture_together` for a program with collectives.
    """

    def __init__(self, gpu: Gpu, launch: Launch, feed: Feed, *, tables: bool) -> None:
        self._gpu, self._launch, self._feed, self._tables = gpu, launch, feed, tables
        self._graphs: dict[StepShape, _Graph] = {}
        self._recorder: GraphRecorder | None = None
        self._captures = True
        self._all_agree: Callable[[bool], bool] | None = None
        # What all graphs read and write. Results in the graphs' own pool would each hold memory
        # for ever, and the replay of another graph could overwrite them.
        self._indices = torch.empty(0, dtype=torch.uint8)
        self._inputs: list[Tensor] = []
        self._results: list[Tensor] = []

    def __call__(self, batch: Batch) -> Sequence[Tensor]:
        with self._gpu.working():
            own, shape = self._shapes(batch)
            if shape is None:
                return self._launch(self._own_step(batch, own), own)
            results = self._run_padded(self._shared_step(batch, shape), shape)
            return [
                rows[: own.rows if len(rows) == shape.rows else own.outputs] for rows in results
            ]

    def padded_size(self, batch: Batch) -> tuple[int, int]:
        """The rows and outputs that the kernels see."""
        own, shape = self._shapes(batch)
        return (shape or own).rows, (shape or own).outputs

    def has_graph(self, batch: Batch) -> bool:
        """Whether a graph for this step is captured already."""
        shape = self._shapes(batch)[1]
        return shape in self._graphs and self._graphs[shape].replay is not None

    def capture_together(self, all_agree: Callable[[bool], bool]) -> None:
        """NCCL needs the ranks of a collective to replay one capture of it, or all to launch it.

        So from now on only `capture` and `capture_common` capture, which every rank calls alike,
        and a graph is kept only if `all_agree` that they have it.
        """
        self._all_agree = all_agree

    def capture(self, batch: Batch) -> None:
        """Captures the graph of a step that has just run, if it is small enough to have one."""
        if shape := self._shapes(batch)[1]:
            with self._gpu.working():
                self._capture(shape)

    def capture_common(self, example: Batch, *, rows: int, outputs: int, pages: int) -> None:
        """Captures the usual steps of up to so many rows and outputs, and `pages` in a table.

        `example` has one token, and runs padded to each shape, so its pages and slot are written.
        """
        shapes = common_shapes(
            rows=rows,
            outputs=outputs,
            groups=self._shapes(example)[0].groups,
            longest_table=pages if self._tables else None,
        )
        with self._gpu.working():
            for shape in shapes:
                if shape not in self._graphs:
                    self._run_first(self._shared_step(example, shape), shape)
            # A capture cannot take the memory that torch keeps from those runs.
            self._gpu.release()
            # Largest first, so that the smaller graphs fit in its memory.
            for shape in shapes:
                self._capture(shape)

    def _shapes(self, batch: Batch) -> tuple[StepShape, StepShape | None]:
        """The step's own, and that of its graph if it has one."""
        own = own_shape(batch, tables=self._tables)
        has_images = len(batch.image_rows) or len(batch.visible_ends)
        # A larger buffer would cost the graphs for good. All but the page tables fit in a quarter.
        outgrows = self._all_agree and batch.pages.nbytes > FIRST_BUFFER_BYTES * 3 // 4
        return own, None if has_images or outgrows else graph_shape(own)

    def _own_step(self, batch: Batch, shape: StepShape) -> DeviceStep:
        arrays: dict[str, Array] = dict(padded(batch, shape))
        if len(batch.visible_ends):
            arrays["visible_ends"] = batch.visible_ends
        if len(batch.image_rows):
            arrays["image_sources"] = np.full(shape.rows, NO_IMAGE, np.int32)
            arrays["image_sources"][batch.image_rows] = np.arange(len(batch.image_rows))
            arrays["image_embeddings"] = batch.image_embeddings
        step = self._send(batch, arrays, shape)
        return replace(step, inputs=tuple(map(self._on_gpu, batch.inputs)))

    def _shared_step(self, batch: Batch, shape: StepShape) -> DeviceStep:
        arrays = padded(batch, shape)
        offsets = offsets_of(list(arrays.values()))
        if offsets[-1] > len(self._indices):
            self._graphs, self._recorder = {}, None
            size = max(4 * offsets[-1], FIRST_BUFFER_BYTES)
            self._indices = torch.zeros(size, dtype=torch.uint8, device=self._gpu.device)
        step = self._send(batch, arrays, shape, self._indices)
        inputs = [self._on_gpu(values) for values in batch.inputs]
        self._inputs = self._inputs or self._buffers_like(inputs)
        for buffer, values in zip(self._inputs, inputs, strict=True):
            buffer[: len(values)] = values
        return replace(
            step,
            # A later step of this shape may have more pages.
            pages=self._indices[offsets[-2] :].view(torch.int32),
            inputs=tuple(buffer[: shape.rows] for buffer in self._inputs),
        )

    def _send(
        self, batch: Batch, arrays: dict[str, Array], shape: StepShape, memory: Tensor | None = None
    ) -> DeviceStep:
        sent = dict(zip(arrays, self._gpu.send(list(arrays.values()), memory), strict=True))
        if len(batch.fed_rows):
            self._feed(sent["tokens"], batch.fed_rows, batch.fed_samples)
        return DeviceStep(groups=shape.groups, inputs=(), **sent)

    def _on_gpu(self, values: Array | Tensor) -> Tensor:
        if isinstance(values, Tensor):
            return values.to(self._gpu.device).contiguous()
        return self._gpu.send([values])[0]

    def _buffers_like(self, examples: Sequence[Tensor]) -> list[Tensor]:
        return [example.new_zeros(GRAPH_ROWS[-1], example.shape[1]) for example in examples]

    def _run_padded(self, step: DeviceStep, shape: StepShape) -> Sequence[Tensor]:
        if (graph := self._graphs.get(shape)) is None:
            return self._run_first(step, shape)
        if not self._all_agree:
            self._capture(shape)
        if graph.replay is None:
            return self._launch(step, shape)
        graph.replay()
        self._gpu.replays += 1
        return graph.results

    def _run_first(self, step: DeviceStep, shape: StepShape) -> Sequence[Tensor]:
        results = self._launch(step, shape)
        self._results = self._results or self._buffers_like(results)
        kept = [rows[: len(result)] for rows, result in zip(self._results, results, strict=True)]
        self._graphs[shape] = _Graph(step, kept)
        return results

    def _capture(self, shape: StepShape) -> None:
        """Does nothing if the shape is captured already, or captures have been given up."""
        graph, gpu, launch = self._graphs[shape], self._gpu, self._launch
        if graph.replay or not self._captures:
            return
        step, kept = graph.step, graph.results

        def work() -> None:
            for buffer, result in zip(kept, launch(step, shape), strict=True):
                buffer.copy_(result)

        self._recorder = self._recorder or gpu.recorder()
        replay, cause, full = None, "it failed on another rank", False
        gpu.capturing = True
        try:
            replay = self._recorder(work)
        except RuntimeError as error:
            # Nothing has run. If the GPU is at fault, the launch that follows will say so.
            cause, full = str(error), isinstance(error, torch.OutOfMemoryError)
        finally:
            gpu.capturing = False
        if self._all_agree and not self._all_agree(replay is not None):
            # Every rank gives up here, whatever its own cause.
            replay, full = None, False
        if replay:
            graph.replay = replay
            gpu.captures += 1
            return
        gpu.failed_captures += 1
        self._recorder = None
        self._captures = full and gpu.failed_captures < _MAX_FAILED_CAPTURES
        course = "trying again later" if self._captures else "capturing no more"
        _log.warning("A CUDA graph's capture failed; %s: %s", course, cause)
        # A capture cannot take the memory that torch keeps from earlier work, such as an image.
        gpu.release()
