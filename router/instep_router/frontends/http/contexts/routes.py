"""The routes under /v1/contexts."""

from collections.abc import AsyncGenerator
from dataclasses import asdict
from functools import partial
from typing import TypeVar

from fastapi import APIRouter, Request, Response
from starlette.types import Send

from instep_core.errors import InvalidRequestError, quote
from instep_router.config import RouterConfig
from instep_router.contexts.service import Contexts
from instep_router.frontends.http.completions.formatters import CompletionFormatter
from instep_router.frontends.http.contexts.schemas import (
    AppendBody,
    ChangeBody,
    CreateBody,
    ForkBody,
    GenerateBody,
    TruncateBody,
)
from instep_router.frontends.http.shared.body import read_body
from instep_router.frontends.http.shared.objects import Json, JsonObject
from instep_router.frontends.http.shared.optional_body import with_optional_body
from instep_router.frontends.http.shared.pieces import send_json
from instep_router.frontends.http.shared.sending import (
    CancellableResponse,
    json_response,
    send_events,
)

_Body = TypeVar("_Body", bound=JsonObject)


def context_routes(config: RouterConfig, contexts: Contexts) -> APIRouter:
    routes = APIRouter(prefix="/v1/contexts")

    async def read(request: Request, schema: type[_Body]) -> _Body:
        # Ignoring one would skip the check that its sender relies on.
        if names := list(request.query_params):
            raise InvalidRequestError(
                f"The URL has the parameter {quote(names[0])}; expected none. "
                "Send options as JSON in the body."
            )
        return await read_body(with_optional_body(request), schema, config.max_body_bytes)

    @routes.post("")
    async def create(request: Request) -> Response:
        body = await read(request, CreateBody)
        made = await contexts.create(
            body.id, body.contents(), cache_salt=body.cache_salt, model=body.model
        )
        return json_response(asdict(made))

    # One route, so that a 405 lists both methods.
    @routes.api_route("/{name}", methods=["GET", "DELETE"])
    async def read_or_delete(name: str, request: Request) -> Response:
        if request.method == "DELETE":
            await contexts.delete(name, (await read(request, ChangeBody)).expected_length)
            return json_response({"id": name, "deleted": True})
        reading = await contexts.read(name)
        context = reading.context
        return json_response(
            {
                "id": name,
                "model": reading.model,
                "length": context.length,
                "tokens": context.tokens,
                "cached_tokens": reading.cached_tokens,
                "images": [{"start": span.start, "length": span.length} for span in context.images],
                "busy": reading.busy,
            }
        )

    @routes.post("/{name}/append")
    async def append(name: str, request: Request) -> Response:
        body = await read(request, AppendBody)
        longer = await contexts.append(name, body.contents(), body.expected_length)
        return json_response(asdict(longer))

    @routes.post("/{name}/generate")
    async def generate(name: str, request: Request) -> Response:
        body = await read(request, GenerateBody)
        return CancellableResponse(partial(_send_completion, contexts, name, body))

    @routes.post("/{name}/truncate")
    async def truncate(name: str, request: Request) -> Response:
        body = await read(request, TruncateBody)
        shorter = await contexts.truncate(name, body.length, body.expected_length)
        return json_response(asdict(shorter))

    @routes.post("/{name}/fork")
    async def fork(name: str, request: Request) -> Response:
        body = await read(request, ForkBody)
        return json_response(asdict(await contexts.fork(name, body.id, body.expected_length)))

    @routes.post("/{name}/reset")
    async def reset(name: str, request: Request) -> Response:
        body = await read(request, ChangeBody)
        return json_response(asdict(await contexts.reset(name, body.expected_length)))

    return routes


async def _send_completion(contexts: Contexts, name: str, body: GenerateBody, send: Send) -> None:
    """As /v1/completions does, but the end also gives the context's new length."""

    async def chunks() -> AsyncGenerator[Json, None]:
        async for [delta] in answer:
            for chunk in formatter.chunks(delta):
                yield (chunk | {"length": answer.context.length}) if delta.finish else chunk
        if body.stream_options.include_usage:
            yield formatter.with_usage([])

    async with contexts.generate(name, body.to_request(), body.expected_length) as answer:
        formatter = CompletionFormatter(answer.generation, body, answer.tokenizer)
        if body.stream:
            await send_events(send, chunks(), b"data: [DONE]\n\n")
            return
        choices = await answer.collect()
    await send_json(send, formatter.whole(choices) | {"length": answer.context.length})
