"""How a request of the protocol reaches a router."""

import re
from collections.abc import AsyncGenerator
from typing import Any, Protocol

from google.protobuf.message import Message

from instep_core.errors import InvalidRequestError

# From the protocol's name for a field to the argument's.
_SPELLINGS = (
    (r"^structure\.", ""),
    (r"^prompt_token_ids", "prompt"),
    (r"\]\.parts\[", "].content["),
    (r"((?:tools|tool_calls)\[\d+\])\.(?=name|description|parameters|arguments)", r"\1.function."),
)


class Transport(Protocol):
    """The request's type names the method. Failures are raised as instep's own errors."""

    async def call(self, request: Message) -> Any: ...

    def stream(self, request: Message) -> AsyncGenerator[Any, None]: ...


def method_of(request: Message) -> Any:
    """Its descriptor, whose class depends on protobuf's build."""
    (service,) = request.DESCRIPTOR.file.services_by_name.values()
    return service.methods_by_name[request.DESCRIPTOR.name.removesuffix("Request")]


def respelled(error: InvalidRequestError) -> InvalidRequestError:
    """Names the field at fault as the caller wrote it."""
    if error.field is None:
        return error
    field = error.field
    for pattern, spelling in _SPELLINGS:
        field = re.sub(pattern, spelling, field)
    return type(error)(str(error).replace(error.field, field, 1), field)
