"""Chats and completions, and the routes that describe the server and tokenize."""

from functools import cache, partial
from importlib import metadata

from fastapi import APIRouter, Request, Response
from starlette.types import Send

from instep_core.errors import InvalidRequestError
from instep_router.catalog import Catalog
from instep_router.frontends.error_table import describe
from instep_router.frontends.http.completions.formatters import ChatFormatter, CompletionFormatter
from instep_router.frontends.http.completions.schemas import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    TokenizeBody,
)
from instep_router.frontends.http.shared.body import read_body
from instep_router.frontends.http.shared.errors import error_object
from instep_router.frontends.http.shared.objects import Json
from instep_router.frontends.http.shared.pieces import event_pieces, send_json, send_pieces
from instep_router.frontends.http.shared.sending import (
    CancellableResponse,
    end_stream,
    json_response,
    start_stream,
)
from instep_router.infill.service import Infills
from instep_router.router import Router
from instep_router.types.events import ServedModel
from instep_router.types.request import Request as RouterRequest


def completion_routes(catalog: Catalog, infills: Infills) -> APIRouter:
    routes = APIRouter()
    max_bytes = catalog.config.max_body_bytes

    @routes.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        body = await read_body(request, ChatBody, max_bytes)
        router = await catalog.find(body.model)
        return CancellableResponse(partial(_send_generation, router, body, body.to_request()))

    @routes.post("/v1/completions")
    async def complete(request: Request) -> Response:
        body = await read_body(request, CompletionBody, max_bytes)
        router = await catalog.find(body.model)

        async def answer(send: Send) -> None:
            asked = body.to_request()
            if body.suffix:
                asked = await infills[router].with_suffix(asked, body.suffix)
            await _send_generation(router, body, asked, send)

        return CancellableResponse(answer)

    @routes.get("/v1/models")
    async def models() -> Response:
        return json_response(
            {"object": "list", "data": list(map(model_object, await catalog.models()))}
        )

    @routes.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if not name:
            return await models()
        return json_response(model_object((await catalog.find(name)).model(name)))

    @routes.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body = await read_body(request, TokenizeBody, max_bytes)
        router = await catalog.find(body.model)
        source = body.source()
        if source is None:
            raise InvalidRequestError("Send exactly one of prompt, content and messages.", "prompt")
        tokens = await router.tokenize(
            source, model=body.model, add_special_tokens=body.adds_special_tokens()
        )
        max_context = router.model("").max_context
        return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": max_context})

    @routes.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = await read_body(request, DetokenizeBody, max_bytes)
        router = await catalog.find(body.model)
        text = await router.detokenize(
            body.tokens, model=body.model, skip_special_tokens=body.skip_special_tokens
        )
        return json_response({"prompt": text, "content": text})

    @routes.get("/tokenizer_info")
    async def tokenizer_info(request: Request) -> Response:
        router = await catalog.find(request.query_params.get("model", ""))
        absent = dict.fromkeys(("bos_token", "eos_token", "pad_token"))
        length = {"model_max_length": router.model("").max_context}
        return json_response(absent | router.tokenizer.named_tokens | length)

    @routes.get("/version")
    async def version() -> Response:
        return json_response({"version": _version()})

    return routes


async def _send_generation(
    router: Router, body: GenerationBody, request: RouterRequest, send: Send
) -> None:
    """Runs a chat or a completion, and sends it whole or as server-sent events."""
    with await router.generate(request) as generation:
        kind = ChatFormatter if isinstance(body, ChatBody) else CompletionFormatter
        formatter = kind(generation, body, router.tokenizer)
        if not body.stream:
            await send_json(send, formatter.whole(await generation.collect()))
            return
        await start_stream(send)
        ending: list[Json] = []
        try:
            async for deltas in generation:
                chunks = (chunk for delta in deltas for chunk in formatter.chunks(delta))
                await send_pieces(send, event_pieces(chunks))
            if body.stream_options.include_usage:
                ending.append(formatter.with_usage([]))
        except Exception as error:
            # OpenAI's clients raise on an event like this.
            ending.append(error_object(describe(error)))
        await end_stream(send, *event_pieces(ending), b"data: [DONE]\n\n")


@cache
def _version() -> str:
    return metadata.version("instep")


def model_object(info: ServedModel) -> Json:
    return {
        "id": info.name,
        "object": "model",
        "created": info.created,
        "owned_by": "instep",
        "parent": info.parent,
        "task": info.task,
        "max_model_len": info.max_context,
        "system_fingerprint": info.fingerprint,
    }
