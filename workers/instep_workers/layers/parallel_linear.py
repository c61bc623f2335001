"""Tensor-parallel linear and embedding layers. With one rank they skip the collective."""

from collections.abc import Sequence
from functools import partial

import torch

from instep_kernels.handles import Act
from instep_kernels.ops import Ops
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.sharding.shard import Ranges, Shard, even_split


def all_reduce(ops: Ops, shard: Shard, x: Act | None, width: int) -> Act:
    """The sum of every rank's `x`. A rank that has nothing to add gives None."""
    if (group := shard.tp_group) is None:
        return x
    if x is not None:
        return ops.communicate(x, width, group.all_reduce)

    def add_zeros(rows: torch.Tensor) -> torch.Tensor:
        return group.all_reduce(rows.new_zeros(len(rows), width))

    return ops.communicate(None, width, add_zeros)


class RowParallelLinear:
    """A linear layer sharded by input, whose partial sums are all-reduced."""

    def __init__(
        self, loader: WeightLoader, name: str, outputs: int, inputs: int, own: Ranges
    ) -> None:
        self._shard, self._outputs = loader.shard, outputs
        self._width = sum(map(len, own))
        # Quantised rows can be cut only between blocks. Other ranks' columns get zero inputs.
        columns, self._pieces = _cover(own, loader.block_size(f"{name}.weight"), inputs)
        self._matrix = loader.only_if(self._width > 0).matrix(
            name, outputs, inputs, columns=columns, with_bias=0 in own[0]
        )

    def __call__(self, ops: Ops, x: Act | None) -> Act:
        partial_sum = None if x is None else ops.linear(self._padded(ops, x), self._matrix)
        return all_reduce(ops, self._shard, partial_sum, self._outputs)

    def _padded(self, ops: Ops, x: Act) -> Act:
        if all(own for _, own in self._pieces):
            return x
        zeros, pieces, taken = ops.scale(x, 0.0), [], 0
        for width, own in self._pieces:
            if own:
                pieces.append(ops.columns(x, taken, width))
                taken += width
            else:
                counts = (min(left, self._width) for left in range(width, 0, -self._width))
                pieces += (ops.columns(zeros, 0, count) for count in counts)
        return ops.concat(*pieces)


def _cover(own: Ranges, block: int, total: int) -> tuple[Ranges, Sequence[tuple[int, bool]]]:
    """`own` widened to whole quantisation blocks, and its pieces as (width, whether it is own)."""
    columns: list[range] = []
    pieces: list[tuple[int, bool]] = []
    reached = covered = 0
    for part in filter(None, own):
        start = max(part.start - part.start % block, covered)
        pieces.append((covered - reached + part.start - start, False))
        pieces.append((len(part), True))
        reached, covered = part.stop, min(part.stop + -part.stop % block, total)
        columns.append(range(start, covered))
    pieces.append((covered - reached, False))
    return [part for part in columns if part], [piece for piece in pieces if piece[0]]


class VocabParallelEmbedding:
    """An embedding or LM head, sharded by token id."""

    def __init__(self, loader: WeightLoader, name: str, tokens: int, width: int) -> None:
        self._shard = shard = loader.shard
        self._own, self._width = shard.heads(tokens, "tokens"), width
        self._counts = [
            len(even_split(tokens, shard.tp_size, rank)) for rank in range(shard.tp_size)
        ]
        self._matrix = loader.matrix(name, tokens, width, rows=[self._own])

    def look_up(self, ops: Ops) -> Act:
        first = self._own.start if self._shard.tp_group else None
        return all_reduce(ops, self._shard, ops.embed(self._matrix, first), self._width)

    def logits(self, ops: Ops, x: Act) -> Act:
        """`x` times every token's row, gathered from all ranks."""
        own = ops.linear(x, self._matrix)
        if (group := self._shard.tp_group) is None:
            return own
        return ops.communicate(own, sum(self._counts), partial(group.all_gather, self._counts))
