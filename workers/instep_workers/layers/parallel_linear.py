"""Tensor-parallel linear and embedding layers.

Ranks divide a layer's outputs and never a sum, so their number changes no bit. With one rank the
layers skip their collectives.
"""

import torch

from instep_kernels.collectives import AllGather, overlay
from instep_kernels.handles import Act
from instep_kernels.ops import Ops
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.sharding.shard import widened


def gathered(ops: Ops, x: Act, gather: AllGather | None) -> Act:
    """The whole of `x`. Without a gather, this rank has it already."""
    return ops.all_gather(x, gather) if gather else x


class GatheredLinear:
    """The linear layer after a sharded one: gathers its input, computes this rank's outputs, and
    gathers those. It stands where other engines have a row-parallel layer and an all-reduce."""

    def __init__(
        self,
        loader: WeightLoader,
        name: str,
        outputs: int,
        inputs: int,
        gather_inputs: AllGather | None,
    ) -> None:
        self._matrix = loader.matrix(name, outputs, inputs, rows=[loader.shard.split(outputs)])
        self._gather_inputs, self._gather_outputs = gather_inputs, loader.shard.gather(outputs)

    def __call__(self, ops: Ops, x: Act) -> Act:
        if self._gather_inputs:
            x = ops.all_gather(x, self._gather_inputs, self._matrix)
        return gathered(ops, ops.linear(x, self._matrix), self._gather_outputs)


class ColumnParallelEmbedding:
    """An embedding that is only looked up, sharded by columns in whole quantisation blocks."""

    def __init__(self, loader: WeightLoader, name: str, tokens: int, width: int) -> None:
        block = loader.block_size(f"{name}.weight")
        block = width if width % block else block
        own = widened(loader.shard.split(width // block), block)
        self._matrix = loader.matrix(name, tokens, width, columns=[own], lookup=True)
        self._gather = loader.shard.gather(width // block, block)

    def look_up(self, ops: Ops) -> Act:
        return gathered(ops, ops.embed(self._matrix), self._gather)


class VocabParallelEmbedding:
    """An LM head, sharded by token id. A model that ties its embeddings also looks tokens up."""

    def __init__(self, loader: WeightLoader, name: str, tokens: int, width: int) -> None:
        self._own, self._width = loader.shard.split(tokens), width
        self._matrix = loader.matrix(name, tokens, width, rows=[self._own])
        self._gather = loader.shard.gather(tokens)

    def look_up(self, ops: Ops) -> Act:
        if (gather := self._gather) is None:
            return ops.embed(self._matrix)

        def from_owners(own: torch.Tensor) -> torch.Tensor:
            return overlay(gather.exchange(own))

        return ops.communicate(ops.embed(self._matrix, self._own.start), self._width, from_owners)

    def logits(self, ops: Ops, x: Act) -> Act:
        """`x` times every token's row, gathered from all ranks."""
        return gathered(ops, ops.linear(x, self._matrix), self._gather)
