"""Makes the router's errors name fields as an API that is translated to a chat spells them."""

import contextlib
from collections.abc import Callable, Iterator

from instep_core.errors import InvalidRequestError


@contextlib.contextmanager
def renamed_fields(rename: Callable[[str], str]) -> Iterator[None]:
    """`rename` turns a field of the chat, such as `messages[2].content`, into the caller's."""
    try:
        yield
    except InvalidRequestError as error:
        if not error.field:
            raise
        field, message = rename(error.field), str(error)
        # A bare field name in the middle of a message may be an ordinary word, so it stays.
        if message.startswith(error.field) or "[" in error.field:
            message = message.replace(error.field, field, 1)
        raise type(error)(message, field) from None
