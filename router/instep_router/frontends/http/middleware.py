"""What every HTTP request passes through: an id, access checks, and the access log."""

import contextlib
import math

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from instep_core.errors import AuthenticationError
from instep_router.access.gate import check_host, check_origin, identify, is_local
from instep_router.access.request_context import REQUEST_ID_HEADER, Caller, RequestContext, serving
from instep_router.access.sites import own_names
from instep_router.config import RouterConfig
from instep_router.frontends.error_table import describe
from instep_router.frontends.http.anthropic.errors import speaks_anthropic
from instep_router.frontends.http.refusals import refusal_object
from instep_router.frontends.http.shared.sending import json_response
from instep_router.frontends.http.ui.routes import PAGE_PATH
from instep_router.observability.access_log import AccessLog
from instep_router.release.peer import WROTE

_PROBES = frozenset({"/health", "/live", "/metrics"})


def keyless_paths(config: RouterConfig) -> frozenset[str]:
    """The page holds nothing of the server's, and has to load before it can ask for a key."""
    return _PROBES if config.no_ui else _PROBES | {PAGE_PATH}


class RequestMiddleware:
    """ASGI middleware that opens the request's context and turns errors into responses."""

    def __init__(self, app: ASGIApp, config: RouterConfig, access_log: AccessLog) -> None:
        self._app = app
        self._access = config.access
        self._own_names = own_names(config.host)
        self._keyless = keyless_paths(config)
        self._access_log = access_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = {k.decode("latin-1"): v.decode("latin-1") for k, v in scope["headers"]}
        request_context = RequestContext.of(headers)
        probe = scope["path"] in _PROBES
        started = answered = False

        async def pass_on(message: Message) -> None:
            nonlocal started, answered
            if not started:
                started = True
                named = (REQUEST_ID_HEADER.encode(), request_context.request_id.encode())
                message["headers"] = [*message["headers"], named]
                if speaks_anthropic(scope["path"], headers):
                    message["headers"].append((b"request-id", named[1]))
            elif not message.get("more_body"):
                answered = True
            await send(message)

        with serving(request_context):
            try:
                # Load balancers and scrapers ask for the probes under any name.
                if not probe:
                    check_host(self._access, headers.get("host"), self._own_names)
                check_origin(self._access, headers)
                if scope["path"] not in self._keyless:
                    request_context.caller = self._identify(scope, headers)
                await self._app(scope, receive, pass_on)
            except Exception as error:
                response = _refusal(scope, error)
                if request_context.wrote:
                    response.headers[WROTE] = "1"
                if not started:
                    await response(scope, receive, pass_on)
            finally:
                if not probe:
                    self._access_log.record(
                        request_context, "http", _route(scope), answered=answered
                    )

    def _identify(self, scope: Scope, headers: dict[str, str]) -> Caller:
        peer, _ = scope.get("client") or ("", 0)
        local = is_local(self._access, peer, headers.get("host", ""), headers)
        authorization = headers.get("authorization")
        if (key := headers.get("x-api-key")) is None:
            return identify(self._access, authorization, local=local)
        # Anthropic's clients may send both, one of them with a key that is not meant for us.
        if authorization is not None:
            with contextlib.suppress(AuthenticationError):
                return identify(self._access, authorization, local=local)
        return identify(self._access, f"Bearer {key}", local=local)


def _refusal(scope: Scope, error: Exception) -> Response:
    failure = describe(error)
    headers = {}
    if failure.retry_after is not None:
        headers["Retry-After"] = str(math.ceil(failure.retry_after))
    if failure.http_status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return json_response(refusal_object(scope, failure), failure.http_status, headers)


def _route(scope: Scope) -> str:
    """The pattern, since the path itself is the caller's text."""
    return f"{scope['method']} {getattr(scope.get('route'), 'path', '')}".rstrip()
