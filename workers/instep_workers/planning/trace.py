"""Runs one rank's steps on meta tensors, and counts what they take."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from instep_core.checkpoint.model_files import ModelFiles
from instep_core.config import EngineConfig
from instep_core.runtime.garbage import no_collection
from instep_kernels.cache_layers import CacheLayer
from instep_workers.kv_cache.layout import CacheLayout
from instep_workers.kv_cache.profile_run import USUAL_OUTPUTS, ProfileRun, profiled_outputs
from instep_workers.planning.gpus import GpuSpec
from instep_workers.planning.meta_backend import GRAPH_ROWS, MetaBackend, redirected
from instep_workers.planning.meta_weights import build_on_meta
from instep_workers.planning.meter import Meter
from instep_workers.sharding.shard import Shard, TensorParallelGroup


@dataclass(frozen=True, slots=True, kw_only=True)
class StepCounts:
    step_bytes: int
    """The most that the largest step holds at once."""
    graph_bytes: int
    """What CUDA graphs hold beside it: their buffers, and the largest step that is captured."""
    spare_bytes: int
    """On several ranks, the buffer for the transfers of a step that fails: the largest of them."""
    exchanged_bytes: int
    """Received from other ranks during the largest step."""
    decode_launches: int
    """Kernels and collectives in the forward pass for one stream's token."""


class MetaRank:
    """One rank's shard of a model."""

    def __init__(self, files: ModelFiles, config: EngineConfig, gpu: GpuSpec, rank: int) -> None:
        self._config, self._meter, self._backend = config, Meter(), MetaBackend(gpu)
        shard = Shard.of(config, rank)
        self._last = shard.last
        if shard.tp_size > 1:
            shard = replace(shard, tp_group=_MetaGroup(shard.tp_size, self._meter))
        self.model, state = build_on_meta(files, config, shard, self._backend)
        self.cache_layers: Sequence[CacheLayer] = state.cache_layers
        self.weight_bytes = self._backend.weight_bytes

    def trace(self, layout: CacheLayout) -> StepCounts:
        meter, largest = self._meter, self._config.largest_step
        width = self.model.input_width(())
        run = ProfileRun(
            forward=self.model.forward,
            layout=layout,
            rows=largest,
            outputs=profiled_outputs(self._config),
            input_widths=[width] if width else [],
        )
        program = self._backend.compile(run.forward, run.scratch_cache(self._backend))

        def step(rows: int, outputs: int = run.outputs) -> int:
            meter.reset()
            before = meter.live_bytes
            result = program(replace(run, outputs=outputs).batch(1, rows))[0]
            if width:
                meter.count_launch(received_bytes=4 * rows * width)
            meter.count_transfer(max(4 * rows * width, 0 if self._last else result.nbytes))
            return meter.peak_bytes - before

        # A tensor in a reference cycle counts as alive, so that the counts are the same every time.
        with meter, redirected(lambda launch: meter.count_launch()), no_collection():
            # The first step also makes the tables and buffers that later ones share.
            step(1)
            step(1)
            launches = meter.launches
            graph_bytes = meter.live_bytes + step(min(GRAPH_ROWS[-1], largest))
            step_bytes = step(largest)
            exchanged_bytes = meter.received_bytes
            if min(run.outputs, largest) > USUAL_OUTPUTS:
                step(largest, USUAL_OUTPUTS)
        return StepCounts(
            step_bytes=step_bytes,
            graph_bytes=graph_bytes,
            spare_bytes=meter.largest_transfer,
            exchanged_bytes=exchanged_bytes,
            decode_launches=launches,
        )


class _MetaGroup(TensorParallelGroup):
    def __init__(self, size: int, meter: Meter) -> None:
        self._size, self._meter = size, meter

    def all_gather(self, x: Tensor) -> Tensor:
        if x.numel():
            self._meter.count_launch(received_bytes=(self._size - 1) * x.contiguous().nbytes)
            self._meter.count_transfer(self._size * x.nbytes)
        return x.new_empty(self._size, *x.shape)
