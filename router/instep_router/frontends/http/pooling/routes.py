"""The routes that embed and rerank."""

from base64 import b64encode
from collections.abc import Iterator

import numpy as np
from fastapi import APIRouter, Request, Response
from numpy.typing import NDArray
from starlette.types import Send

from instep_router import pooling
from instep_router.catalog import Catalog
from instep_router.frontends.http.pooling.schemas import (
    CohereEmbedBody,
    EmbeddingsBody,
    Encoding,
    RerankBody,
)
from instep_router.frontends.http.shared.body import read_body
from instep_router.frontends.http.shared.objects import Json
from instep_router.frontends.http.shared.pieces import LazyArray, send_json
from instep_router.frontends.http.shared.sending import CancellableResponse

_BATCH = 16


def pooling_routes(catalog: Catalog) -> APIRouter:
    routes = APIRouter()
    max_bytes = catalog.config.max_body_bytes

    @routes.post("/v1/embeddings")
    async def embeddings(request: Request) -> Response:
        body = await read_body(request, EmbeddingsBody, max_bytes)
        router = await catalog.find(body.model)
        asked, options = body.to_request(), body.options()

        async def answer(send: Send) -> None:
            async with pooling.embed(router, body.model, asked, options) as (receipt, vectors):
                data = (
                    {"object": "embedding", "index": index, "embedding": vector}
                    for index, vector in enumerate(_encoded(vectors, body.encoding_format))
                )
                listed = {"object": "list", "data": LazyArray(data, _BATCH)}
                await send_json(send, _envelope("embd", receipt) | listed)

        return CancellableResponse(answer)

    @routes.post("/v1/embed")
    @routes.post("/v2/embed")
    async def cohere_embed(request: Request) -> Response:
        body = await read_body(request, CohereEmbedBody, max_bytes)
        router = await catalog.find(body.model)
        asked, options = body.to_request(), body.options()
        by_type = body.embedding_types or request.scope["path"].startswith("/v2")

        async def answer(send: Send) -> None:
            async with pooling.embed(router, body.model, asked, options) as (receipt, vectors):
                encoded = {
                    encoding: LazyArray(_encoded(vectors, encoding), _BATCH)
                    for encoding in body.embedding_types or ["float"]
                }
                reply = {
                    "response_type": "embeddings_by_type" if by_type else "embeddings_floats",
                    "embeddings": encoded if by_type else encoded["float"],
                    "texts": LazyArray(body.texts, _BATCH),
                    "meta": {"billed_units": {"input_tokens": receipt.prompt_tokens}},
                }
                await send_json(send, _envelope("embd", receipt) | reply)

        return CancellableResponse(answer)

    @routes.post("/rerank")
    @routes.post("/v1/rerank")
    @routes.post("/v2/rerank")
    async def rerank(request: Request) -> Response:
        body = await read_body(request, RerankBody, max_bytes)
        router = await catalog.find(body.model)
        asked, options = body.to_request(), body.options()

        def result(index: int, score: float) -> Json:
            shown = {"document": {"text": body.documents[index]}} if body.return_documents else {}
            return {"index": index, "relevance_score": score, **shown}

        async def answer(send: Send) -> None:
            async with pooling.rerank(router, body.model, asked, options) as (receipt, ranked):
                results = LazyArray((result(*each) for each in ranked), _BATCH)
                await send_json(send, _envelope("rerank", receipt) | {"results": results})

        return CancellableResponse(answer)

    return routes


def _envelope(prefix: str, receipt: pooling.Receipt) -> Json:
    return {
        "id": f"{prefix}-{receipt.id}",
        "created": receipt.created,
        "model": receipt.model,
        "system_fingerprint": receipt.fingerprint,
        "usage": {"prompt_tokens": receipt.prompt_tokens, "total_tokens": receipt.prompt_tokens},
        "truncated": receipt.truncated,
    }


def _encoded(vectors: NDArray[np.float32], encoding: Encoding) -> Iterator[object]:
    """Floats are written with all of their digits, so that both encodings read back equal."""
    for row in vectors:
        yield b64encode(row.tobytes()).decode() if encoding == "base64" else row.tolist()
