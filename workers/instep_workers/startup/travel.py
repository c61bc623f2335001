"""Works out the form in which a worker's pages travel, and joins its ranks' caches into it."""

from dataclasses import dataclass

from instep_kernels.cache_layers import CacheLayer, CacheMemory
from instep_kernels.ops import Backend
from instep_workers.engine.model_runner import Runner
from instep_workers.hardware import devices
from instep_workers.kv_cache.layout import CacheLayout
from instep_workers.kv_transfer.blocks import BlockFormat
from instep_workers.kv_transfer.memory import BlockMemory, LocalMemory, RankMemory
from instep_workers.kv_transfer.strips import RankStrips, placed_arrays, plan_blocks
from instep_workers.parallel.rows import LeaderMemory, RemoteMemory
from instep_workers.parallel.runner import GroupRunner
from instep_workers.sharding.ranks import Ranks
from instep_workers.speculation.drafter import DraftSource
from instep_workers.startup.offload import HostStage


@dataclass(frozen=True, slots=True)
class TravelPlan:
    """The format of a worker's blocks, each rank's place in it, and this rank's own memory."""

    format: BlockFormat
    strips: list[RankStrips]
    row_bytes: list[tuple[int, int]]
    memory: LocalMemory
    host_memory: LocalMemory | None
    """The memory of a split model's layers on the CPU, which count as a second rank."""

    def block_memory(self, runner: Runner) -> BlockMemory:
        """Joins all ranks' memory. Only rank 0 calls it."""
        ranks: list[RankMemory] = [self.memory]
        if self.host_memory:
            ranks.append(self.host_memory)
        if isinstance(runner, GroupRunner):
            leader, others = runner.leader, list(enumerate(self.row_bytes))[1:]
            ranks = [LeaderMemory(self.memory, leader, runner.caught_up)]
            ranks += (RemoteMemory(leader, rank, row_bytes) for rank, row_bytes in others)
        return BlockMemory(self.format, ranks, self.strips, self.memory.host_pages)


def plan_travel(
    layers: list[CacheLayer],
    layout: CacheLayout,
    memory: CacheMemory,
    backend: Backend,
    draft: DraftSource | None,
    ranks: Ranks,
    host: HostStage | None,
) -> TravelPlan:
    """Every rank calls this at once."""
    local = LocalMemory(memory, backend.gpu if devices.on_gpu(backend) else None)
    head = draft if draft and draft.cache_layers else None
    each = ranks.all_gather_object(
        (
            ranks.shard.stage,
            placed_arrays(layers, layout, backend.kind),
            local.row_bytes,
            dict(head.checksums) if head else {},
        )
    )
    host_memory = None
    if host:
        host_memory, held = LocalMemory(host.memory, None), host.layers
        placed = placed_arrays(held.cache_layers, host.layout, held.backend.kind)
        each.append((-1, placed, host_memory.row_bytes, {}))
    stage_of, arrays, row_bytes, checksums = zip(*each, strict=True)
    stages = [
        [rank for rank, own in enumerate(stage_of) if own == stage]
        for stage in sorted(set(stage_of))
    ]
    weights = sorted({entry for some in checksums for entry in some.items()})
    contents = weights, list(head.taps) if head else []
    block_format, strips = plan_blocks(stages, arrays, layout.windows, contents)
    return TravelPlan(block_format, strips, list(row_bytes), local, host_memory)
