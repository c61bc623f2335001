"""Blocks, the runs of pages that travel together, and their names."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from instep_kernels.cache_layers import PAGE_TOKENS
from instep_workers.kv_cache.prefix_tree import Key
from instep_workers.kv_cache.storage import first_live_page, pages_for

BLOCK_PAGES = 4
BLOCK_TOKENS = BLOCK_PAGES * PAGE_TOKENS
STATE = -1
"""The part that is a recurrent snapshot. The others index `BlockFormat.parts`."""


class Block(NamedTuple):
    """One part of the cache for the items from a multiple of `BLOCK_TOKENS` up to `end`."""

    part: int
    end: int
    first_page: int = 0
    """The first of the sequence's pages that is wanted. Earlier ones lie behind a window."""

    @property
    def start(self) -> int:
        return block_start(self.end)

    @property
    def pages(self) -> range:
        return range(max(self.first_page, self.start // PAGE_TOKENS), pages_for(self.end))


def block_start(end: int) -> int:
    return (end - 1) // BLOCK_TOKENS * BLOCK_TOKENS


@dataclass(frozen=True, slots=True)
class Part:
    """All layers with one window, which travel together whatever groups a worker cuts them into."""

    window: int | None
    groups: tuple[int, ...]
    page_bytes: int
    positions: bytes = field(default=b"", repr=False)
    """For each byte of a page, the position whose token writes it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class BlockFormat:
    """What a model's blocks hold."""

    layout_id: str
    """Equal where blocks have the same bytes in the same places, on any layout of ranks."""
    parts: tuple[Part, ...]
    """Full attention first."""
    state_bytes: int = 0
    open_chunks: tuple[range, ...] = ()
    """In a GPU's snapshot, where the rows of each array of an open chunk start."""

    @property
    def token_bytes(self) -> int:
        return sum(part.page_bytes for part in self.parts) // PAGE_TOKENS

    @property
    def largest_bytes(self) -> int:
        """Of any one block."""
        whole = (self.bytes_of(Block(part, BLOCK_TOKENS)) for part in range(len(self.parts)))
        return max([self.state_bytes, *whole])

    @property
    def has_full_attention(self) -> bool:
        return bool(self.parts) and self.parts[0].window is None

    def bytes_of(self, block: Block) -> int:
        if block.part == STATE:
            return self.state_bytes
        return len(block.pages) * self.parts[block.part].page_bytes

    def blocks_for(self, length: int, usable: int) -> Iterator[Block]:
        """Those of `length` items that a sequence needs to go on from `usable` of them.

        The likeliest to be missing come first.
        """
        if self.state_bytes:
            yield Block(STATE, length)
        for index in reversed(range(len(self.parts))):
            yield from part_blocks(index, length, first_live_page(usable, self.parts[index].window))


def part_blocks(part: int, length: int, first_page: int = 0) -> Iterator[Block]:
    """From the last to the first."""
    end = length
    while pages_for(end) > first_page:
        yield Block(part, end, first_page)
        end = block_start(end)


class BlockNames:
    """The keys of one sequence's blocks: SHA-256, chained over its items.

    The chain starts from the scope and the namespace, so no engine, layout or tenant can name
    another's blocks. `items` may grow, but those that have been named must not change.
    """

    def __init__(self, scope: str, namespace: Key, items: Sequence[int]) -> None:
        self._items = items
        # A namespace begins with this process's count of resets, which means nothing elsewhere.
        self._chain = [hashlib.sha256(f"{scope}{namespace[1:]}".encode()).digest()]

    def key(self, block: Block) -> bytes:
        return hashlib.sha256(b"%d:" % block.part + self._digest(block.end)).digest()

    def _digest(self, end: int) -> bytes:
        whole, rest = divmod(end, BLOCK_TOKENS)
        while (known := len(self._chain)) <= whole:
            self._chain.append(self._extend(known - 1, known * BLOCK_TOKENS))
        return self._extend(whole, end) if rest else self._chain[whole]

    def _extend(self, index: int, end: int) -> bytes:
        items = tuple(self._items[index * BLOCK_TOKENS : end])
        return hashlib.sha256(self._chain[index] + b"%d," * len(items) % items).digest()
