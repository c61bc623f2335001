"""Lets the pages in `--allowed-origins` read replies, and answers their preflight requests."""

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from instep_router.access.request_context import REQUEST_ID_HEADER
from instep_router.access.sites import Sites


class Cors:
    """Other origins pass through, preflight included, to be refused and logged further in."""

    def __init__(self, app: ASGIApp, sites: Sites) -> None:
        self._app = app
        self._sites = sites
        self._with_cors = CORSMiddleware(
            app,
            allow_origin_regex=".*",
            allow_methods=["*"],
            # OpenAI's client sends a dozen headers of its own.
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=[REQUEST_ID_HEADER, "request-id", "retry-after"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        origin = Headers(scope=scope).get("origin")
        listed = origin is not None and self._sites.allows_origin(origin)
        await (self._with_cors if listed else self._app)(scope, receive, send)
