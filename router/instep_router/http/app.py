"""The HTTP routes."""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace

import orjson
from fastapi import FastAPI, Request, Response
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException

from instep_core.errors import InstepError, InvalidRequestError
from instep_router.checks import quote, suggest
from instep_router.error_table import describe
from instep_router.events import ModelCard, WorkerStatus
from instep_router.http.answer import Answer
from instep_router.http.body import read_body
from instep_router.http.replies import Json, error_object
from instep_router.http.schemas import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from instep_router.router import Router


def create_app(router: Router) -> FastAPI:
    # Bodies are read by hand, within limits, so a generated schema would describe nothing.
    app = FastAPI(openapi_url=None)
    max_bytes = router.config.max_body_bytes

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return Answer(router, await read_body(request, ChatBody, max_bytes))

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return Answer(router, await read_body(request, CompletionBody, max_bytes))

    @app.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [_model(card) for card in router.models()]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return _json(_model(router.model(name))) if name else await models()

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
        return _json({"tokens": tokens, "count": len(tokens), "max_model_len": max_context})

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = await read_body(request, DetokenizeBody, max_bytes)
        text = await router.detokenize(
            body.tokens, model=body.model, skip_special_tokens=body.skip_special_tokens
        )
        return _json({"prompt": text, "content": text})

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        router.require_serving()
        return _json({"status": "ok"})

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(router.metrics.registry), media_type=content_type)

    @app.get("/v1/cluster")
    async def cluster() -> Response:
        workers = [_worker(status) for status in router.cluster()]
        return _json(
            {"model": router.config.model_name, "serving": router.serving, "workers": workers}
        )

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
        return _json(error_object(failure), error.status_code, error.headers)

    app.add_exception_handler(InstepError, _refuse)
    app.add_exception_handler(Exception, _refuse)
    return app


async def _refuse(_: Request, error: Exception) -> Response:
    failure = describe(error)
    headers = {}
    if failure.retry_after is not None:
        headers["Retry-After"] = str(math.ceil(failure.retry_after))
    return _json(error_object(failure), failure.http_status, headers)


def _json(content: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(orjson.dumps(content), status, headers, "application/json")


def _model(card: ModelCard) -> Json:
    return {
        "id": card.name,
        "object": "model",
        "created": card.created,
        "owned_by": "instep",
        "max_model_len": card.max_context,
        "system_fingerprint": card.fingerprint,
    }


def _worker(status: WorkerStatus) -> Json:
    info = asdict(status.info) if status.info else {"pid": None}
    return {"id": status.id, "state": status.state, **info, **asdict(status.load)}
