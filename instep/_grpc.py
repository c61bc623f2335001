"""Transports to a server."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any

import grpc
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from instep._loop import CLOSED
from instep._status import read_error
from instep._threads import Reader
from instep._transport import method_of
from instep_core.errors import ConfigError, InstepError

_CHANNEL_OPTIONS = (
    # Replies with scores can be far larger than gRPC's default of 4 MiB.
    ("grpc.max_receive_message_length", -1),
    # A server that vanished is noticed, and one that came back is found again soon.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_reconnect_backoff_ms", 2_000),
    # Or a new client would inherit another's wait after a failed connection.
    ("grpc.use_local_subchannel_pool", 1),
)


class _GrpcTransport:
    def __init__(self, target: str | None, timeout: float | None) -> None:
        if target is None:
            port = os.environ.get("INSTEP_GRPC_PORT", "")
            target = f"127.0.0.1:{port if port.isdecimal() else 50051}"
        if not isinstance(target, str) or not target or target.startswith(("http:", "https:")):
            raise ConfigError(
                f"target is {target!r}; expected the server's gRPC address, such as "
                "'127.0.0.1:50051'. The server's ready line shows it."
            )
        if timeout is not None and not 0 < timeout < 1e9:
            raise ConfigError(f"timeout is {timeout!r}; expected seconds above 0, or None.")
        self._target = target
        self._timeout = timeout

    def _method(self, kind: Any, request: Message) -> Any:
        method = method_of(request)
        return kind(
            f"/{method.containing_service.full_name}/{method.name}",
            request_serializer=type(request).SerializeToString,
            response_deserializer=GetMessageClass(method.output_type).FromString,
        )

    @contextlib.contextmanager
    def _ending(self, call: Any) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise read_error(error, self._target, self._timeout) from None
        finally:
            call.cancel()


class AioTransport(_GrpcTransport):
    """Connects on the event loop that makes the first call."""

    _channel: grpc.aio.Channel | None = None
    _loop: asyncio.AbstractEventLoop | None = None
    _closed = False

    async def call(self, request: Message) -> Any:
        call = self._method(self._connect().unary_unary, request)(request, timeout=self._timeout)
        with self._ending(call):
            return await call

    async def stream(self, request: Message) -> AsyncGenerator[Any, None]:
        call = self._method(self._connect().unary_stream, request)(request, timeout=self._timeout)
        with self._ending(call):
            while (response := await call.read()) is not grpc.aio.EOF:
                yield response

    async def close(self) -> None:
        self._closed = True
        if self._channel:
            await self._channel.close()

    def _connect(self) -> grpc.aio.Channel:
        if self._closed:
            raise InstepError(CLOSED)
        if self._channel is None:
            self._loop = asyncio.get_running_loop()
            self._channel = grpc.aio.insecure_channel(self._target, _CHANNEL_OPTIONS)
        if self._loop is not asyncio.get_running_loop():
            raise InstepError("This AsyncClient belongs to another event loop. Make one for each.")
        return self._channel


class ThreadedTransport(_GrpcTransport):
    """For a private loop: `grpc.aio` logs errors when several loops in one process use it."""

    _channel: grpc.Channel

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        with grpc.insecure_channel(self._target, _CHANNEL_OPTIONS) as self._channel:
            yield

    async def call(self, request: Message) -> Any:
        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # A cancelled call may outlive the loop.
                loop.call_soon_threadsafe(done.set)

        method = self._method(self._channel.unary_unary, request)
        call = method.future(request, timeout=self._timeout)
        with self._ending(call):
            call.add_done_callback(wake)
            await done.wait()
            return call.result()

    async def stream(self, request: Message) -> AsyncGenerator[Any, None]:
        call = self._method(self._channel.unary_stream, request)(request, timeout=self._timeout)
        reader = Reader(lambda: next(call, None), "instep-stream")
        with contextlib.closing(reader), self._ending(call):
            while (response := await reader.next()) is not None:
                yield response
