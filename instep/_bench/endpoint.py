"""HTTP/1.1 to one server, with the time at which each piece of a reply came.

A load client often shares its cores with the server that it measures. So while a reply streams,
this only collects bytes, at a fraction of a general client's cost for each token.
"""

import asyncio
import re
import ssl
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import cast
from urllib.parse import quote, urlsplit

import httptools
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


class _Connection(asyncio.Protocol):
    """Carries one request at a time. The `on_` methods are called by the parser."""

    def __init__(self) -> None:
        self.reusable = False
        self.heard = False
        self._done: asyncio.Future[Response] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def exchange(self, request: bytes, sent: float) -> asyncio.Future[Response]:
        self.reusable = self.heard = self._has_length = False
        self._size = 0
        self._parser = httptools.HttpResponseParser(self)
        self._response = Response(sent)
        self._done = asyncio.get_running_loop().create_future()
        self._transport.write(request)
        return self._done

    def close(self) -> None:
        self._transport.abort()

    def data_received(self, data: bytes) -> None:
        if self._done is None or self._done.done():
            self.reusable = False
            return
        self.heard = True
        self._size += len(data)
        if self._size > MAX_REPLY_BYTES:
            self._end(RequestError("bad_reply", f"The reply passed {MAX_REPLY_BYTES >> 20} MiB."))
            return
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError as error:
            self._end(RequestError("bad_reply", f"The reply is not HTTP/1.1: {error}."))

    def connection_lost(self, exc: Exception | None) -> None:
        self.reusable = False
        if self.heard and self._response.status and not self._has_length:
            self._end()
        self._end(RequestError("cut_off", "The connection closed before the reply ended."))

    def on_header(self, name: bytes, value: bytes) -> None:
        self._has_length |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        self._response.status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        self._response.pieces.append((time.perf_counter(), body))

    def on_message_complete(self) -> None:
        if self._response.status >= 200:
            self.reusable = self._parser.should_keep_alive()
            self._end()

    def _end(self, error: RequestError | None = None) -> None:
        if self._done is None or self._done.done():
            return
        if error:
            self._done.set_exception(error)
        else:
            self._done.set_result(self._response)


class Endpoint:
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
            self._host = parts.hostname.encode("idna").decode()
            self._port = parts.port or (443 if parts.scheme == "https" else 80)
            if not re.fullmatch(r"[\w.:%-]+", self._host):
                raise ValueError
        except ValueError:
            raise BenchmarkError("The URL is not one such as http://127.0.0.1:8000/v1.") from None
        if parts.username is not None:
            raise BenchmarkError("The URL holds a user name. Pass a key in INSTEP_API_KEY.")
        self._key = client_key("the key given", key) if key else ""
        self._tls = (tls or ssl.create_default_context()) if parts.scheme == "https" else None
        self._timeout = timeout
        self._root = _PASTED_ROUTE.sub("", parts.path.rstrip("/")) or "/v1"
        self._query = parts.query and f"?{parts.query}"
        name = f"[{self._host}]" if ":" in self._host else self._host
        self._authority = f"{name}:{parts.port}" if parts.port else name
        self._idle: list[_Connection] = []
        # Without the query, which may hold a key.
        self.url = f"{parts.scheme}://{self._authority}{self._root}"

    async def send(self, route: str, body: Mapping[str, object] | None = None) -> Response:
        """GETs, or POSTs `body`. A route that starts with / lies beside /v1, not under it."""
        root = self._root.removesuffix("/v1") if route.startswith("/") else f"{self._root}/"
        request = self._request(root + route, body)
        try:
            async with asyncio.timeout(self._timeout):
                response = await self._exchange(request)
        except TimeoutError:
            raise RequestError("timeout", f"No whole reply in {self._timeout:g} s.") from None
        if response.status != 200:
            # Some servers repeat a key that they refuse.
            said = response.body.replace(self._key.encode(), b"***") if self._key else response.body
            message = f"{root}{route} answered {response.status}: {complaint(said)}"
            raise RequestError(response.status, message)
        return response

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _request(self, path: str, body: Mapping[str, object] | None) -> bytes:
        target = quote(path + self._query, safe="/?&=%:@,+")
        content = b"" if body is None else orjson.dumps(body)
        lines = [
            f"{'GET' if body is None else 'POST'} {target} HTTP/1.1",
            f"Host: {self._authority}",
            "User-Agent: instep-bench",
            *([f"Authorization: Bearer {self._key}"] if self._key else []),
            *(
                ["Content-Type: application/json", f"Content-Length: {len(content)}"]
                * bool(content)
            ),
        ]
        return "\r\n".join([*lines, "", ""]).encode() + content

    async def _exchange(self, request: bytes) -> Response:
        sent = time.perf_counter()
        while self._idle:
            if not (connection := self._idle.pop()).reusable:
                connection.close()
                continue
            try:
                return await self._use(connection, request, sent)
            except RequestError:
                if connection.heard:
                    raise
                # The server closed an idle connection just as the request left.
                break
        return await self._use(await self._connect(), request, sent)

    async def _use(self, connection: _Connection, request: bytes, sent: float) -> Response:
        try:
            return await connection.exchange(request, sent)
        finally:
            if connection.reusable:
                self._idle.append(connection)
            else:
                connection.close()

    async def _connect(self) -> _Connection:
        opening = asyncio.get_running_loop().create_connection(
            _Connection, self._host, self._port, ssl=self._tls
        )
        try:
            return (await asyncio.wait_for(opening, _CONNECT_SECONDS))[1]
        except ssl.SSLError as error:
            reason = getattr(error, "verify_message", None) or error.reason
            raise RequestError("tls", f"TLS with {self._authority} failed: {reason}.") from error
        except OSError as error:
            reason = error.strerror or str(error) or type(error).__name__
            raise RequestError(
                "unreachable", f"Cannot reach {self._authority}: {reason}."
            ) from error
