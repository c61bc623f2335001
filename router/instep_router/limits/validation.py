"""Small checks whose refusals name the field, what was found and what was expected."""

import difflib
from collections.abc import Iterable, Sequence

from instep_core.errors import InvalidRequestError, RequestTooLargeError, quote
from instep_router.config import MAX_BYTES_BESIDE_IMAGES

_LONGEST_NAME = 60


def suggest(name: str, known: Iterable[str]) -> str:
    matches = difflib.get_close_matches(name[:_LONGEST_NAME].lower(), list(known), 1, 0.75)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def check_range(field: str, value: float | None, low: float, high: float) -> None:
    # Written so that NaN, which compares false with everything, is refused.
    if value is not None and not low <= value <= high:
        raise InvalidRequestError(
            f"{field} is {quote(value)}; expected a value from {low} to {high}.", field
        )


def check_count(field: str, count: int, limit: int, unit: str = "items") -> None:
    if count > limit:
        raise InvalidRequestError(f"{field} has {count} {unit}; the limit is {limit}.", field)


def too_much_beside_images(size: int) -> RequestTooLargeError:
    return RequestTooLargeError(
        f"The request has {size} bytes apart from its images; the limit is "
        f"{MAX_BYTES_BESIDE_IMAGES}. Send less at once."
    )


def check_token_ids(field: str, tokens: Sequence[int], vocab_size: int) -> None:
    if tokens and (min(tokens) < 0 or max(tokens) >= vocab_size):
        wrong = next(token for token in tokens if not 0 <= token < vocab_size)
        raise InvalidRequestError(
            f"{field} has the token id {quote(wrong)}, which is outside the vocabulary of "
            f"{vocab_size} tokens; expected ids from 0 to {vocab_size - 1}.",
            field,
        )


def check_text(field: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(
            f"{field} has the lone surrogate {text[error.start]!a} at character {error.start}; "
            "expected valid Unicode. Was the text cut in the middle of a character?",
            field,
        ) from None
