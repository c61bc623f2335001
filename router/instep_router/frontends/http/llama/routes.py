"""/infill and /completion, as llama.cpp's server has them."""

import time
from collections.abc import AsyncGenerator
from dataclasses import replace
from functools import partial

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from starlette.types import Send

from instep_router.catalog import Catalog
from instep_router.frontends.http.llama import formatters
from instep_router.frontends.http.llama.schemas import InfillBody, LlamaCompletionBody
from instep_router.frontends.http.shared.body import read_body
from instep_router.frontends.http.shared.objects import Json
from instep_router.frontends.http.shared.pieces import send_json
from instep_router.frontends.http.shared.sending import CancellableResponse, send_events
from instep_router.infill.lines import LineRule
from instep_router.infill.service import Infill, Infills
from instep_router.router import Router
from instep_router.types.events import Delta
from instep_router.types.request import Request


def infill_routes(catalog: Catalog, infills: Infills) -> APIRouter:
    routes = APIRouter()
    max_bytes = catalog.config.max_body_bytes

    @routes.post("/infill")
    async def fill(request: HttpRequest) -> Response:
        body = await read_body(request, InfillBody, max_bytes)
        return CancellableResponse(partial(_send_answer, catalog, infills, body))

    @routes.post("/completion")
    async def complete(request: HttpRequest) -> Response:
        body = await read_body(request, LlamaCompletionBody, max_bytes)
        return CancellableResponse(partial(_send_answer, catalog, infills, body))

    return routes


async def _send_answer(
    catalog: Catalog, infills: Infills, body: InfillBody | LlamaCompletionBody, send: Send
) -> None:
    arrived = time.monotonic()
    router = await catalog.find(body.model)
    infill = infills[router]
    if isinstance(body, InfillBody):
        request, truncated = await infill.prepare(body.gap(), body.options(), body.model)
    else:
        request, truncated = await _completion_request(router, infill, body), False

    def probabilities(delta: Delta) -> Json:
        return formatters.probabilities(router.tokenizer, delta) if delta.logprobs else {}

    def ending(delta: Delta) -> Json:
        response = {
            "index": delta.index,
            "content": delta.text,
            "tokens": delta.tokens if body.return_tokens else (),
            **probabilities(delta),
            **formatters.ending(generation, generation.choices[delta.index], arrived, truncated),
        }
        return formatters.select(response, body.response_fields)

    async def chunks() -> AsyncGenerator[Json, None]:
        async for deltas in generation:
            for delta in deltas:
                if delta.text or delta.tokens:
                    yield formatters.piece(generation.choices[delta.index], delta) | probabilities(
                        delta
                    )
                if delta.finish:
                    yield ending(replace(delta, text="", tokens=(), logprobs=()))

    rule = partial(LineRule, body.n_indent, body.t_max_predict_ms)
    with await router.generate(replace(request, stop_rule=rule)) as generation:
        if body.stream:
            await send_events(send, chunks())
            return
        whole = [ending(delta) for delta in await generation.collect()]
    # llama.vim reads only compact JSON on one line.
    await send_json(send, whole if len(whole) > 1 else whole[0])


async def _completion_request(router: Router, infill: Infill, body: LlamaCompletionBody) -> Request:
    options = body.options()
    await router.codec.refuse_overlong(body.prompt, infill.max_context())
    prompt = await router.codec.encode(body.prompt, add_special_tokens=options.add_special_tokens)
    # With no room, asking for one token gets the refusal that names both lengths.
    room = max(infill.max_context() - len(prompt.tokens), 1)
    length = room if options.max_tokens in (None, -1) else min(options.max_tokens or 0, room)
    return Request(prompts=(prompt,), options=replace(options, max_tokens=length), model=body.model)
