"""Adapters travel to a worker in pieces, since one may be larger than Ray's object store."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from instep_core.messages import AdapterContent, LinkClosedError
from instep_core.peers import BlockData

PIECE_BYTES = 8 * 2**20


class Piece(NamedTuple):
    adapter: str
    size: int
    """Of the whole snapshot."""
    start: int
    data: BlockData


def pieces(adapter: str, snapshot: BlockData) -> Iterator[Piece]:
    for start in range(0, len(snapshot), PIECE_BYTES):
        yield Piece(adapter, len(snapshot), start, snapshot[start : start + PIECE_BYTES])


class Assembly(dict[int, BlockData]):
    """The snapshot that is arriving over each link. A link sends one at a time, in order."""

    def add(self, link: int, piece: Piece) -> AdapterContent | None:
        """Returns the whole with its last piece."""
        if not piece.start:
            self[link] = np.empty(piece.size, np.uint8)
        if link not in self:  # It has been given up halfway.
            raise LinkClosedError("The worker has closed this link.")
        end = piece.start + len(piece.data)
        self[link][piece.start : end] = piece.data
        return AdapterContent(piece.adapter, self.pop(link)) if end == piece.size else None
