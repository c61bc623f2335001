"""The HTTP routes."""

from dataclasses import replace
from functools import partial

from fastapi import FastAPI, Request, Response
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException
from starlette.types import Send

from instep_core.errors import InvalidRequestError, quote
from instep_router.access.cors import Cors
from instep_router.contexts.service import Contexts
from instep_router.frontends.error_table import describe
from instep_router.frontends.http.body import read_body
from instep_router.frontends.http.cluster import cluster_routes
from instep_router.frontends.http.contexts import context_routes
from instep_router.frontends.http.formatters import Json, error_object
from instep_router.frontends.http.infill import infill_routes
from instep_router.frontends.http.middleware import RequestMiddleware
from instep_router.frontends.http.responses import (
    CancellableResponse,
    json_response,
    send_generation,
)
from instep_router.frontends.http.schemas import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)
from instep_router.infill.service import Infill
from instep_router.limits.validation import suggest
from instep_router.observability.access_log import AccessLog
from instep_router.router import Router
from instep_router.types.events import ServedModel


def create_app(
    router: Router, contexts: Contexts, infill: Infill, access_log: AccessLog
) -> FastAPI:
    # Bodies are read by hand, within limits, so a generated schema would describe nothing.
    app = FastAPI(openapi_url=None)
    max_bytes = router.config.max_body_bytes

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        body = await read_body(request, ChatBody, max_bytes)
        return CancellableResponse(partial(send_generation, router, body, body.to_request()))

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        body = await read_body(request, CompletionBody, max_bytes)

        async def answer(send: Send) -> None:
            asked = body.to_request()
            if body.suffix:
                asked = await infill.with_suffix(asked, body.suffix)
            await send_generation(router, body, asked, send)

        return CancellableResponse(answer)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [_model(info) for info in router.models()]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(_model(router.model(name))) if name else await models()

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body = await read_body(request, TokenizeBody, max_bytes)
        source = body.source()
        if source is None:
            raise InvalidRequestError("Send exactly one of prompt, content and messages.", "prompt")
        tokens = await router.tokenize(
            source, model=body.model, add_special_tokens=body.adds_special_tokens()
        )
        max_context = router.model("").max_context
        return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": max_context})

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = await read_body(request, DetokenizeBody, max_bytes)
        text = await router.detokenize(
            body.tokens, model=body.model, skip_special_tokens=body.skip_special_tokens
        )
        return json_response({"prompt": text, "content": text})

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        router.require_serving()
        return json_response({"status": "ok"})

    @app.api_route("/live", methods=["GET", "HEAD"])
    async def live() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(router.metrics.registry), media_type=content_type)

    for routes in (
        cluster_routes(router),
        context_routes(router, contexts),
        infill_routes(router, infill),
    ):
        app.include_router(routes)

    @app.exception_handler(HTTPException)
    async def wrong_route(request: Request, error: HTTPException) -> Response:
        path = request.scope["path"]
        if error.status_code == 405:
            code = "method_not_allowed"
            allowed = (error.headers or {}).get("Allow")
            message = f"{quote(path)} does not take {request.method}; expected {allowed}."
        else:
            code = "unknown_route"
            paths = (getattr(route, "path", "") for route in app.routes)
            message = f"There is no route {quote(path)}.{suggest(path, paths)}"
        failure = replace(describe(InvalidRequestError(message)), code=code)
        return json_response(error_object(failure), error.status_code, error.headers)

    # Inside Starlette's own handler of errors, which would log their text.
    app.add_middleware(RequestMiddleware, config=router.config, access_log=access_log)
    # Outermost: a preflight request has no key, and a page has to be able to read refusals.
    app.add_middleware(Cors, sites=router.config.access.sites)
    return app


def _model(info: ServedModel) -> Json:
    return {
        "id": info.name,
        "object": "model",
        "created": info.created,
        "owned_by": "instep",
        "max_model_len": info.max_context,
        "system_fingerprint": info.fingerprint,
    }
