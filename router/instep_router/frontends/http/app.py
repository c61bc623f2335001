"""The HTTP application: the routes of every API, the probes and the middleware."""

from dataclasses import replace

from fastapi import FastAPI, Request, Response
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException

from instep_core.errors import InvalidRequestError, UnavailableError, quote
from instep_router.access.cors import Cors
from instep_router.catalog import Catalog
from instep_router.contexts.service import Contexts
from instep_router.frontends.error_table import describe
from instep_router.frontends.http.adapters import adapter_routes
from instep_router.frontends.http.anthropic.routes import anthropic_routes
from instep_router.frontends.http.cluster import cluster_routes
from instep_router.frontends.http.completions.routes import completion_routes
from instep_router.frontends.http.contexts.routes import context_routes
from instep_router.frontends.http.forwarding import Forwarding
from instep_router.frontends.http.llama.routes import infill_routes
from instep_router.frontends.http.middleware import RequestMiddleware, keyless_paths
from instep_router.frontends.http.openapi.routes import openapi_routes
from instep_router.frontends.http.pooling.routes import pooling_routes
from instep_router.frontends.http.refusals import refusal_object
from instep_router.frontends.http.responses.routes import response_routes
from instep_router.frontends.http.shared.sending import (
    json_response,
)
from instep_router.frontends.http.ui.routes import ui_routes
from instep_router.infill.service import Infills
from instep_router.limits.validation import suggest
from instep_router.observability.access_log import AccessLog
from instep_router.responses.store import ResponseStore


def create_app(
    catalog: Catalog,
    contexts: Contexts,
    infills: Infills,
    access_log: AccessLog,
    responses: ResponseStore,
) -> FastAPI:
    # Bodies are read by hand, within limits, so FastAPI's own document would describe nothing.
    app = FastAPI(openapi_url=None)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health(request: Request) -> Response:
        if model := request.query_params.get("model"):
            (await catalog.find(model)).require_serving()
        elif not catalog.release.in_service(catalog.serving):
            catalog.require_serving()
            raise UnavailableError(
                "This router takes over when the older routers of its release have no workers left."
            )
        return json_response({"status": "ok"})

    @app.api_route("/live", methods=["GET", "HEAD"])
    async def live() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(catalog.registry), media_type=content_type)

    for routes in (
        anthropic_routes(catalog),
        completion_routes(catalog, infills),
        response_routes(catalog, responses),
        cluster_routes(catalog),
        pooling_routes(catalog),
        adapter_routes(catalog),
        context_routes(catalog.config, contexts),
        infill_routes(catalog, infills),
        openapi_routes(app.routes, catalog.config.access, keyless_paths(catalog.config)),
        *([] if catalog.config.no_ui else [ui_routes()]),
    ):
        # `include_router` would hide their paths from the hint for an unknown route.
        app.router.routes.extend(routes.routes)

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
        failure = replace(
            describe(InvalidRequestError(message)), code=code, http_status=error.status_code
        )
        refusal = refusal_object(request.scope, failure)
        return json_response(refusal, failure.http_status, error.headers)

    app.add_middleware(
        Forwarding, release=catalog.release, max_body_bytes=catalog.config.max_body_bytes
    )
    # Inside Starlette's own handler of errors, which would log their text.
    app.add_middleware(RequestMiddleware, config=catalog.config, access_log=access_log)
    # Outermost: a preflight request has no key, and a page has to be able to read refusals.
    app.add_middleware(Cors, sites=catalog.config.access.sites)
    return app
