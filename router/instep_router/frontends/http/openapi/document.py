"""Builds the OpenAPI document from a server's routes, and the keys that it asks for."""

import re
from collections.abc import Collection, Iterable
from importlib import metadata
from typing import Any

from fastapi.routing import APIRoute
from starlette.routing import BaseRoute

from instep_router.frontends.http.openapi.operations import OPERATIONS, Operation
from instep_router.frontends.http.openapi.schemas import json_schemas
from instep_router.frontends.http.shared.objects import Json

_DESCRIPTION = (
    "The same request and seed give the same bits, on servers with the same system_fingerprint. "
    "In a body, null means absent. The schemas give each option's type; the server also checks "
    "values, and how options go together."
)
_STREAM = (
    "With stream, server-sent events, and the schema is that of each event's data. "
    "A failure after the first event is sent as an event."
)
_BEARER = {"type": "http", "scheme": "bearer"}
_SECURITY_SCHEMES = {
    "apiKey": _BEARER | {"description": "An API key."},
    "adminKey": _BEARER | {"description": "An administration key."},
    "keyHeader": {
        "type": "apiKey",
        "in": "header",
        "name": "x-api-key",
        "description": "Either key, as Anthropic's clients send it.",
    },
}
_HEADERS = {
    "X-Request-Id": {"description": "Names the request in logs.", "schema": {"type": "string"}},
    "Retry-After": {"description": "Seconds to wait.", "schema": {"type": "integer"}},
}
_ERRORS = {
    "401": "The API key is missing or wrong.",
    "403": "The host name or origin is not listed, or the caller may not administer.",
    "429": "The server is overloaded, or the key is past its limits. Try again.",
    "4XX": "The request is wrong, too large, or names something that does not exist.",
    "503": "No worker is ready, or the server is shutting down. Try again.",
    "5XX": "The request could not be computed.",
}
_RETRYABLE = ("429", "503")


def openapi_document(
    routes: Iterable[BaseRoute], keyless: Collection[str], *, api_keys: bool, admin_keys: bool
) -> Json:
    """`keyless` are the paths that never ask for a key."""
    served = {
        (method, route.path_format)
        for route in routes
        if isinstance(route, APIRoute)
        for method in route.methods or ()
    }
    known = [(tag, *each) for tag, group in OPERATIONS.items() for each in group.items()]
    schemas, components = json_schemas(kind for *_, each in known for kind in _types(each))
    paths: Json = {}
    for tag, name, operation in known:
        path = name.split()[1]
        for method in (name.split()[0], "HEAD"):
            if (method, path) in served:
                keyed = api_keys and path not in keyless
                key = "adminKey" if operation.admin and admin_keys else keyed and "apiKey"
                security: list[Json] = [{key: []}, {"keyHeader": []}] if key else []
                described = _operation(method, path, operation, schemas, keyed=keyed)
                described |= {"tags": [tag], "security": security}
                paths.setdefault(path, {})[method.lower()] = described
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "instep",
            "version": metadata.version("instep"),
            "description": _DESCRIPTION,
        },
        # Relative to this document, so that it holds behind a path prefix.
        "servers": [{"url": "."}],
        "tags": [{"name": tag} for tag in OPERATIONS],
        "paths": paths,
        "components": {
            "schemas": components,
            "headers": _HEADERS,
            "securitySchemes": _SECURITY_SCHEMES,
        },
    }


def _types(operation: Operation) -> list[Any]:
    used = (operation.body, operation.reply, operation.events, operation.error)
    return [kind for kind in (*used, *operation.query.values()) if kind is not None]


def _operation(
    method: str, path: str, operation: Operation, schemas: dict[Any, Json], *, keyed: bool
) -> Json:
    def response(status: str, description: str, types: dict[str, Any]) -> Json:
        headers = _HEADERS if status in _RETRYABLE else ["X-Request-Id"]
        content = {media: {"schema": schemas[kind]} for media, kind in types.items() if kind}
        return {
            "description": description,
            "headers": {name: {"$ref": f"#/components/headers/{name}"} for name in headers},
            **({} if method == "HEAD" else {"content": content}),
        }

    success = f"Success. {_STREAM}" if operation.events else "Success."
    replies = {operation.media_type: operation.reply, "text/event-stream": operation.events}
    responses = {"200": response("200", success, replies)}
    for status, meaning in _ERRORS.items():
        if keyed or status != "401":
            responses[status] = response(status, meaning, {"application/json": operation.error})
    in_path = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"{(\w+)}", path)
    ]
    in_query = [
        {"name": name, "in": "query", "schema": schemas[kind]}
        for name, kind in operation.query.items()
    ]
    described = {
        "operationId": "_".join(re.findall(r"\w+", f"{method.lower()} {path}")),
        "summary": operation.summary,
        "parameters": in_path + in_query,
        "responses": responses,
    }
    if operation.body:
        described["requestBody"] = {
            "required": not operation.body_optional,
            "content": {"application/json": {"schema": schemas[operation.body]}},
        }
    return described
