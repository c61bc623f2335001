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
from instep_kernels.gpu.padding import GRAPH_ROWS, StepShape, graph_shape, own_shape, padded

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
    lengths: list[int]
    """Of its results."""
    replay: Work | None = None


class GpuProgram:
    """A compiled forward pass, with a CUDA graph for each padded shape.

    A graph is captured when its shape comes a second time. The first run has then compiled its
    kernels, and made every allocation and check that a capture cannot hold.
    """

    def __init__(self, gpu: Gpu, launch: Launch, feed: Feed, *, tables: bool) -> None:
        self._gpu, self._launch, self._feed, self._tables = gpu, launch, feed, tables
        self._graphs: dict[StepShape, _Graph] = {}
        self._recorder: GraphRecorder | None = None
        self._captures = True
        # What all graphs read and write. Results in the graphs' own pool would each hold memory
        # for ever, and the replay of another graph could overwrite them.
        self._indices = torch.empty(0, dtype=torch.uint8)
        self._inputs: list[Tensor] = []
        self._results: list[Tensor] = []

    def __call__(self, batch: Batch) -> Sequence[Tensor]:
        with self._gpu.working():
            own = own_shape(batch, tables=self._tables)
            has_images = len(batch.image_rows) or len(batch.visible_ends)
            shape = None if has_images else graph_shape(own)
            if shape is None:
                return self._launch(self._own_step(batch, own), own)
            results = self._run_padded(self._shared_step(batch, shape), shape)
            return [
                rows[: own.rows if len(rows) == shape.rows else own.outputs] for rows in results
            ]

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
        if not self._captures:
            # Still padded, since the other ranks of a worker may be replaying their graphs.
            return self._launch(step, shape)
        graph = self._graphs.get(shape)
        if graph is None:
            results = self._launch(step, shape)
            self._graphs[shape] = _Graph(step, [len(result) for result in results])
            self._results = self._results or self._buffers_like(results)
            return results
        kept = [rows[:length] for rows, length in zip(self._results, graph.lengths, strict=True)]
        graph.replay = graph.replay or self._capture(graph.step, shape, kept)
        if graph.replay is None:
            return self._launch(step, shape)
        graph.replay()
        self._gpu.replays += 1
        return kept

    def _capture(self, step: DeviceStep, shape: StepShape, kept: Sequence[Tensor]) -> Work | None:
        launch = self._launch

        def work() -> None:
            for buffer, result in zip(kept, launch(step, shape), strict=True):
                buffer.copy_(result)

        self._recorder = self._recorder or self._gpu.recorder()
        try:
            return self._recorder(work)
        except RuntimeError as error:
            # Nothing has run. If the GPU is at fault, the launch that follows will say so.
            self._gpu.failed_captures += 1
            self._graphs, self._recorder = {}, None
            full = isinstance(error, torch.OutOfMemoryError)
            self._captures = full and self._gpu.failed_captures < _MAX_FAILED_CAPTURES
            course = "Starting again with" if self._captures else "Going on without"
            _log.warning("%s CUDA graphs, since a capture failed: %s", course, str(error))
        # A capture cannot take the memory that torch keeps from earlier work, such as an image.
        self._gpu.release()
        return None
