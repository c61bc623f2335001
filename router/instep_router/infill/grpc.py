"""`instep.v1.InfillService`."""

from collections.abc import AsyncIterator

from instep_proto.v1 import infill_pb2 as pb
from instep_proto.v1.infill_pb2_grpc import InfillServiceServicer
from instep_router.checks import check_count
from instep_router.grpc.choices import reply_fields
from instep_router.grpc.requests import read_options
from instep_router.infill.layout import File, Gap
from instep_router.infill.service import MAX_FILES, Infill
from instep_router.request import Request
from instep_router.router import Router


class InfillService(InfillServiceServicer):
    def __init__(self, router: Router, infill: Infill) -> None:
        self._router = router
        self._infill = infill

    async def Infill(self, request: pb.InfillRequest, context: object) -> pb.InfillResponse:
        asked, truncated = await self._prepare(request)
        with await self._router.generate(asked) as generation:
            deltas = await generation.collect()
        fields = await reply_fields(generation, deltas, self._router.tokenizer, last=True)
        return pb.InfillResponse(truncated=truncated, **fields)

    async def StreamInfill(
        self, request: pb.StreamInfillRequest, context: object
    ) -> AsyncIterator[pb.StreamInfillResponse]:
        asked, truncated = await self._prepare(request)
        with await self._router.generate(asked) as generation:
            async for deltas in generation:
                fields = await reply_fields(generation, deltas, self._router.tokenizer)
                yield pb.StreamInfillResponse(truncated=truncated, **fields)
        fields = await reply_fields(generation, (), self._router.tokenizer, last=True)
        yield pb.StreamInfillResponse(truncated=truncated, **fields)

    async def _prepare(
        self, request: pb.InfillRequest | pb.StreamInfillRequest
    ) -> tuple[Request, bool]:
        # Before they are copied, since an empty file takes only two bytes of a message.
        check_count("files", len(request.files), MAX_FILES)
        files = [File(file.name, file.text) for file in request.files]
        gap = Gap(prefix=request.prefix, suffix=request.suffix, files=files)
        return await self._infill.prepare(gap, read_options(request.options), request.model)
