"""The standard health service, read straight from the router's state."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import (  # type: ignore[import-untyped]
    HealthCheckRequest,
    HealthCheckResponse,
    HealthListResponse,
)

from instep_router.catalog import Catalog


class HealthService:
    def __init__(self, catalog: Catalog, services: Sequence[str]) -> None:
        self._catalog = catalog
        self._services = {"", *services}

    async def Check(
        self, request: HealthCheckRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> HealthCheckResponse:
        if request.service not in self._services:
            await context.abort(
                grpc.StatusCode.NOT_FOUND,
                f"Unknown service; expected one of {sorted(self._services)}.",
            )
        return _status(self._catalog.in_service)

    async def List(self, request: object, context: object) -> HealthListResponse:
        status = _status(self._catalog.in_service)
        return HealthListResponse(statuses=dict.fromkeys(self._services, status))

    async def Watch(
        self, request: HealthCheckRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> None:
        if request.service not in self._services:
            await context.write(HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN))
            # The standard keeps such a call open, in case the service appears.
            await asyncio.Event().wait()
        async with contextlib.aclosing(self._catalog.watch_health()) as changes:
            async for serving in changes:
                await context.write(_status(serving))


def _status(serving: bool) -> HealthCheckResponse:
    return HealthCheckResponse(
        status=HealthCheckResponse.SERVING if serving else HealthCheckResponse.NOT_SERVING
    )
