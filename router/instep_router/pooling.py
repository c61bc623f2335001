"""Embeds and reranks through a router. The workers' results get their last, cheap steps here."""

import decimal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from instep_core.checkpoint.pooling import PoolingModel
from instep_core.errors import EngineError
from instep_router.requests.packs import PackState
from instep_router.router import Router
from instep_router.types.pooling import Embed, Rerank
from instep_router.types.request import Request, RequestOptions

# A platform's `exp` may round in its own way. This one is the same everywhere.
_EXACT = decimal.Context(prec=20, traps=[])


@dataclass(frozen=True, slots=True)
class Receipt:
    """What every reply says about itself."""

    id: str
    model: str
    created: int
    fingerprint: str
    prompt_tokens: int
    truncated: int
    """How many texts were cut."""


@asynccontextmanager
async def embed(
    router: Router, model: str, asked: Embed, options: RequestOptions
) -> AsyncIterator[tuple[Receipt, NDArray[np.float32]]]:
    """A row for each input. Send them inside the block, so that the queue bounds unread ones."""
    async with _run(router, model, asked, options) as (receipt, vectors):
        assert router.pooling is not None
        yield receipt, _resized(vectors, router.pooling, asked)


@asynccontextmanager
async def rerank(
    router: Router, model: str, asked: Rerank, options: RequestOptions
) -> AsyncIterator[tuple[Receipt, list[tuple[int, float]]]]:
    """Each document's index and score, best first. Ties keep the caller's order."""
    async with _run(router, model, asked, options) as (receipt, logits):
        assert router.pooling is not None
        ranked = sorted(enumerate(logits[:, 0].tolist()), key=lambda pair: -pair[1])
        ranked = ranked[: asked.top_n or None]
        if router.pooling.sigmoid if asked.sigmoid is None else asked.sigmoid:
            ranked = [(index, _sigmoid(logit)) for index, logit in ranked]
        yield receipt, ranked


@asynccontextmanager
async def _run(
    router: Router, model: str, asked: Embed | Rerank, options: RequestOptions
) -> AsyncIterator[tuple[Receipt, NDArray[np.float32]]]:
    request = Request(model=model, prompts=(), options=options, pooling=asked)
    with await router.generate(request) as generation:
        await generation.collect()
        packs = [choice for choice in generation.choices if isinstance(choice, PackState)]
        count = len(asked.inputs if isinstance(asked, Embed) else asked.documents)
        vectors = np.frombuffer(b"".join(pack.take() for pack in packs), "<f4").reshape(count, -1)
        if not np.isfinite(vectors).all():
            raise EngineError(
                "The model computed a value that is not a number. "
                "Its weights may be damaged, or may need --dtype float32."
            )
        truncated = sum(pack.truncated for pack in packs)
        router.metrics.pooled_texts.inc(count)
        router.metrics.truncated_texts.inc(truncated)
        receipt = Receipt(
            generation.id,
            generation.model,
            generation.created,
            generation.fingerprint,
            generation.usage.prompt_tokens,
            truncated,
        )
        yield receipt, vectors


def _resized(
    vectors: NDArray[np.float32], model: PoolingModel, asked: Embed
) -> NDArray[np.float32]:
    """Keeps the leading dimensions, and normalizes where the worker's result is not of length 1."""
    kept = vectors[:, : asked.dimensions or model.default_dimensions]
    rescale = kept.shape != vectors.shape if model.normalized else asked.normalize
    if rescale:
        # `cumsum` adds in one order, whatever the processor and the number of rows.
        lengths = np.sqrt(np.cumsum(np.square(kept, dtype=np.float64), axis=1)[:, -1:])
        kept = kept / np.maximum(lengths, 1e-12)
    return np.ascontiguousarray(kept, "<f4")


def _sigmoid(logit: float) -> float:
    return 1 / (1 + float(_EXACT.exp(decimal.Decimal.from_float(-logit))))
