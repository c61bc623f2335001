"""What a position table holds at each position: a token id, or part of an image."""

from collections.abc import Iterable, Sequence

from instep_core.messages import ImageSpan


def image_item(image: ImageSpan) -> int:
    """Placeholder ids are alike for all images, so their positions hold the content's hash."""
    return -1 - int.from_bytes(image.digest)


def is_token(item: int) -> bool:
    return item >= 0


def positions_of(image: ImageSpan) -> range:
    return range(image.start, image.start + image.length)


def make_items(tokens: Iterable[int], images: Sequence[ImageSpan]) -> list[int]:
    items = list(tokens)
    for image in images:
        items[image.start : image.start + image.length] = [image_item(image)] * image.length
    return items
