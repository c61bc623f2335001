"""`instep.v1.EmbeddingService`."""

from typing import Any

from instep_core.errors import InvalidRequestError
from instep_proto.v1 import embedding_pb2 as pb
from instep_proto.v1.embedding_pb2_grpc import EmbeddingServiceServicer
from instep_router import pooling
from instep_router.catalog import Catalog
from instep_router.limits.validation import check_count
from instep_router.requests.packs import MAX_TEXTS
from instep_router.types.pooling import Embed, Rerank, Side, TextOptions
from instep_router.types.request import RequestOptions

_SIDES: dict[int, Side | None] = {
    pb.TRUNCATION_UNSPECIFIED: None,
    pb.TRUNCATION_END: "end",
    pb.TRUNCATION_START: "start",
}


class EmbeddingService(EmbeddingServiceServicer):
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    async def Embed(self, request: pb.EmbedRequest, context: object) -> pb.EmbedResponse:
        if request.texts and request.token_ids:
            raise InvalidRequestError("Send texts or token_ids, not both.", "token_ids")
        field = "token_ids" if request.token_ids else "texts"
        # Before they are copied, since an empty one takes only two bytes of a message.
        check_count(field, len(request.texts or request.token_ids), MAX_TEXTS, "texts")
        asked = Embed(
            inputs=list(request.texts) or [each.ids for each in request.token_ids],
            field=field,
            text=_text_options(request.options),
            add_special_tokens=_optional(request, "add_special_tokens"),
            dimensions=_optional(request, "dimensions"),
            normalize=request.normalize or None,
        )
        router = await self._catalog.find(request.model)
        options = _options(request.options)
        async with pooling.embed(router, request.model, asked, options) as (receipt, vectors):
            return pb.EmbedResponse(
                **_fields(receipt), dimensions=vectors.shape[1], vectors=vectors.tobytes()
            )

    async def Rerank(self, request: pb.RerankRequest, context: object) -> pb.RerankResponse:
        check_count("documents", len(request.documents), MAX_TEXTS, "texts")
        asked = Rerank(
            query=request.query,
            documents=list(request.documents),
            text=_text_options(request.options),
            top_n=request.top_n,
            sigmoid=_optional(request, "sigmoid"),
        )
        router = await self._catalog.find(request.model)
        options = _options(request.options)
        async with pooling.rerank(router, request.model, asked, options) as (receipt, ranked):
            results = [
                pb.RankedDocument(index=index, relevance_score=score) for index, score in ranked
            ]
            return pb.RerankResponse(**_fields(receipt), results=results)


def _optional(message: Any, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None


def _options(options: pb.PoolingOptions) -> RequestOptions:
    return RequestOptions(priority=options.priority, system_fingerprint=options.system_fingerprint)


def _text_options(options: pb.PoolingOptions) -> TextOptions:
    if options.truncate not in _SIDES:
        known = ", ".join(pb.Truncation.keys())
        raise InvalidRequestError(
            f"truncate is {options.truncate}; expected one of {known}.", "options.truncate"
        )
    return TextOptions(
        prompt=_optional(options, "prompt"),
        prompt_name=_optional(options, "prompt_name"),
        truncate=_SIDES[options.truncate],
        max_tokens=_optional(options, "max_tokens"),
    )


def _fields(receipt: pooling.Receipt) -> dict[str, Any]:
    return {
        "id": receipt.id,
        "model": receipt.model,
        "system_fingerprint": receipt.fingerprint,
        "prompt_tokens": receipt.prompt_tokens,
        "truncated": receipt.truncated,
    }
