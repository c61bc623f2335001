"""What callers ask of an embedder or a reranker."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

Side = Literal["start", "end"]


@dataclass(frozen=True, slots=True, kw_only=True)
class TextOptions:
    """What goes before each text, and what happens to one that is too long."""

    prompt: str | None = None
    """None takes the model's default."""
    prompt_name: str | None = None
    """One of the model's own prompts."""
    role: Literal["query", "document"] | None = None
    """Takes the model's prompt for that role, if it has one."""
    truncate: Side | None = None
    """Where a text is cut if it is too long. None refuses it."""
    max_tokens: int | None = None
    """A limit below the model's."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Embed:
    task: ClassVar[str] = "embed"

    inputs: Sequence[str | Sequence[int]]
    field: str = "input"
    """The name of `inputs` in the caller's API."""
    text: TextOptions = TextOptions()
    add_special_tokens: bool | None = None
    """By default they are added to text, and token ids must have them."""
    dimensions: int | None = None
    normalize: bool | None = None
    """By default, as the model's modules say."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Rerank:
    task: ClassVar[str] = "rerank"

    query: str
    documents: Sequence[str]
    text: TextOptions = TextOptions()
    max_tokens_per_document: int | None = None
    top_n: int = 0
    """Zero keeps all."""
    sigmoid: bool | None = None
    """By default, as the model's configuration says."""
