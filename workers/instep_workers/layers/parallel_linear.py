"""The matrices at which the ranks that divide a layer meet again. One rank alone meets nobody."""

from collections.abc import Sequence
from functools import partial

import torch

from instep_kernels.handles import Act
from instep_kernels.ops import Ops
from instep_workers.layers.weight_loader import WeightLoader
from instep_workers.parallel.share import Cut, Share, even_run


def add_up(ops: Ops, share: Share, x: Act | None, width: int) -> Act:
    """The sum of every rank's `x`. A rank that has nothing to add gives None."""
    if (peers := share.peers) is None:
        return x
    if x is not None:
        return ops.communicate(x, width, peers.add_up)

    def add_nothing(rows: torch.Tensor) -> torch.Tensor:
        return peers.add_up(rows.new_zeros(len(rows), width))

    return ops.communicate(None, width, add_nothing)


class RowParallelLinear:
    """A layer's last matrix. Each rank multiplies its own columns, and the products add up."""

    def __init__(self, parts: WeightLoader, name: str, outputs: int, inputs: int, own: Cut) -> None:
        self._share, self._outputs = parts.share, outputs
        self._width = sum(map(len, own))
        # Quantised rows can be cut only between blocks. Zeros meet the weights of other ranks.
        columns, self._pieces = _cover(own, parts.block_size(f"{name}.weight"), inputs)
        self._matrix = parts.only_if(self._width > 0).matrix(
            name, outputs, inputs, columns=columns, with_bias=0 in own[0]
        )

    def __call__(self, ops: Ops, x: Act | None) -> Act:
        product = None if x is None else ops.linear(self._padded(ops, x), self._matrix)
        return add_up(ops, self._share, product, self._outputs)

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


def _cover(own: Cut, block: int, total: int) -> tuple[Cut, Sequence[tuple[int, bool]]]:
    """The whole blocks around `own`, and then their runs: a width, and whether it is of `own`."""
    columns: list[range] = []
    pieces: list[tuple[int, bool]] = []
    reached = covered = 0
    for run in filter(None, own):
        start = max(run.start - run.start % block, covered)
        pieces.append((covered - reached + run.start - start, False))
        pieces.append((len(run), True))
        reached, covered = run.stop, min(run.stop + -run.stop % block, total)
        columns.append(range(start, covered))
    pieces.append((covered - reached, False))
    return [run for run in columns if run], [piece for piece in pieces if piece[0]]


class VocabParallelEmbedding:
    """A row for each token, of which each rank keeps a run."""

    def __init__(self, parts: WeightLoader, name: str, tokens: int, width: int) -> None:
        self._share = share = parts.share
        self._own, self._width = share.heads(tokens, "tokens"), width
        self._counts = [len(even_run(tokens, share.parts, part)) for part in range(share.parts)]
        self._matrix = parts.matrix(name, tokens, width, rows=[self._own])

    def look_up(self, ops: Ops) -> Act:
        first = self._own.start if self._share.peers else None
        return add_up(ops, self._share, ops.embed(self._matrix, first), self._width)

    def score(self, ops: Ops, x: Act) -> Act:
        """The product of `x` with every token's row."""
        own = ops.linear(x, self._matrix)
        if (peers := self._share.peers) is None:
            return own
        return ops.communicate(own, sum(self._counts), partial(peers.join, self._counts))
