"""The shapes of the replies that generate nothing: models, tokens, vectors and the cluster."""

from dataclasses import fields
from typing import Any, Literal, get_type_hints

from pydantic import create_model

from instep_core.kv_messages import BlockSource, SourceLoad
from instep_core.messages import Load, WorkerInfo
from instep_router.frontends.http.cluster import FOR_THE_SUPERVISOR
from instep_router.frontends.http.openapi.wire_types import Shape, WrappedText
from instep_router.types.events import WorkerState


class Health(Shape):
    status: Literal["ok"]


class Version(Shape):
    version: str


class Deleted(Shape):
    id: str
    object: str | None = None
    deleted: Literal[True]


class Model(Shape):
    """An adapter has its base model as its parent."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    parent: str | None
    task: Literal["generate", "embed", "rerank"]
    max_model_len: int | None
    system_fingerprint: str | None


class ModelList(Shape):
    object: Literal["list"]
    data: list[Model]


class AnthropicModel(Shape):
    type: Literal["model"]
    id: str
    display_name: str
    created_at: str
    lifecycle: str
    max_input_tokens: int | None
    max_tokens: int | None
    system_fingerprint: str | None


class AnthropicModelList(Shape):
    data: list[AnthropicModel]
    has_more: bool
    first_id: str
    last_id: str


class Tokens(Shape):
    tokens: list[int]
    count: int
    max_model_len: int | None


class Detokenized(Shape):
    prompt: str
    content: str


class ImageSpan(Shape):
    start: int
    length: int


class Context(Shape):
    id: str
    model: str
    length: int
    tokens: list[int]
    cached_tokens: int
    images: list[ImageSpan]
    busy: bool


class _Pooled(Shape):
    id: str
    created: int
    model: str
    system_fingerprint: str
    usage: dict[Literal["prompt_tokens", "total_tokens"], int]
    truncated: int


class Embedding(Shape):
    """Floats, or little-endian float32 in base64."""

    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Embeddings(_Pooled):
    object: Literal["list"]
    data: list[Embedding]


class CohereEmbeddings(_Pooled):
    response_type: Literal["embeddings_by_type", "embeddings_floats"]
    embeddings: list[list[float]] | dict[str, list[list[float] | str]]
    texts: list[str]
    meta: dict[Literal["billed_units"], dict[str, int]]


class RankedDocument(Shape):
    index: int
    relevance_score: float
    document: WrappedText | None = None


class Ranking(_Pooled):
    results: list[RankedDocument]


def _shape_of(name: str, *dataclasses: Any, without: tuple[str, ...], **changed: Any) -> Any:
    """A shape with the dataclasses' fields, all optional, since a starting worker lacks some."""
    kinds = {f.name: get_type_hints(each)[f.name] for each in dataclasses for f in fields(each)}
    optional: dict[str, Any] = {
        key: (kind | None, None) for key, kind in kinds.items() if key not in without
    }
    return create_model(name, __base__=Shape, **(optional | changed))


_Source: Any = _shape_of("Source", SourceLoad, without=("source",), failures_total=dict[str, int])
_Worker: Any = _shape_of(
    "Worker",
    WorkerInfo,
    Load,
    without=FOR_THE_SUPERVISOR,
    id=str,
    model=str,
    state=WorkerState,
    missed_tokens_total=dict[str, int],
    sources=dict[BlockSource, _Source],
)


class ModelState(Shape):
    id: str
    serving: bool


class Cluster(Shape):
    model: str
    serving: bool
    models: list[ModelState]
    workers: list[_Worker]


class WorkerName(Shape):
    worker: str


class WorkerCount(Shape):
    workers: int


class NewWeights(Shape):
    model: str
    system_fingerprint: str | None
