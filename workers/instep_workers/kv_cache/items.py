"""What a position table holds at each position: a token id, or part of an image."""

from instep_core.messages import ImageSpan


def is_token(item: int) -> bool:
    return item >= 0


def positions_of(image: ImageSpan) -> range:
    return range(image.start, image.start + image.length)
