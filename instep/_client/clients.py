"""Clients of a server."""

import contextlib
from typing import Self, Unpack

from instep._api.blocking import BlockingCalls
from instep._api.calls import Calls
from instep._api.loop import Loop
from instep._client.channels import AioChannels, ThreadedChannels
from instep._client.connection import ClientSettings, Target, read_connection_config
from instep._client.transport import RemoteTransport


class Client(BlockingCalls):
    """Calls a server over gRPC, with the methods of `LLM`. Safe from several threads.

    `target` is a router's gRPC address, a name for several, or a list: by default port 50051, or
    INSTEP_GRPC_PORT, on this machine. A stream whose router fails goes on at another, with the
    same bits, if one takes it within `resume_timeout` seconds (30). A request that takes longer
    than `timeout` seconds raises `TimeoutError`.

    `api_key`, `admin_key` (for `reset`) and `tls_ca` default to INSTEP_API_KEY, INSTEP_ADMIN_KEY
    and INSTEP_TLS_CA. `tls_ca` is a file of certificates to trust; `tls=True` trusts public ones.
    """

    def __init__(self, target: Target = None, **settings: Unpack[ClientSettings]) -> None:
        config = read_connection_config(target, settings)
        channels = ThreadedChannels(config.timeout)
        super().__init__(Loop(), RemoteTransport(config, channels))
        self._loop.enter(contextlib.aclosing(channels))


class AsyncClient(Calls):
    """A `Client` for one asyncio loop. Cancelling a task cancels its request."""

    def __init__(self, target: Target = None, **settings: Unpack[ClientSettings]) -> None:
        config = read_connection_config(target, settings)
        self._channels = AioChannels(config.timeout)
        super().__init__(RemoteTransport(config, self._channels))

    async def close(self) -> None:
        """Cancels the calls that are running, and disconnects. It may be called again."""
        await self._channels.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
