"""HTTP requests to one server, with the time at which each piece of a response came.

A load client often shares its cores with the server that it measures. So while a response streams,
this only collects bytes, which are parsed afterwards.
"""

import asyncio
import re
import ssl
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace
from urllib.parse import urlsplit

import aiohttp
import orjson

from instep._bench.errors import BenchmarkError, RequestError, complaint
from instep_core.keys import client_key

MAX_REPLY_BYTES = 256 * 2**20

_PASTED_ROUTE = re.compile(r"/(chat/completions|completions|models)$")
_CONNECT_SECONDS = 10


@dataclass(slots=True)
class Response:
    sent: float
    """On `time.perf_counter`, as are all times here."""
    status: int = 0
    pieces: list[tuple[float, bytes]] = field(default_factory=list)

    @property
    def body(self) -> bytes:
        return b"".join(piece for _, piece in self.pieces)


class Endpoint:
    """The base URL of an OpenAI-compatible API, with a pool of connections to it."""

    def __init__(
        self,
        url: str,
        *,
        key: str | None = None,
        tls: ssl.SSLContext | None = None,
        timeout: float = 1800,
    ) -> None:
        """`timeout` is for one whole reply, including its wait in the server's queue."""
        try:
            scheme = "" if "://" in url else "https://" if tls else "http://"
            parts = urlsplit(scheme + url.strip())
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError
            host = parts.hostname.encode("idna").decode()
            port = parts.port
            if not re.fullmatch(r"[\w.:%-]+", host):
                raise ValueError
        except ValueError:
            raise BenchmarkError("The URL is not one such as http://127.0.0.1:8000/v1.") from None
        if parts.username is not None:
            raise BenchmarkError("The URL holds a user name. Pass a key in INSTEP_API_KEY.")
        self._key = client_key("the key given", key) if key else ""
        self._tls = tls
        self._timeout = timeout
        self._root = _PASTED_ROUTE.sub("", parts.path.rstrip("/")) or "/v1"
        self._query = parts.query and f"?{parts.query}"
        name = f"[{host}]" if ":" in host else host
        self._authority = f"{name}:{port}" if port else name
        self._origin = f"{parts.scheme}://{self._authority}"
        # Without the query, which may hold a key.
        self.url = self._origin + self._root

    async def send(self, route: str, body: Mapping[str, object] | None = None) -> Response:
        """GETs, or POSTs `body`. A route that starts with / lies beside /v1, not under it."""
        root = self._root.removesuffix("/v1") if route.startswith("/") else f"{self._root}/"
        content = None if body is None else orjson.dumps(body)
        try:
            async with asyncio.timeout(self._timeout):
                response = await self._fetch(root + route, content)
        except TimeoutError:
            raise RequestError("timeout", f"No whole reply in {self._timeout:g} s.") from None
        if response.status != 200:
            # Some servers repeat a key that they refuse.
            said = response.body.replace(self._key.encode(), b"***") if self._key else response.body
            message = f"{root}{route} answered {response.status}: {complaint(said)}"
            raise RequestError(response.status, message)
        return response

    async def close(self) -> None:
        await self._session.close()

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        """Made at the first request, since it belongs to the running event loop."""
        headers = {"User-Agent": "instep-bench", "Accept-Encoding": "identity"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        tracing = aiohttp.TraceConfig()
        tracing.on_connection_reuseconn.append(_note_reuse)
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=self._tls or True),
            headers=headers,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(connect=_CONNECT_SECONDS),
            trace_configs=[tracing],
        )

    async def _fetch(self, path: str, body: bytes | None) -> Response:
        response, size = Response(time.perf_counter()), 0
        try:
            async with await self._open(path, body) as stream:
                response.status = stream.status
                async for piece in stream.content.iter_any():
                    response.pieces.append((time.perf_counter(), piece))
                    if (size := size + len(piece)) > MAX_REPLY_BYTES:
                        limit = MAX_REPLY_BYTES >> 20
                        raise RequestError("bad_reply", f"The reply passed {limit} MiB.")
        except aiohttp.ClientError as error:
            raise self._explain(error) from error
        return response

    async def _open(self, path: str, body: bytes | None) -> aiohttp.ClientResponse:
        """Tries again if the server closed an idle connection just as the request left."""
        while True:
            attempt = {"reused": False}
            try:
                return await self._session.request(
                    "GET" if body is None else "POST",
                    self._origin + path + self._query,
                    data=body,
                    headers=None if body is None else {"Content-Type": "application/json"},
                    allow_redirects=False,
                    trace_request_ctx=attempt,
                )
            except aiohttp.ClientConnectionError:
                if not attempt["reused"]:
                    raise

    def _explain(self, error: aiohttp.ClientError) -> RequestError:
        """aiohttp's own messages may quote the URL's query, which may hold a key."""
        cause = error.__cause__
        if isinstance(error, aiohttp.ClientSSLError):
            reason = getattr(cause, "verify_message", None) or getattr(cause, "reason", cause)
            return RequestError("tls", f"TLS with {self._authority} failed: {reason}.")
        if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            reason = getattr(cause, "strerror", None) or str(cause) or type(cause).__name__
            return RequestError("unreachable", f"Cannot reach {self._authority}: {reason}.")
        if isinstance(error, aiohttp.ClientResponseError):
            reason = error.message.partition("\n")[0].rstrip(":.")
            return RequestError("bad_reply", f"The reply is not HTTP/1.1: {reason}.")
        if isinstance(error, aiohttp.InvalidURL):
            return RequestError("unreachable", f"Cannot reach {self._authority}: not an address.")
        return RequestError("cut_off", "The connection closed before the reply ended.")


async def _note_reuse(session: object, context: SimpleNamespace, details: object) -> None:
    context.trace_request_ctx["reused"] = True
