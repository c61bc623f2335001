"""Sends a generation to an HTTP client, and stops it as soon as the client has gone."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from instep_core.errors import InvalidRequestError
from instep_router.frontends.error_table import describe
from instep_router.frontends.http.pieces import event_pieces, send_json, send_pieces
from instep_router.frontends.http.replies import (
    ChatLayout,
    CompletionLayout,
    Json,
    Layout,
    error_object,
)
from instep_router.frontends.http.schemas import ChatBody, GenerationBody
from instep_router.requests.generation import Generation
from instep_router.router import Router

STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the tokens back.
)


class Cancellable(Response, ABC):
    """Starlette would notice a disconnect only while streaming, so this watches for it itself."""

    @abstractmethod
    async def answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Cancelled when the client goes."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self.answer(scope, receive, send))
        # The body has been read, so the only message left to receive is the disconnect.
        gone = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((answering, gone), return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            gone.cancel()


class Answer(Cancellable):
    """`start` admits the request, and leaving it releases the request."""

    def __init__(
        self,
        router: Router,
        request_body: GenerationBody,
        start: Callable[[], AbstractAsyncContextManager[Generation]],
    ) -> None:
        super().__init__()
        self._router = router
        self._request_body = request_body
        self._start = start

    async def answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = self._request_body
        async with AsyncExitStack() as admitted:
            try:
                generation = await admitted.enter_async_context(self._start())
            except InvalidRequestError as error:
                raise _respell(error, body.spellings()) from None
            kind = ChatLayout if isinstance(body, ChatBody) else CompletionLayout
            layout = kind(generation, body, self._router.tokenizer)
            if body.stream:
                await self._stream(generation, layout, send)
            else:
                await send_json(send, layout.whole(await generation.collect()))

    async def _stream(self, generation: Generation, layout: Layout, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        ending: list[Json] = []
        try:
            async for deltas in generation:
                chunks = (chunk for delta in deltas for chunk in layout.chunks(delta))
                await send_pieces(send, event_pieces(chunks))
            if self._request_body.stream_options.include_usage:
                ending.append(layout.with_usage([]))
        except Exception as error:
            # The status has gone out already. OpenAI's clients raise on an event like this.
            ending.append(error_object(describe(error)))
        last = b"".join([*event_pieces(ending), b"data: [DONE]\n\n"])
        await send({"type": "http.response.body", "body": last})


def json_response(
    content: Json, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(orjson.dumps(content), status, headers, "application/json")


def _respell(error: InvalidRequestError, spellings: Mapping[str, str]) -> InvalidRequestError:
    if error.field is None or error.field not in spellings:
        return error
    spelling = spellings[error.field]
    return type(error)(str(error).replace(error.field, spelling), spelling)
