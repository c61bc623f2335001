"""Which layers a rank holds, and which slice of each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch

from instep_core.checkpoint.draft_files import DraftKind
from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_kernels.collectives import AllGather

Ranges = Sequence[range]
"""Some of a tensor's rows or columns, in rising order."""


class TensorParallelGroup(Protocol):
    """The ranks of one stage. All make each call, and get the same result."""

    def all_gather(self, x: torch.Tensor) -> torch.Tensor:
        """Every rank's `x`, which have one shape and type, as [rank, row, column]."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Shard:
    """One rank's place in the model: its pipeline stage and its tensor-parallel rank."""

    stage: int = 0
    stages: int = 1
    tp_rank: int = 0
    tp_size: int = 1
    """How many ranks divide each layer of the stage."""
    drafter: DraftKind | None = None
    tp_group: TensorParallelGroup | None = None
    """None if the layers are not divided, or will never run."""
    gpu_layers: int | None = None
    """How many layers the last of two stages has, where the first is on the CPU beside it."""

    @classmethod
    def of(cls, config: EngineConfig, rank: int) -> "Shard":
        """Rank 0 schedules and samples, so it is on the last stage, where the logits are."""
        stages, tp_size = config.pipeline_parallel, config.tensor_parallel
        return cls(
            stage=stages - 1 - rank // tp_size,
            stages=stages,
            tp_rank=rank % tp_size,
            tp_size=tp_size,
        )

    @classmethod
    def sides(cls, gpu_layers: int) -> tuple["Shard", "Shard"]:
        """The CPU's stage and the GPU's, of a model that one process splits between them."""
        host = cls(stages=2, gpu_layers=gpu_layers)
        return host, replace(host, stage=1)

    @property
    def first(self) -> bool:
        return self.stage == 0

    @property
    def last(self) -> bool:
        return self.stage == self.stages - 1

    @property
    def leads(self) -> bool:
        """Whether this is rank 0, which schedules and samples."""
        return self.last and self.tp_rank == 0

    @property
    def has_head(self) -> bool:
        """Whether this rank holds a slice of a drafter that reads the model's own layers."""
        return self.last and self.drafter in ("mtp", "eagle3", "assistant")

    def layers(self, count: int, together: int = 1) -> range:
        """This stage's layers. The last `together` stay on the last stage."""
        if self.gpu_layers is not None:
            if not together <= self.gpu_layers < count:
                tied = f", of which the last {together} share keys and values" * (together > 1)
                raise ConfigError(
                    f"--gpu-layers is {self.gpu_layers}, but the model has {count} layers{tied}. "
                    f"Use at least {together}, or {count} for the whole model."
                )
            boundary = count - self.gpu_layers
            return range(boundary, count) if self.last else range(boundary)
        if self.stages > (most := count - together + 1):
            tied = f", of which the last {together} share keys and values" if together > 1 else ""
            raise ConfigError(
                f"--pipeline-parallel is {self.stages}, but the model has {count} layers{tied}. "
                f"Use at most {most}."
            )
        # Earlier stages take the leftover layers, since the last has the logits to compute.
        before = min(even_split(count, self.stages, self.stages - 1).start, count - together)
        return (
            range(before, count) if self.last else even_split(before, self.stages - 1, self.stage)
        )

    def heads(self, count: int, what: str) -> range:
        """This rank's range of `count` heads, or the like. Each rank needs at least one."""
        if self.tp_size > count:
            raise ConfigError(
                f"--tensor-parallel is {self.tp_size}, but a layer has {count} {what}, and each "
                f"rank needs one. Use at most {count}, and --pipeline-parallel for more ranks."
            )
        return even_split(count, self.tp_size, self.tp_rank)

    def attention(self, heads: int, kv_heads: int) -> tuple[range, range]:
        """Query heads, and the key heads that they read. With too few, ranks repeat a key head."""
        if heads % kv_heads:
            raise ConfigError(f"{heads} attention heads cannot share {kv_heads} key heads evenly.")
        self.heads(heads, "attention heads")
        group = heads // kv_heads
        if self.tp_size <= kv_heads:
            keys = even_split(kv_heads, self.tp_size, self.tp_rank)
            return widened(keys, group), keys
        key, ranks = next(
            (key, ranks)
            for key in range(kv_heads)
            if self.tp_rank in (ranks := even_split(self.tp_size, kv_heads, key))
        )
        queries = even_split(group, len(ranks), self.tp_rank - ranks.start)
        return moved(queries, key * group), range(key, key + 1)

    def split(self, count: int) -> range:
        """This rank's range of `count` outputs. Of fewer than there are ranks, each has all."""
        if count < self.tp_size:
            return range(count)
        return even_split(count, self.tp_size, self.tp_rank)

    def gather(self, count: int, size: int = 1, runs: int = 1) -> AllGather | None:
        """Undoes `split` or `heads` of `count` things with `size` columns in each of `runs`."""
        if count < self.tp_size:
            return None
        return self._gather([size * len(peer.split(count)) for peer in self._peers()], runs)

    def gather_attention(self, heads: int, kv_heads: int, size: int) -> AllGather | None:
        """Undoes the split of query heads by `attention`."""
        queries = (peer.attention(heads, kv_heads)[0] for peer in self._peers())
        return self._gather([size * len(own) for own in queries])

    def _peers(self) -> list["Shard"]:
        return [replace(self, tp_rank=rank) for rank in range(self.tp_size)]

    def _gather(self, widths: Sequence[int], runs: int = 1) -> AllGather | None:
        if self.tp_group is None:
            return None
        return AllGather(
            widths=tuple(widths), rank=self.tp_rank, exchange=self.tp_group.all_gather, runs=runs
        )


def even_split(count: int, pieces: int, index: int) -> range:
    """Piece `index` of `range(count)`. Lengths differ by one at most, and longer ones come
    first."""
    length, longer = divmod(count, pieces)
    start = index * length + min(index, longer)
    return range(start, start + length + (index < longer))


def widened(run: range, size: int) -> range:
    """From heads to their columns."""
    return range(run.start * size, run.stop * size)


def moved(run: range, offset: int) -> range:
    return range(run.start + offset, run.stop + offset)
