"""Connections to another router of the release, on its public ports."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncIterator

import aiohttp
import grpc
from yarl import URL

from instep_router.release.card import RouterCard

FORWARDED = "x-forwarded-by-instep"
"""Marks a request that its receiver must answer itself. Like any proxy's, it is not local."""
WROTE = "x-instep-wrote"
"""Marks the failure of a request that may have changed a context, and must not be repeated."""
CONNECT_SECONDS = 2.0


class Peer:
    """Opens its connections when first used. With TLS, it trusts only the card's certificate."""

    def __init__(self, card: RouterCard) -> None:
        self.card = card
        self._host = f"[{card.host}]" if ":" in card.host else card.host
        self.url = f"{'https' if card.certificate else 'http'}://{self._host}:{card.http_port}"
        self._session: aiohttp.ClientSession | None = None
        self._replies: set[aiohttp.ClientResponse] = set()
        self._channel: grpc.aio.Channel | None = None

    @contextlib.asynccontextmanager
    async def request(
        self, method: str, url: URL, headers: list[tuple[str, str]], body: bytes
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        async with self._opened_session().request(
            method, url, headers=headers, data=body, allow_redirects=False
        ) as reply:
            self._replies.add(reply)
            try:
                yield reply
            finally:
                self._replies.discard(reply)

    async def channel(self) -> grpc.aio.Channel:
        """Connected. Raises OSError if it cannot be."""
        async with asyncio.timeout(CONNECT_SECONDS):
            if self._channel is None:
                name = await self._certified_name() if self.card.certificate else ""
                self._channel = self._channel or self._open_channel(name)
            await self._channel.channel_ready()
        return self._channel

    async def close(self) -> None:
        # Closing their session alone would leave their readers waiting.
        for reply in self._replies:
            reply.close()
        if self._session:
            await self._session.close()
        if self._channel:
            await self._channel.close()

    def _opened_session(self) -> aiohttp.ClientSession:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                # On a connection that was kept, a failure might come before or after the request.
                connector=aiohttp.TCPConnector(
                    limit=0, force_close=True, ssl=self._trust() or True
                ),
                timeout=aiohttp.ClientTimeout(connect=CONNECT_SECONDS),
                cookie_jar=aiohttp.DummyCookieJar(),
                auto_decompress=False,
                skip_auto_headers=("Content-Type", "Accept", "Accept-Encoding"),
            )
        return self._session

    def _trust(self) -> ssl.SSLContext | None:
        if not self.card.certificate:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(cadata=self.card.certificate)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        context.check_hostname = False  # It names the service, and not this router's address.
        return context

    async def _certified_name(self) -> str:
        """gRPC insists on one. Only a handshake shows a certificate's names in Python."""
        card = self.card
        _, writer = await asyncio.open_connection(card.host, card.http_port, ssl=self._trust())
        with contextlib.closing(writer):
            certificate = writer.get_extra_info("peercert")
        names = [*certificate.get("subjectAltName", ()), *sum(certificate["subject"], ())]
        hosts = (name for kind, name in names if kind in ("DNS", "IP Address", "commonName"))
        return str(next(hosts, card.host)).replace("*", "any")

    def _open_channel(self, name: str) -> grpc.aio.Channel:
        target = f"{self._host}:{self.card.grpc_port}"
        options: list[tuple[str, int | str]] = [
            ("grpc.max_receive_message_length", -1),
            ("grpc.enable_http_proxy", 0),
        ]
        if not name:
            return grpc.aio.insecure_channel(target, options)
        credentials = grpc.ssl_channel_credentials(self.card.certificate.encode())
        options.append(("grpc.ssl_target_name_override", name))
        return grpc.aio.secure_channel(target, credentials, options)
