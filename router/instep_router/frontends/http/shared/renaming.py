"""Makes the router's errors name fields as an API that was translated to a chat names them."""

import contextlib
from collections.abc import Iterator, Mapping

from instep_core.errors import InvalidRequestError


@contextlib.contextmanager
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """`names` maps the router's paths, such as `messages[3]`, to the caller's.

    A path stands for all that lies under it, and the longest that fits is used.
    """
    try:
        yield
    except InvalidRequestError as error:
        field = error.field or ""
        fitting = (p for p in names if field == p or field.startswith((f"{p}.", f"{p}[")))
        if not (path := max(fitting, key=len, default="")):
            raise
        renamed = names[path] + field.removeprefix(path)
        raise type(error)(str(error).replace(field, renamed, 1), renamed) from None
