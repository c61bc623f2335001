"""Which layers a rank holds, and which slice of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from instep_core.checkpoint.draft_files import DraftKind
from instep_core.config import EngineConfig
from instep_core.errors import ConfigError

Cut = Sequence[range]
"""Some of a tensor's rows or columns, in rising order."""


class StagePeers(Protocol):
    """The ranks of one stage. All of them make each call, and all get the same result."""

    def add_up(self, x: torch.Tensor) -> torch.Tensor: ...

    def join(self, widths: Sequence[int], x: torch.Tensor) -> torch.Tensor:
        """Every rank's columns, side by side."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Share:
    stage: int = 0
    stages: int = 1
    part: int = 0
    parts: int = 1
    """How many ranks divide each layer of the stage."""
    drafter: DraftKind | None = None
    peers: StagePeers | None = None
    """None if the share is not divided, or will never run."""

    @classmethod
    def of(cls, config: EngineConfig, rank: int) -> "Share":
        """Rank 0 schedules and samples, so it is on the last stage, where the logits are."""
        stages, parts = config.pipeline_parallel, config.tensor_parallel
        return cls(stage=stages - 1 - rank // parts, stages=stages, part=rank % parts, parts=parts)

    @property
    def first(self) -> bool:
        return self.stage == 0

    @property
    def last(self) -> bool:
        return self.stage == self.stages - 1

    @property
    def leads(self) -> bool:
        return self.last and self.part == 0

    @property
    def has_head(self) -> bool:
        """Whether this rank holds a slice of a drafter that reads the model's own layers."""
        return self.last and self.drafter in ("mtp", "eagle3", "assistant")

    def layers(self, count: int, together: int = 1) -> range:
        """The last `together` layers stay on the last stage."""
        if self.stages > (most := count - together + 1):
            tied = f", of which the last {together} share keys and values" if together > 1 else ""
            raise ConfigError(
                f"--pipeline-parallel is {self.stages}, but the model has {count} layers{tied}. "
                f"Use at most {most}."
            )
        # Earlier stages take the odd layers, since the last has the logits to compute.
        before = min(even_run(count, self.stages, self.stages - 1).start, count - together)
        return range(before, count) if self.last else even_run(before, self.stages - 1, self.stage)

    def heads(self, count: int, what: str) -> range:
        """This rank's run of things that every rank needs one of."""
        if self.parts > count:
            raise ConfigError(
                f"--tensor-parallel is {self.parts}, but a layer has {count} {what}, and each "
                f"rank needs one. Use at most {count}, and --pipeline-parallel for more ranks."
            )
        return even_run(count, self.parts, self.part)

    def attention(self, heads: int, kv_heads: int) -> tuple[range, range]:
        """Query heads, and the key heads that they read. With too few, ranks repeat a key head."""
        if heads % kv_heads:
            raise ConfigError(f"{heads} attention heads cannot share {kv_heads} key heads evenly.")
        self.heads(heads, "attention heads")
        group = heads // kv_heads
        if self.parts <= kv_heads:
            keys = even_run(kv_heads, self.parts, self.part)
            return widened(keys, group), keys
        key, ranks = next(
            (key, ranks)
            for key in range(kv_heads)
            if self.part in (ranks := even_run(self.parts, kv_heads, key))
        )
        queries = even_run(group, len(ranks), self.part - ranks.start)
        return moved(queries, key * group), range(key, key + 1)

    def blocks(self, width: int, block: int, turn: int = 0) -> range:
        """Columns in whole blocks, perhaps none. `turn` passes the odd blocks around the ranks."""
        own = widened(
            even_run(-(-width // block), self.parts, (self.part + turn) % self.parts), block
        )
        return range(min(own.start, width), min(own.stop, width))


def even_run(count: int, pieces: int, index: int) -> range:
    """One of some runs whose lengths differ by one at most. The longer ones come first."""
    length, longer = divmod(count, pieces)
    start = index * length + min(index, longer)
    return range(start, start + length + (index < longer))


def widened(run: range, size: int) -> range:
    """From heads to their columns."""
    return range(run.start * size, run.stop * size)


def moved(run: range, offset: int) -> range:
    return range(run.start + offset, run.stop + offset)
