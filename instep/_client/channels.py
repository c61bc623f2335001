"""Single attempts at a call, each over one channel."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator
from typing import Any

import grpc
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from instep._api.loop import CLOSED
from instep._api.threads import ThreadedReader
from instep._api.transport import method_of
from instep._client.connection import Route
from instep._client.status import read_error
from instep_core.errors import InstepError


class Channels(ABC):
    """A gRPC channel for each route, opened at first use. `given` goes to gRPC's call."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._open: dict[Route, Any] = {}
        self._closed = False

    @abstractmethod
    async def call(self, route: Route, request: Message, **given: Any) -> Any: ...

    @abstractmethod
    def stream(self, route: Route, request: Message, **given: Any) -> AsyncGenerator[Any, None]: ...

    def _method(self, library: Any, route: Route, request: Message) -> Any:
        if self._closed:
            raise InstepError(CLOSED)
        if route not in self._open:
            self._open[route] = route.open(library)
        channel, method = self._open[route], method_of(request)
        return (channel.unary_stream if method.server_streaming else channel.unary_unary)(
            f"/{method.containing_service.full_name}/{method.name}",
            request_serializer=type(request).SerializeToString,
            response_deserializer=GetMessageClass(method.output_type).FromString,
        )

    @contextlib.contextmanager
    def _ending(self, route: Route, call: Any) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise read_error(error, route, self._timeout) from None
        finally:
            call.cancel()


class AioChannels(Channels):
    """`grpc.aio` channels, which belong to the event loop that makes the first call."""

    _loop: asyncio.AbstractEventLoop | None = None

    async def call(self, route: Route, request: Message, **given: Any) -> Any:
        call = self._begin(route, request, given)
        with self._ending(route, call):
            return await call

    async def stream(
        self, route: Route, request: Message, **given: Any
    ) -> AsyncGenerator[Any, None]:
        call = self._begin(route, request, given)
        with self._ending(route, call):
            while (response := await call.read()) is not grpc.aio.EOF:
                yield response

    async def close(self) -> None:
        self._closed = True
        for channel in self._open.values():
            await channel.close()

    def _begin(self, route: Route, request: Message, given: dict[str, Any]) -> Any:
        self._loop = self._loop or asyncio.get_running_loop()
        if self._loop is not asyncio.get_running_loop() and not self._closed:
            raise InstepError("This AsyncClient belongs to another event loop. Make one for each.")
        return self._method(grpc.aio, route, request)(request, **given)


class ThreadedChannels(Channels):
    """Blocking channels, for a private loop: `grpc.aio` logs errors if several loops use it."""

    async def call(self, route: Route, request: Message, **given: Any) -> Any:
        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # A cancelled call may outlive the loop.
                loop.call_soon_threadsafe(done.set)

        call = self._method(grpc, route, request).future(request, **given)
        with self._ending(route, call):
            call.add_done_callback(wake)
            await done.wait()
            return call.result()

    async def stream(
        self, route: Route, request: Message, **given: Any
    ) -> AsyncGenerator[Any, None]:
        call = self._method(grpc, route, request)(request, **given)
        reader = ThreadedReader(lambda: next(call, None), "instep-stream")
        with contextlib.closing(reader), self._ending(route, call):
            while (response := await reader.next()) is not None:
                yield response

    async def aclose(self) -> None:
        self._closed = True
        for channel in self._open.values():
            channel.close()
