"""A load client for any OpenAI-compatible server. It knows nothing of processes.

It shares its cores with the server that it measures, so while a reply streams it only
collects bytes. They are parsed when the reply has ended.
"""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import httptools
import orjson

_QUOTED_BYTES = 300


class BenchmarkError(Exception):
    """The run cannot give a figure that means what it says."""


@dataclass(frozen=True, slots=True)
class Reply:
    text: str
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    accepted_drafts: int
    first_event_seconds: float


class _Response(asyncio.Protocol):
    """Receives one HTTP response. The `on_` methods are called by the parser."""

    def __init__(self) -> None:
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.parser = httptools.HttpResponseParser(self)
        self.body = bytearray()
        self.first_body_time = 0.0

    def data_received(self, data: bytes) -> None:
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError as error:
            self._fail(f"The reply is not HTTP: {error}")

    def connection_lost(self, exc: Exception | None) -> None:
        self._fail("The server closed the connection before its reply ended.")

    def on_body(self, body: bytes) -> None:
        if not self.body:
            self.first_body_time = time.perf_counter()
        self.body += body

    def on_message_complete(self) -> None:
        if not self.done.done():
            self.done.set_result(None)

    def _fail(self, message: str) -> None:
        if not self.done.done():
            self.done.set_exception(BenchmarkError(message))


@dataclass(frozen=True, slots=True)
class Client:
    host: str
    port: int
    timeout: float = 1800.0
    """Seconds for one whole reply, including its wait in the server's queue."""

    async def complete(self, prompt: Sequence[int], max_tokens: int) -> Reply:
        """Streams a greedy answer of exactly `max_tokens`, and checks that it was computed."""
        fields = {"prompt": list(prompt), "max_tokens": max_tokens, "ignore_eos": True}
        reply = await self._stream("/v1/completions", fields)
        if (reply.prompt_tokens, reply.completion_tokens) != (len(prompt), max_tokens):
            raise BenchmarkError(
                f"The server counted {reply.prompt_tokens} tokens in and "
                f"{reply.completion_tokens} out; expected {len(prompt)} and {max_tokens}."
            )
        return reply

    async def chat(self, question: str, max_tokens: int) -> Reply:
        """Streams a greedy answer. It may end early: text past its end would flatter a drafter."""
        fields = {"messages": [{"role": "user", "content": question}], "max_tokens": max_tokens}
        return await self._stream("/v1/chat/completions", fields)

    async def request(self, path: str, body: Mapping[str, object] | None = None) -> bytes:
        """GETs `path`, or POSTs `body` to it. Any status but 200 is an error."""
        return bytes((await self._exchange(path, body)).body)

    async def _stream(self, path: str, fields: Mapping[str, object]) -> Reply:
        start = time.perf_counter()
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        response = await self._exchange(
            path, {"model": "", "temperature": 0, **streaming, **fields}
        )
        return _parse_events(bytes(response.body), response.first_body_time - start)

    async def _exchange(self, path: str, body: Mapping[str, object] | None) -> _Response:
        content = b"" if body is None else orjson.dumps(body)
        head = (
            f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\n"
            f"Host: {self.host}:{self.port}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
        )
        loop = asyncio.get_running_loop()
        try:
            transport, response = await loop.create_connection(_Response, self.host, self.port)
        except OSError as error:
            raise BenchmarkError(f"Cannot reach {self.host}:{self.port}: {error}") from error
        try:
            transport.write(head.encode() + content)
            await asyncio.wait_for(response.done, self.timeout)
        except TimeoutError:
            raise BenchmarkError(f"{path} took more than {self.timeout:g} s.") from None
        finally:
            transport.close()
        if (status := response.parser.get_status_code()) != 200:
            said = response.body[:_QUOTED_BYTES].decode(errors="replace")
            raise BenchmarkError(f"{path} answered {status}: {said}")
        return response


def _parse_events(stream: bytes, first_event_seconds: float) -> Reply:
    pieces: list[str] = []
    usage: dict[str, Any] | None = None
    timings: dict[str, Any] = {}
    for line in stream.splitlines():
        if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
            continue
        event = orjson.loads(data)
        if "error" in event:
            raise BenchmarkError(f"The stream ended with an error: {event['error']}")
        for choice in event["choices"]:
            pieces.append(choice.get("text") or choice.get("delta", {}).get("content") or "")
        timings = event.get("timings") or timings
        usage = event.get("usage") or usage
    if usage is None:
        raise BenchmarkError("The stream carried no usage, so its work cannot be checked.")
    details = usage.get("completion_tokens_details") or {}
    return Reply(
        text="".join(pieces),
        prompt_tokens=usage["prompt_tokens"],
        completion_tokens=usage["completion_tokens"],
        cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0),
        # llama.cpp counts its drafts outside the usage.
        accepted_drafts=details.get("accepted_prediction_tokens")
        or timings.get("draft_n_accepted", 0),
        first_event_seconds=first_event_seconds,
    )
