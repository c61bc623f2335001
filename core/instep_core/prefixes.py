"""Prefix hashes for cache-aware routing, which a router and a worker compute alike.

They only steer requests. The prefix cache compares the items themselves, so two prefixes with one
hash cost time and nothing else.
"""

import hashlib
from collections.abc import Iterable, Sequence

from instep_core.messages import ImageSpan

BLOCK_ITEMS = 16


def image_item(image: ImageSpan) -> int:
    """Placeholder ids are alike for all images, so their positions hold the content's hash."""
    return -1 - int.from_bytes(image.digest)


def make_items(tokens: Iterable[int], images: Sequence[ImageSpan]) -> list[int]:
    items = list(tokens)
    for image in images:
        items[image.start : image.start + image.length] = [image_item(image)] * image.length
    return items


def cache_scope(cache_salt: str, adapter: str) -> str:
    """What caches go by in place of the salt. No caller's salt can name an adapter's scope."""
    if not adapter and not cache_salt.startswith("\0"):
        return cache_salt
    return f"\0{adapter}\0{cache_salt}"


def salt_hash(cache_salt: str) -> int:
    """The hash of the empty prefix."""
    return int.from_bytes(hashlib.sha256(cache_salt.encode(errors="surrogatepass")).digest())


def extend_hash(prefix_hash: int, block: tuple[int, ...]) -> int:
    # Unlike a string's, the hash of integers is the same in every process.
    return hash((prefix_hash, block))


def is_reported_length(blocks: int) -> bool:
    """Whether KV events report prefixes of this many blocks. Long ones are sparser."""
    return blocks > 0 and blocks % (1 if blocks <= 4 else 4 if blocks <= 64 else 16) == 0


def prefix_hashes(
    tokens: Iterable[int], images: Sequence[ImageSpan], cache_salt: str
) -> list[tuple[int, int]]:
    """The length and the hash of each prefix that a worker could report, shortest first."""
    items = tuple(make_items(tokens, images))
    prefix_hash = salt_hash(cache_salt)
    found = []
    for end in range(BLOCK_ITEMS, len(items) + 1, BLOCK_ITEMS):
        prefix_hash = extend_hash(prefix_hash, items[end - BLOCK_ITEMS : end])
        if is_reported_length(end // BLOCK_ITEMS):
            found.append((end, prefix_hash))
    return found
