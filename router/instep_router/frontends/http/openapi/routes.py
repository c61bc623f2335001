"""Serves the OpenAPI document."""

import asyncio
from collections.abc import Collection, Sequence
from functools import cache

import orjson
from fastapi import APIRouter, Response
from starlette.routing import BaseRoute

from instep_router.access.config import Access


def openapi_routes(
    described: Sequence[BaseRoute], access: Access, keyless: Collection[str]
) -> APIRouter:
    """`described` is read at the first request, so it may still grow."""
    routes = APIRouter()
    building = asyncio.Lock()

    @cache
    def document(api_keys: bool, admin_keys: bool) -> bytes:
        # Imported here, so that a router's start does not pay for a hundred more models.
        from instep_router.frontends.http.openapi.document import openapi_document

        return orjson.dumps(
            openapi_document(described, keyless, api_keys=api_keys, admin_keys=admin_keys)
        )

    @routes.get("/openapi.json")
    async def openapi() -> Response:
        async with building:
            built = await asyncio.to_thread(
                document, bool(access.api_keys), bool(access.admin_keys)
            )
        return Response(built, media_type="application/json")

    return routes
