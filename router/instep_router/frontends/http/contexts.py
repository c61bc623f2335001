"""The routes under /v1/contexts."""

from collections.abc import AsyncGenerator
from dataclasses import asdict
from typing import TypeVar

from fastapi import APIRouter, Request, Response
from starlette.types import Receive, Scope, Send

from instep_core.errors import InvalidRequestError, quote
from instep_router.contexts.generation import ContextGeneration
from instep_router.contexts.service import Contexts
from instep_router.frontends.http import context_schemas
from instep_router.frontends.http.body import read_body
from instep_router.frontends.http.formatters import CompletionFormatter, Json
from instep_router.frontends.http.objects import JsonObject
from instep_router.frontends.http.pieces import send_json
from instep_router.frontends.http.responses import CancellableResponse, json_response, send_events
from instep_router.router import Router

_Body = TypeVar("_Body", bound=JsonObject)


def context_routes(router: Router, contexts: Contexts) -> APIRouter:
    routes = APIRouter(prefix="/v1/contexts")

    async def read(request: Request, schema: type[_Body]) -> _Body:
        # Ignoring one would skip the check that its sender relies on.
        if names := list(request.query_params):
            raise InvalidRequestError(
                f"The URL has the parameter {quote(names[0])}; expected none. "
                "Send options as JSON in the body."
            )
        headers = request.headers
        if "transfer-encoding" not in headers and not int(headers.get("content-length", 0)):
            request = Request(request.scope, _empty_object)
        return await read_body(request, schema, router.config.max_body_bytes)

    @routes.post("")
    async def create(request: Request) -> Response:
        body = await read(request, context_schemas.CreateBody)
        made = await contexts.create(
            body.id, body.contents(), cache_salt=body.cache_salt, model=body.model
        )
        return json_response(asdict(made))

    # One route, so that a 405 lists both methods.
    @routes.api_route("/{name}", methods=["GET", "DELETE"])
    async def read_or_delete(name: str, request: Request) -> Response:
        if request.method == "DELETE":
            await contexts.delete(
                name, (await read(request, context_schemas.ChangeBody)).expected_length
            )
            return json_response({"id": name, "deleted": True})
        reading = await contexts.read(name)
        context = reading.context
        return json_response(
            {
                "id": name,
                "length": context.length,
                "tokens": context.tokens,
                "cached_tokens": reading.cached_tokens,
                "images": [{"start": span.start, "length": span.length} for span in context.images],
                "busy": reading.busy,
            }
        )

    @routes.post("/{name}/append")
    async def append(name: str, request: Request) -> Response:
        body = await read(request, context_schemas.AppendBody)
        longer = await contexts.append(name, body.contents(), body.expected_length)
        return json_response(asdict(longer))

    @routes.post("/{name}/generate")
    async def generate(name: str, request: Request) -> Response:
        return _ContextResponse(
            router, contexts, name, await read(request, context_schemas.GenerateBody)
        )

    @routes.post("/{name}/truncate")
    async def truncate(name: str, request: Request) -> Response:
        body = await read(request, context_schemas.TruncateBody)
        shorter = await contexts.truncate(name, body.length, body.expected_length)
        return json_response(asdict(shorter))

    @routes.post("/{name}/fork")
    async def fork(name: str, request: Request) -> Response:
        body = await read(request, context_schemas.ForkBody)
        return json_response(asdict(await contexts.fork(name, body.id, body.expected_length)))

    @routes.post("/{name}/reset")
    async def reset(name: str, request: Request) -> Response:
        body = await read(request, context_schemas.ChangeBody)
        return json_response(asdict(await contexts.reset(name, body.expected_length)))

    return routes


async def _empty_object() -> Json:
    return {"type": "http.request", "body": b"{}"}


class _ContextResponse(CancellableResponse):
    """A completion's response, whose end also gives the context's new length."""

    def __init__(
        self, router: Router, contexts: Contexts, name: str, body: context_schemas.GenerateBody
    ) -> None:
        super().__init__()
        self._router = router
        self._contexts = contexts
        self._name = name
        self._body = body

    async def answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = self._body
        started = self._contexts.generate(self._name, body.to_request(), body.expected_length)
        async with started as answer:
            formatter = CompletionFormatter(answer.generation, body, self._router.tokenizer)
            if body.stream:
                await send_events(send, self._chunks(answer, formatter), b"data: [DONE]\n\n")
                return
            choices = await answer.collect()
        await send_json(send, formatter.whole(choices) | {"length": answer.context.length})

    async def _chunks(
        self, answer: ContextGeneration, formatter: CompletionFormatter
    ) -> AsyncGenerator[Json, None]:
        async for [delta] in answer:
            for chunk in formatter.chunks(delta):
                yield (chunk | {"length": answer.context.length}) if delta.finish else chunk
        if self._body.stream_options.include_usage:
            yield formatter.with_usage([])
