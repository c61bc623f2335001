"""Clients of a server."""

from typing import Self

from instep._blocking import BlockingCalls
from instep._calls import Calls
from instep._grpc import AioTransport, ThreadedTransport
from instep._loop import Loop


class Client(BlockingCalls):
    """Calls a server over gRPC, with the methods of `LLM`. Safe from several threads.

    `target` is the server's gRPC address: by default port 50051, or INSTEP_GRPC_PORT, on this
    machine. A request that takes longer than `timeout` seconds raises `TimeoutError`.
    """

    def __init__(self, target: str | None = None, *, timeout: float | None = None) -> None:
        transport = ThreadedTransport(target, timeout)
        super().__init__(Loop(), transport)
        self._loop.enter(transport.connected())


class AsyncClient(Calls):
    """A `Client` for one asyncio loop. Cancelling a task cancels its request."""

    _transport: AioTransport

    def __init__(self, target: str | None = None, *, timeout: float | None = None) -> None:
        super().__init__(AioTransport(target, timeout))

    async def close(self) -> None:
        """Cancels the calls that are running, and disconnects. It may be called again."""
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
