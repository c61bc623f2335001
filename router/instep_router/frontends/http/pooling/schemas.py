"""The JSON that callers send. Only types are checked here; the router checks the values."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator

from instep_core.errors import quote
from instep_router.frontends.http.shared.body import FieldError
from instep_router.frontends.http.shared.objects import Array, Json, JsonObject, is_token_ids
from instep_router.types.pooling import Embed, Rerank, Side, TextOptions
from instep_router.types.request import RequestOptions

Encoding = Literal["float", "base64"]

# Cohere's `input_type`, and Jina's `task`. Other purposes take the model's default prompt.
_ROLES: dict[str, Literal["query", "document"] | None] = {
    **dict.fromkeys(("query", "search_query", "retrieval.query"), "query"),
    **dict.fromkeys(("document", "passage", "search_document", "retrieval.passage"), "document"),
    **dict.fromkeys(("classification", "clustering", "separation", "text-matching")),
}
_SIDES: dict[str, Side | None] = {"none": None, "end": "end", "start": "start"}


def _text(item: object) -> object:
    """Jina's and Cohere's clients may wrap a text in an object."""
    if isinstance(item, dict) and "text" not in item:
        raise FieldError("has no text; expected a string, or an object with one as its text.")
    return item["text"] if isinstance(item, dict) else item


Text = Annotated[str, BeforeValidator(_text)]


class PoolingBody(JsonObject):
    """The fields that embeddings and reranking share."""

    harmless: ClassVar = frozenset({"cache_salt", "request_id", "user"})
    spellings: ClassVar[dict[str, str]] = {"instruction": "prompt"}
    """Other servers' names for our fields."""

    model: str = ""
    prompt: str | None = None
    prompt_name: str | None = None
    truncate: Side | None = None
    truncate_prompt_tokens: int | None = None
    """vLLM's way to ask for truncation: to this many tokens, or with -1 to the model's length."""
    truncation_side: Literal["left", "right"] | None = None
    priority: int = 0
    system_fingerprint: str = ""

    @classmethod
    def reshape(cls, given: Json) -> Json:
        given = {name: value for name, value in given.items() if value is not None}
        for other, ours in cls.spellings.items():
            if other in given and given.setdefault(ours, given[other]) != given.pop(other):
                raise FieldError(f"is another name for {ours}. Send only one of them.", other)
        return given

    @field_validator("truncate", mode="before")
    @classmethod
    def _side(cls, value: object) -> Side | None:
        if isinstance(value, bool):
            return "end" if value else None
        if not isinstance(value, str) or value.lower() not in _SIDES:
            raise FieldError(f"is {quote(value)}; expected true, false, 'end', 'start' or 'none'.")
        return _SIDES[value.lower()]

    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _length(cls, value: int) -> int:
        if value != -1 and not 0 < value < 2**31:
            raise FieldError(f"is {quote(value)}; expected a length, or -1 for the model's.")
        return value

    def options(self) -> RequestOptions:
        return RequestOptions(priority=self.priority, system_fingerprint=self.system_fingerprint)

    def text_options(self, *, cuts: bool = False, purpose: str | None = None) -> TextOptions:
        """`cuts` says that another field has asked for truncation."""
        most, side = self.truncate_prompt_tokens, self.truncate
        if cuts or most or side:
            side = "start" if self.truncation_side == "left" else side or "end"
        return TextOptions(
            prompt=self.prompt,
            prompt_name=self.prompt_name,
            role=_ROLES[purpose] if purpose else None,
            truncate=side,
            max_tokens=None if most == -1 else most,
        )


class _WithPurpose(PoolingBody):
    input_type: str | None = None

    @field_validator("input_type")
    @classmethod
    def _known(cls, value: str) -> str:
        if value not in _ROLES:
            raise FieldError(f"is {quote(value)}; expected one of {', '.join(_ROLES)}.")
        return value


class EmbeddingsBody(_WithPurpose):
    """OpenAI's request, with vLLM's and Jina's options."""

    neutral: ClassVar = {
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "late_chunking": (False,),
        "return_multivector": (False,),
    }
    spellings: ClassVar = PoolingBody.spellings | {
        "embedding_type": "encoding_format",
        "normalized": "normalize",
        "task": "input_type",
        "use_activation": "normalize",
    }

    input: list[Any]
    encoding_format: Encoding = "float"
    dimensions: int | None = None
    normalize: bool | None = None
    add_special_tokens: bool | None = None

    @field_validator("input", mode="before")
    @classmethod
    def _inputs(cls, value: object) -> list[object]:
        single = not isinstance(value, list) or (value and is_token_ids(value))
        inputs = [_text(value)] if single else list(map(_text, value))  # type: ignore[call-overload]
        for item in inputs:
            if not (isinstance(item, str) or is_token_ids(item)):
                raise FieldError(
                    f"has {quote(item)}; expected a string, token ids, or an array of either."
                )
        return inputs

    def to_request(self) -> Embed:
        return Embed(
            inputs=self.input,
            text=self.text_options(purpose=self.input_type),
            add_special_tokens=self.add_special_tokens,
            dimensions=self.dimensions,
            normalize=self.normalize,
        )


class CohereEmbedBody(_WithPurpose):
    spellings: ClassVar = {"max_tokens": "truncate_prompt_tokens", "output_dimension": "dimensions"}

    texts: Array[str]
    embedding_types: Annotated[Array[Encoding], Field(min_length=1, max_length=2)] | None = None
    dimensions: int | None = None

    def to_request(self) -> Embed:
        text = self.text_options(purpose=self.input_type)
        return Embed(inputs=self.texts, field="texts", text=text, dimensions=self.dimensions)


class RerankBody(PoolingBody):
    neutral: ClassVar = {"max_chunks_per_doc": (1,), "rank_fields": ([], ["text"])}
    spellings: ClassVar = PoolingBody.spellings | {"top_k": "top_n", "truncation": "truncate"}

    query: Text
    documents: Annotated[Array[Text], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
    top_n: int = 0
    return_documents: bool = True
    max_tokens_per_doc: int | None = None
    use_activation: bool | None = None

    def to_request(self) -> Rerank:
        most = self.max_tokens_per_doc or None  # vLLM's default is zero.
        return Rerank(
            query=self.query,
            documents=self.documents,
            text=self.text_options(cuts=most is not None),
            max_tokens_per_document=most,
            top_n=self.top_n,
            sigmoid=self.use_activation,
        )
