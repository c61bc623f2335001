"""What a position table holds at each position: a token id, or part of an image."""

from instep_core.messages import ImageSpan
from instep_core.prefixes import image_item, make_items

__all__ = ["image_item", "is_token", "make_items", "positions_of"]


def is_token(item: int) -> bool:
    return item >= 0


def positions_of(image: ImageSpan) -> range:
    return range(image.start, image.start + image.length)
