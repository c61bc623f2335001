"""Validates and tokenizes a request to an embedder or a reranker, and packs its texts into jobs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from instep_core.checkpoint.pooling import PoolingModel
from instep_core.errors import EngineError, InvalidRequestError, RequestTooLargeError, quote
from instep_core.messages import Job, Pack, Progress, WorkerInfo
from instep_core.sampling import Sampling
from instep_router.access.request_context import RequestContext
from instep_router.limits.validation import check_count, check_range
from instep_router.outputs.planner import OutputPlanner
from instep_router.outputs.processor import OutputProcessor
from instep_router.prompts.codec import PromptCodec
from instep_router.prompts.pooling.codec import PoolingCodec, Tokenized
from instep_router.requests.choice import ChoiceState
from instep_router.types.pooling import Embed, Rerank
from instep_router.types.request import Request

MAX_TEXTS = 2048
MAX_TOKENS = 2**19
"""Of all of one request's texts, after truncation."""
MAX_CHARACTERS = 2**24
"""With the prompt, and a template's query, counted again for each text."""
# Large enough that a job's messages cost little beside its work. Small enough that a request
# spreads over the workers, and that a lost or cancelled job wastes little.
PACK_TOKENS = 2048
# So that the queue's limit on jobs also bounds the vectors that wait to be read.
PACK_TEXTS = 128

_LARGEST_INTEGER = 2**31 - 1
_DOES = {
    "generate": ("generates text", "/v1/chat/completions or /v1/completions"),
    "embed": ("is an embedding model", "/v1/embeddings"),
    "rerank": ("is a reranker", "/v1/rerank"),
}
_CANNOT = {"generate": "chat or generate text", "embed": "embed", "rerank": "rerank"}


def check_task(name: str, model: PoolingModel | None, asked: str) -> None:
    if asked != (task := model.task if model else "generate"):
        does, route = _DOES[task]
        raise InvalidRequestError(
            f"The model {quote(name, 200)} {does}, so it cannot {_CANNOT[asked]}. "
            f"Use it through {route}, or name another model.",
            "model",
        )


class PackState(ChoiceState):
    """A job of several texts. It has no tokens, and ends with a row of floats for each text."""

    def __init__(
        self, index: int, job: Job, processor: OutputProcessor, size: int, truncated: int
    ) -> None:
        super().__init__(index, job, processor, None)
        self._vectors = b""
        self.truncated = truncated
        """How many of its texts were cut."""
        self._size = size

    def advance(self, progress: Progress) -> None:
        super().advance(progress)
        if progress.finish and len(progress.vectors) != self._size:
            raise EngineError(
                f"A worker sent {len(progress.vectors)} bytes of vectors; expected {self._size}. "
                "Check that routers and workers have the same copy of the model."
            )
        self._vectors = progress.vectors

    def take(self) -> bytes:
        vectors, self._vectors = self._vectors, b""
        return vectors


class PackBuilder:
    """What `ChoiceBuilder` is to a model that generates."""

    def __init__(
        self, model: PoolingModel, texts: PoolingCodec, codec: PromptCodec, planner: OutputPlanner
    ) -> None:
        self._model = model
        self._texts = texts
        self._offload = codec.offload
        self._planner = planner

    async def build(
        self,
        id_: str,
        request: Request,
        workers: Sequence[WorkerInfo],
        context: RequestContext,
        adapter: str = "",
    ) -> list[ChoiceState]:
        asked = request.pooling
        assert asked is not None
        field = self._check(asked)
        limits = [asked.text.max_tokens, self._model.max_length, *(w.max_context for w in workers)]
        limit = min(filter(None, limits))
        prompt = self._texts.prompt(asked.text)
        characters = self._texts.characters(asked, prompt)
        _check_size(field, characters, MAX_CHARACTERS, "characters, with the prompt and query")
        plan = await self._planner.plan(())
        blank = Job(
            id=id_,
            prompt=(),
            sampling=Sampling(seed=0, max_tokens=0),
            priority=context.caller.terms.priority(request.options.priority),
            tenant=context.caller.tenant,
            request_id=context.request_id,
            adapter=adapter,
        )

        def pack() -> list[ChoiceState]:
            unpooled = self._texts.unpooled(asked, prompt)
            texts = self._texts.encode(asked, prompt, limit, workers[0].vocab_size)
            return [
                PackState(
                    index,
                    _job(blank, index, group, unpooled),
                    plan.processor(stop=(), prompt=()),
                    4 * self._model.width * len(group),
                    sum(text.truncated for text in group),
                )
                for index, group in enumerate(_groups(field, texts, unpooled))
            ]

        # Even empty texts cost something, and each may repeat a long query.
        count = len(asked.inputs if isinstance(asked, Embed) else asked.documents)
        return await self._offload(characters + 64 * count, pack)

    def _check(self, asked: Embed | Rerank) -> str:
        """Returns the name of the field that has the texts."""
        check_range("max_tokens", asked.text.max_tokens, 1, _LARGEST_INTEGER)
        if isinstance(asked, Rerank):
            field, count = "documents", len(asked.documents)
            check_range("top_n", asked.top_n, 0, _LARGEST_INTEGER)
            check_range("max_tokens_per_doc", asked.max_tokens_per_document, 1, _LARGEST_INTEGER)
        else:
            field, count = asked.field, len(asked.inputs)
            check_range("dimensions", asked.dimensions, 1, self._model.width)
            if asked.normalize is False and self._model.normalized:
                raise InvalidRequestError(
                    "Normalizing cannot be turned off: it is the model's last module.", "normalize"
                )
        if not count:
            raise InvalidRequestError(f"{field} is empty; expected at least 1 text.", field)
        check_count(field, count, MAX_TEXTS, "texts")
        return field


def _groups(field: str, texts: Iterable[Tokenized], unpooled: int) -> Iterator[list[Tokenized]]:
    group: list[Tokenized] = []
    size = total = 0
    for index, text in enumerate(texts):
        if (length := len(text.ids)) <= unpooled:
            name = f"{field}[{index}]"
            raise InvalidRequestError(f"{name} is empty; expected at least 1 token.", name)
        _check_size(field, total := total + length, MAX_TOKENS, "tokens or more")
        if group and (size + length > PACK_TOKENS or len(group) == PACK_TEXTS):
            yield group
            group, size = [], 0
        group.append(text)
        size += length
    yield group


def _job(blank: Job, index: int, texts: Sequence[Tokenized], unpooled: int) -> Job:
    starts = tuple(text.second_start for text in texts if text.second_start is not None)
    return replace(
        blank,
        id=f"{blank.id}-{index}",
        prompt=tuple(chain.from_iterable(text.ids for text in texts)),
        pack=Pack(tuple(len(text.ids) for text in texts), starts, unpooled),
    )


def _check_size(field: str, size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise RequestTooLargeError(
            f"{field} comes to {size} {unit}; the limit is {limit}. Send fewer texts at once.",
            field,
        )
