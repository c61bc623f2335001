"""Passes a share of the HTTP requests to the release's other routers, and their answers back."""

import contextlib

import aiohttp
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from yarl import URL

from instep_router.access.request_context import REQUEST_ID_HEADER, current_request
from instep_router.frontends.http.shared.body import CLAIM, read_bytes
from instep_router.frontends.http.shared.sending import CancellableResponse
from instep_router.release.peer import FORWARDED, WROTE, Peer
from instep_router.release.release import (
    NOT_HERE,
    NOT_NOW,
    DeclinedError,
    Release,
    declining,
    unreachable,
)

_CONTEXTS = "/v1/contexts"
_ANSWERS = frozenset(
    {
        *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"),
        *("/infill", "/completion", "/v1/embeddings", "/v1/embed", "/v2/embed"),
        *("/rerank", "/v1/rerank", "/v2/rerank"),
    }
)
# They describe one connection, or this router has dealt with them.
_OWN_HEADERS = frozenset(
    {
        *("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect"),
        *("host", "origin", "date", "vary", REQUEST_ID_HEADER, "request-id"),
    }
)


class _RefusalError(Exception):
    """Another router's whole answer, kept in case no other takes the request."""

    def __init__(self, response: Response, peer: Peer) -> None:
        self.response = response
        self.peer = peer


class Forwarding:
    """ASGI middleware, for requests that have passed the checks of access."""

    def __init__(self, app: ASGIApp, release: Release, max_body_bytes: int) -> None:
        self._app = app
        self._release = release
        self._max_body_bytes = max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        release, path = self._release, scope["path"]
        if not (
            (release.splits or (release.draining and release.has_peers))
            and (path in _ANSWERS or path.startswith(_CONTEXTS))
            and FORWARDED not in Headers(scope=scope)
        ):
            await self._app(scope, receive, send)
            return

        async def attempt(peer: Peer | None) -> None:
            if peer is None:
                await self._answer_here(scope, body, receive, send)
            else:
                relay = CancellableResponse(lambda send: self._relay(peer, scope, body, send))
                await relay(scope, receive, send)

        with release.tracking():
            request = Request(scope, receive)
            body = bytes(await read_bytes(request, self._max_body_bytes, scope.get(CLAIM)))
            try:
                await release.answer(attempt, lasting=path == _CONTEXTS)
            except _RefusalError as refusal:
                self._note(refusal.peer)
                await refusal.response(scope, receive, send)

    async def _answer_here(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        unread: list[Message] = [{"type": "http.request", "body": body}]
        begun = False

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        async def pass_on(message: Message) -> None:
            nonlocal begun
            begun = True
            await send(message)

        with declining(lambda: begun):
            await self._app(scope, replay, pass_on)

    async def _relay(self, peer: Peer, scope: Scope, body: bytes, send: Send) -> None:
        async with contextlib.AsyncExitStack() as reading:
            try:
                reply = await reading.enter_async_context(_send(peer, scope, body))
                headers = [h for h in reply.raw_headers if not _is_own(h[0].decode("latin-1"))]
                if self._release.draining:
                    headers.append((b"connection", b"close"))  # So that the caller moves on.
                if reply.status in NOT_HERE | NOT_NOW and WROTE not in reply.headers:
                    refusal = Response(await reply.read(), reply.status)
                    refusal.raw_headers = headers
                    raise DeclinedError(reply.status, _RefusalError(refusal, peer))
            except aiohttp.ClientError as error:
                unsent = isinstance(
                    error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError
                )
                # A change to a context may have been made, and must not be made twice.
                if unsent or not scope["path"].startswith(_CONTEXTS):
                    raise DeclinedError(503, unreachable()) from None
                raise unreachable() from None
            self._note(peer)
            await send({"type": "http.response.start", "status": reply.status, "headers": headers})
            try:
                async for piece in reply.content.iter_any():
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
            except aiohttp.ClientError:
                raise unreachable() from None
            await send({"type": "http.response.body"})

    def _note(self, peer: Peer) -> None:
        self._release.count(peer)
        current_request().forwarded = True


def _send(
    peer: Peer, scope: Scope, body: bytes
) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
    headers = [(name, value) for name, value in Headers(scope=scope).items() if not _is_own(name)]
    headers += [(FORWARDED, "1"), (REQUEST_ID_HEADER, current_request().request_id)]
    url = URL(peer.url).with_path(scope["raw_path"].decode("latin-1"), encoded=True)
    url = URL(f"{url}?{scope['query_string'].decode('latin-1')}", encoded=True)
    return peer.request(scope["method"], url, headers, body)


def _is_own(header: str) -> bool:
    return header.lower() in _OWN_HEADERS
