"""Names for the beginnings of a prompt, which a router and a worker work out alike.

They only steer requests. The prefix cache compares the items themselves, so two prefixes with one
name cost time and nothing else.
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


def salt_name(cache_salt: str) -> int:
    """The name of the empty prefix."""
    return int.from_bytes(hashlib.sha256(cache_salt.encode(errors="surrogatepass")).digest())


def longer_name(name: int, block: tuple[int, ...]) -> int:
    # Unlike a string's, the hash of integers is the same in every process.
    return hash((name, block))


def is_reported_length(blocks: int) -> bool:
    """Whether workers list prefixes of this many blocks. Long ones are listed more sparsely."""
    return blocks > 0 and blocks % (1 if blocks <= 4 else 4 if blocks <= 64 else 16) == 0


def prefix_hashes(
    tokens: Iterable[int], images: Sequence[ImageSpan], cache_salt: str
) -> list[tuple[int, int]]:
    """The length and the name of each prefix that a worker could list, shortest first."""
    items = tuple(make_items(tokens, images))
    name = salt_name(cache_salt)
    found = []
    for end in range(BLOCK_ITEMS, len(items) + 1, BLOCK_ITEMS):
        name = longer_name(name, items[end - BLOCK_ITEMS : end])
        if is_reported_length(end // BLOCK_ITEMS):
            found.append((end, name))
    return found
