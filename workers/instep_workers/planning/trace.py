"""Runs one rank's steps on meta tensors, and counts what they take."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from instep_core.checkpoint.draft_files import DraftFiles
from instep_core.checkpoint.model_files import ModelFiles
from instep_core.config import EngineConfig
from instep_core.runtime.garbage import no_collection
from instep_kernels.cache_layers import CacheLayer
from instep_workers.kv_cache.layout import CacheLayout
from instep_workers.kv_cache.profile_run import USUAL_OUTPUTS, ProfileRun, profiled_outputs
from instep_workers.loading.load import LoadedModel
from instep_workers.planning.gpus import GpuSpec
from instep_workers.planning.meta_backend import GRAPH_ROWS, MetaBackend, redirected
from instep_workers.planning.meta_drafter import drafter_on_meta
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
    """One rank's shard of a model, with what it holds of a drafter."""

    def __init__(
        self,
        files: ModelFiles,
        config: EngineConfig,
        gpu: GpuSpec,
        rank: int,
        draft: DraftFiles | None = None,
    ) -> None:
        """With a number for `gpu_layers`, it is the GPU's side of the model."""
        self._config, self._meter, self._backend = config, Meter(), MetaBackend(gpu)
        split = config.gpu_layers
        shard = Shard.sides(split)[1] if isinstance(split, int) else Shard.of(config, rank)
        shard = replace(shard, drafter=draft.kind if draft else None)
        if shard.tp_size > 1:
            shard = replace(shard, tp_group=_MetaGroup(shard.tp_size, self._meter))
        self.model, state = build_on_meta(files, config, shard, self._backend)
        self.together = state.together
        self.weight_bytes = self._backend.weight_bytes
        loaded = LoadedModel(self.model, state.cache_layers, {}, files)
        self.drafter = drafter_on_meta(draft, config, loaded, self._backend) if draft else None
        self.drafter_weight_bytes = self._backend.weight_bytes - self.weight_bytes
        self.cache_layers: Sequence[CacheLayer] = [
            *state.cache_layers,
            *(self.drafter.cache_layers if self.drafter else ()),
        ]

    def trace(self, layout: CacheLayout, taps: Collection[int] = ()) -> StepCounts:
        """`taps` are those of the drafter, on whichever rank it is."""
        width, follow = self.model.input_width(taps), self.drafter.follow if self.drafter else None
        run = ProfileRun(
            forward=partial(self.model.forward, follow=follow, taps=taps),
            layout=layout,
            rows=self._config.largest_step,
            outputs=profiled_outputs(self._config),
            input_widths=[width] if width else [],
        )
        return self._trace(run, width if self._config.ranks > 1 else 0)

    def drafter_bytes(self, layout: CacheLayout) -> int:
        """Its weights, and the steps and graphs of each of its programs."""
        runs = self.drafter.profile_runs(layout, self._config) if self.drafter else ()
        steps = (counts.step_bytes + counts.graph_bytes for counts in map(self._trace, runs))
        return self.drafter_weight_bytes + sum(steps)

    def image_bytes(self) -> int:
        """The most that encoding an image of the usual size holds at once. For rank 0."""
        if not (vision := self.model.vision):
            return 0
        with self._counting() as held_before:
            vision.encode(vision.example)
            return self._meter.peak_bytes - held_before

    @contextmanager
    def _counting(self) -> Iterator[int]:
        meter = self._meter
        # A tensor in a reference cycle counts as alive, so that the counts are the same every time.
        with meter, redirected(lambda launch: meter.count_launch()), no_collection():
            meter.reset()
            yield meter.live_bytes

    def _trace(self, run: ProfileRun, received_width: int = 0) -> StepCounts:
        meter, largest, last = self._meter, run.rows, self.model.shard.last
        program = self._backend.compile(run.forward, run.scratch_cache(self._backend))

        def step(rows: int, outputs: int = run.outputs) -> int:
            meter.reset()
            before, received = meter.live_bytes, 4 * rows * received_width
            result = program(replace(run, outputs=outputs).batch(1, rows))[0]
            if received:
                meter.count_launch(received_bytes=received)
            meter.count_transfer(max(received, 0 if last else result.nbytes))
            return meter.peak_bytes - before

        with self._counting() as held_before:
            # The first step also makes the tables and buffers that later ones share.
            step(1)
            step(1)
            launches = meter.launches
            graph_bytes = meter.live_bytes - held_before + step(min(GRAPH_ROWS[-1], largest))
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
