"""The interface through which a proto request reaches a router, local or remote."""

from collections.abc import AsyncGenerator
from typing import Any, Protocol

from google.protobuf.message import Message


class Transport(Protocol):
    """The request's type names the method. Failures are raised as instep's own errors."""

    async def call(self, request: Message) -> Any: ...

    def stream(self, request: Message) -> AsyncGenerator[Any, None]: ...


def method_of(request: Message) -> Any:
    """Its descriptor, whose class depends on protobuf's build."""
    (service,) = request.DESCRIPTOR.file.services_by_name.values()
    return service.methods_by_name[request.DESCRIPTOR.name.removesuffix("Request")]
