"""/v1/messages, its count of tokens, and the list of models in Anthropic's shape."""

import asyncio
import contextlib
from datetime import UTC, datetime
from functools import partial

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.routing import Match
from starlette.types import Scope, Send

from instep_router.catalog import Catalog
from instep_router.frontends.error_table import describe
from instep_router.frontends.http.anthropic.errors import anthropic_error, speaks_anthropic
from instep_router.frontends.http.anthropic.formatters import PING, MessageFormatter
from instep_router.frontends.http.anthropic.schemas import CountBody, MessagesBody
from instep_router.frontends.http.shared.body import read_body
from instep_router.frontends.http.shared.objects import Json
from instep_router.frontends.http.shared.pieces import named_event_pieces, send_json, send_pieces
from instep_router.frontends.http.shared.renaming import renamed_fields
from instep_router.frontends.http.shared.sending import (
    CancellableResponse,
    end_stream,
    json_response,
    start_stream,
)
from instep_router.requests.generation import Generation
from instep_router.router import Router
from instep_router.types.events import Delta, ServedModel

PING_SECONDS = 10.0


class _AnthropicRoute(APIRoute):
    """A route that leaves OpenAI's clients to a later one with the same path."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        if speaks_anthropic(scope["path"], Headers(scope=scope)):
            return super().matches(scope)
        return Match.NONE, {}


def anthropic_routes(catalog: Catalog) -> APIRouter:
    """The Messages API's routes. Add them before OpenAI's, since both list models at one path."""
    routes = APIRouter(route_class=_AnthropicRoute)
    max_bytes = catalog.config.max_body_bytes

    @routes.post("/v1/messages")
    async def create(request: Request) -> Response:
        body = await read_body(request, MessagesBody, max_bytes)
        router = await catalog.find(body.model)
        return CancellableResponse(partial(_send_message, router, body))

    @routes.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        body = await read_body(request, CountBody, max_bytes)
        router = await catalog.find(body.model)
        with renamed_fields(body.own_name):
            tokens = await router.tokenize(body.chat(), model=body.model)
        return json_response({"input_tokens": len(tokens)})

    @routes.get("/v1/models")
    async def models() -> Response:
        data = list(map(_model, await catalog.models()))
        ends = {"first_id": data[0]["id"], "last_id": data[-1]["id"]}
        return json_response({"data": data, "has_more": False} | ends)

    @routes.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if not name:
            return await models()
        return json_response(_model((await catalog.find(name)).model(name)))

    return routes


async def _send_message(router: Router, body: MessagesBody, send: Send) -> None:
    with renamed_fields(body.own_name), await router.generate(body.to_request()) as generation:
        formatter = MessageFormatter(generation, body)
        if not body.stream:
            [choice] = await generation.collect()
            await send_json(send, formatter.whole(choice))
            return
        await start_stream(send)
        ending: list[Json] = []
        try:
            deltas: list[Delta] | None = await _first_deltas(generation, send)
            while deltas:
                await send_pieces(send, named_event_pieces(formatter.events(deltas[0])))
                deltas = await anext(generation, None)
        except Exception as error:
            # Anthropic's clients raise on this event.
            ending.append(anthropic_error(describe(error)))
        await end_stream(send, *named_event_pieces(ending))


async def _first_deltas(generation: Generation, send: Send) -> list[Delta]:
    """`message_start` counts the cached tokens, so it waits for these. Pings fill the wait."""
    while True:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(PING_SECONDS):
                return await anext(generation)
        await send_pieces(send, named_event_pieces([PING]))


def _model(info: ServedModel) -> Json:
    return {
        "type": "model",
        "id": info.name,
        "display_name": info.name,
        "created_at": datetime.fromtimestamp(info.created, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": info.max_context,
        "max_tokens": info.max_context,
        "system_fingerprint": info.fingerprint,
    }
