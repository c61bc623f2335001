"""/infill and /completion, as llama.cpp's server has them."""

import time
from collections.abc import AsyncGenerator
from dataclasses import replace
from functools import partial

import orjson
from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from starlette.types import Receive, Scope, Send

from instep_router.frontends.http import infill_format
from instep_router.frontends.http.body import read_body
from instep_router.frontends.http.formatters import Json
from instep_router.frontends.http.infill_schemas import InfillBody, LlamaCompletionBody
from instep_router.frontends.http.responses import CancellableResponse, send_events
from instep_router.infill.lines import LineRule
from instep_router.infill.service import Infill
from instep_router.requests.generation import Generation
from instep_router.router import Router
from instep_router.types.events import Delta
from instep_router.types.request import Request


def infill_routes(router: Router, infill: Infill) -> APIRouter:
    routes = APIRouter()
    max_bytes = router.config.max_body_bytes

    @routes.post("/infill")
    async def fill(request: HttpRequest) -> Response:
        return _LlamaResponse(router, infill, await read_body(request, InfillBody, max_bytes))

    @routes.post("/completion")
    async def complete(request: HttpRequest) -> Response:
        return _LlamaResponse(
            router, infill, await read_body(request, LlamaCompletionBody, max_bytes)
        )

    return routes


class _LlamaResponse(CancellableResponse):
    def __init__(
        self, router: Router, infill: Infill, body: InfillBody | LlamaCompletionBody
    ) -> None:
        super().__init__()
        self._router = router
        self._infill = infill
        self._body = body
        self._arrived = time.monotonic()
        self._truncated = False

    async def answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = self._body
        rule = partial(LineRule, body.n_indent, body.t_max_predict_ms)
        request = replace(await self._request(), stop_rule=rule)
        with await self._router.generate(request) as generation:
            if body.stream:
                await send_events(send, self._chunks(generation))
                return
            whole = [self._ending(generation, delta) for delta in await generation.collect()]
        # llama.vim reads only compact JSON on one line.
        data = orjson.dumps(whole if len(whole) > 1 else whole[0])
        await Response(data, media_type="application/json")(scope, receive, send)

    async def _request(self) -> Request:
        body, options = self._body, self._body.options()
        if isinstance(body, InfillBody):
            request, self._truncated = await self._infill.prepare(body.gap(), options, body.model)
            return request
        await self._router.refuse_overlong(body.prompt, self._infill.max_context())
        prompt = await self._router.encode(body.prompt)
        # With no room, asking for one token gets the refusal that names both lengths.
        room = max(self._infill.max_context() - len(prompt.tokens), 1)
        length = room if options.max_tokens is None else min(options.max_tokens, room)
        options = replace(options, max_tokens=length)
        return Request(prompts=(prompt,), options=options, model=body.model)

    async def _chunks(self, generation: Generation) -> AsyncGenerator[Json, None]:
        async for deltas in generation:
            for delta in deltas:
                if delta.text or delta.tokens:
                    yield infill_format.piece(generation.choices[delta.index], delta)
                if delta.finish:
                    yield self._ending(generation, replace(delta, text="", tokens=()))

    def _ending(self, generation: Generation, delta: Delta) -> Json:
        choice = generation.choices[delta.index]
        response = {
            "index": delta.index,
            "content": delta.text,
            "tokens": delta.tokens if self._body.return_tokens else (),
            **infill_format.ending(generation, choice, self._arrived, self._truncated),
        }
        return infill_format.select(response, self._body.response_fields)
