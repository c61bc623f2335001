"""`instep.v1.InfillService`."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from instep_proto.v1 import infill_pb2 as pb
from instep_proto.v1.infill_pb2_grpc import InfillServiceServicer
from instep_router.catalog import Catalog
from instep_router.frontends.grpc.requests import read_options, read_resume
from instep_router.frontends.grpc.responses import stream_responses, unary_response
from instep_router.infill.prompt import File, Gap
from instep_router.infill.service import MAX_FILES, Infills
from instep_router.limits.validation import check_count
from instep_router.router import Router
from instep_router.types.request import Request


class InfillService(InfillServiceServicer):
    def __init__(self, catalog: Catalog, infills: Infills) -> None:
        self._catalog = catalog
        self._infills = infills

    async def Infill(self, request: pb.InfillRequest, context: object) -> pb.InfillResponse:
        router, asked, truncated = await self._prepare(request)
        kind = partial(pb.InfillResponse, truncated=truncated)
        return await unary_response(router, asked, kind)

    async def StreamInfill(
        self, request: pb.StreamInfillRequest, context: object
    ) -> AsyncIterator[pb.StreamInfillResponse]:
        router, asked, truncated = await self._prepare(request)
        asked = replace(asked, resume=read_resume(request))
        kind = partial(pb.StreamInfillResponse, truncated=truncated)
        async with aclosing(stream_responses(router, asked, kind)) as responses:
            async for response in responses:
                yield response

    async def _prepare(
        self, request: pb.InfillRequest | pb.StreamInfillRequest
    ) -> tuple[Router, Request, bool]:
        # Before they are copied, since an empty file takes only two bytes of a message.
        check_count("files", len(request.files), MAX_FILES)
        files = [File(file.name, file.text) for file in request.files]
        gap = Gap(prefix=request.prefix, suffix=request.suffix, files=files)
        router = await self._catalog.find(request.model)
        options = read_options(request.options)
        return router, *await self._infills[router].prepare(gap, options, request.model)
