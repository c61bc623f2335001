"""Embeds or reranks any number of texts, in as many requests as the server's limits need."""

import asyncio
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

from instep._api.arguments import build, entries, given_options, wrong
from instep._api.limiter import AdaptiveLimiter
from instep._api.options import EmbedOptions, PoolingOptions, RerankOptions
from instep._api.results import Embeddings, RankedDocument, Ranking
from instep._api.transport import Transport
from instep_core.errors import InvalidRequestError
from instep_proto.v1 import embedding_pb2 as pb

Texts = str | Sequence[int] | Iterable[str] | Iterable[Sequence[int]]

# For one request. A character is at most four tokens, so no request passes the server's limits.
_MAX_TEXTS = 512
_MAX_CHARACTERS = 120_000
_AT_ONCE = 8
_SIDES = {True: pb.TRUNCATION_END, "end": pb.TRUNCATION_END, "start": pb.TRUNCATION_START}
_INDEXED = re.compile(r"\b(?:texts|token_ids|(documents))\[(\d+)\]")


async def embed(transport: Transport, texts: Texts, options: Mapping[str, object]) -> Embeddings:
    import numpy as np  # Only now, since the command line imports this module.

    fields = _fields(options, EmbedOptions)
    items = [texts] if isinstance(texts, str) else [item for _, item in entries("texts", texts)]
    if items and isinstance(items[0], Integral):
        items = [items]
    if items and not isinstance(items[0], str):
        lists = [_token_ids(f"texts[{index}]", item) for index, item in enumerate(items)]
        name, inputs, sizes = "token_ids", list[Any](lists), [len(each.ids) for each in lists]
    else:
        name, inputs = "texts", _strings("texts", items)
        sizes = [len(text) + len(fields["options"].prompt) for text in inputs]
    parts = await _call_in_parts(
        transport, sizes, lambda part: build(pb.EmbedRequest, **fields, **{name: inputs[part]})
    )
    replies = [reply for _, reply in parts]
    data = bytearray().join(reply.vectors for reply in replies)
    vectors = np.frombuffer(data, "<f4").reshape(-1, replies[0].dimensions)
    return Embeddings(vectors=vectors, **_totals(replies))


async def rerank(
    transport: Transport, query: str, documents: Iterable[str], options: Mapping[str, object]
) -> Ranking:
    fields = _fields(options, RerankOptions)
    if not isinstance(query, str):
        raise wrong("query", query, "a string")
    texts = _strings("documents", [item for _, item in entries("documents", documents)])
    beside = len(query) + len(fields["options"].prompt)
    parts = await _call_in_parts(
        transport,
        [beside + len(text) for text in texts],
        lambda part: build(pb.RerankRequest, **fields, query=query, documents=texts[part]),
    )
    results = [
        RankedDocument(
            index=(index := start + each.index),
            relevance_score=each.relevance_score,
            text=texts[index],
        )
        for start, reply in parts
        for each in reply.results
    ]
    results.sort(key=lambda result: -result.relevance_score)
    best = tuple(results[: fields.get("top_n") or None])
    return Ranking(results=best, **_totals([reply for _, reply in parts]))


def _fields(options: Mapping[str, object], known: type) -> dict[str, Any]:
    given = given_options(options, known)
    shared = {name: given.pop(name) for name in PoolingOptions.__annotations__ if name in given}
    if (side := shared.pop("truncate", False)) is not False:
        if not isinstance(side, bool | str) or side not in _SIDES:
            raise wrong("truncate", side, "True, False, 'end' or 'start'")
        shared["truncate"] = _SIDES[side]
    model = {"model": shared.pop("model")} if "model" in shared else {}
    return given | model | {"options": build(pb.PoolingOptions, **shared)}


def _strings(field: str, items: Sequence[Any]) -> list[Any]:
    for index, item in enumerate(items):
        if not isinstance(item, str):
            raise wrong(f"{field}[{index}]", item, "a string")
    return list(items)


def _token_ids(field: str, item: object) -> pb.TokenIds:
    try:
        return build(pb.TokenIds, ids=() if item is None else item)
    except InvalidRequestError:
        raise wrong(field, item, "a string or a list of token ids, like the others") from None


async def _call_in_parts(
    transport: Transport, sizes: Sequence[int], request_for: Callable[[slice], Any]
) -> list[tuple[int, Any]]:
    """Each part's first index and reply. All have the fingerprint that the first one got."""
    first, *others = _parts(sizes)
    limiter, waiting = AdaptiveLimiter(), iter(others)
    replies: dict[int, Any] = {}

    async def call(part: slice) -> None:
        request = request_for(part)
        if replies:
            request.options.system_fingerprint = replies[0].system_fingerprint
        try:
            # As with `chat` and `chat_batch`, only a long job waits for room in the queue.
            send = (
                limiter.run(lambda: transport.call(request)) if others else transport.call(request)
            )
            replies[part.start] = await send
        except InvalidRequestError as error:
            raise _renumbered(error, part.start) from None

    async def work() -> None:
        for part in waiting:
            await call(part)

    await call(first)
    try:
        async with asyncio.TaskGroup() as workers:
            for _ in range(min(len(others), _AT_ONCE)):
                workers.create_task(work())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return sorted(replies.items())


def _parts(sizes: Sequence[int]) -> Iterator[slice]:
    start = total = 0
    for index, size in enumerate(sizes):
        if index > start and (index - start == _MAX_TEXTS or total + size > _MAX_CHARACTERS):
            yield slice(start, index)
            start, total = index, 0
        total += size
    yield slice(start, len(sizes))


def _renumbered(error: InvalidRequestError, start: int) -> InvalidRequestError:
    """Names a text by its place in the caller's list, and not in its request."""

    def shift(text: str) -> str:
        return _INDEXED.sub(lambda found: f"{found[1] or 'texts'}[{int(found[2]) + start}]", text)

    return type(error)(shift(str(error)), error.field and shift(error.field))


def _totals(replies: Sequence[Any]) -> dict[str, Any]:
    return {
        "prompt_tokens": sum(reply.prompt_tokens for reply in replies),
        "truncated": sum(reply.truncated for reply in replies),
        "system_fingerprint": replies[0].system_fingerprint,
    }
