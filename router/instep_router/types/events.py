"""What every frontend reads from the router."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from instep_core.messages import Load, Logprob, WorkerInfo
from instep_router.types.deltas import CallDelta, OutputFinish

WorkerState = Literal["starting", "ready", "draining", "lost"]


@dataclass(slots=True)
class Delta:
    """What one choice gained. A whole choice is the sum of its deltas."""

    index: int
    text: str
    """May lag behind `tokens`, while a character or a possible stop string is incomplete."""
    tokens: tuple[int, ...]
    logprobs: Sequence[Logprob] = ()
    """One for each token, if the request asked for them. They are always finite."""
    finish: OutputFinish | None = None
    echo: "Echo | None" = None
    """On a choice's first delta, if the request asked for it. It comes before `text`."""
    reasoning: str = ""
    calls: tuple[CallDelta, ...] = ()
    """Like `reasoning`, only in a chat, where neither is part of `text`."""
    stop_string: str | None = None
    """With `finish`, the stop string that ended the choice, if one did."""
    malformed: frozenset[int] = frozenset()
    """Calls of a stream that had begun and then broke their format. Their text went to `text`."""


@dataclass(frozen=True, slots=True)
class Echo:
    """The prompt, as a request with `echo` or `prompt_logprobs` gets it back."""

    text: str
    """Empty without `echo`."""
    tokens: tuple[int, ...]
    logprobs: Sequence[Logprob]
    """One for each token but the first, if the request asked for them."""
    alternatives: int | None = None
    """How many each of `logprobs` has. None if the prompt was not scored."""


@dataclass(frozen=True, slots=True)
class Usage:
    """Each prompt counts once, however many choices it has."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    accepted_drafts: int = 0
    rejected_drafts: int = 0
    reasoning_tokens: int = 0
    """Those of `completion_tokens` that are reasoning, without the markers around it."""

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True, slots=True)
class ServedModel:
    name: str
    created: int
    max_context: int | None
    """None until the first worker is ready, as is `fingerprint`."""
    fingerprint: str | None
    parent: str | None = None
    """For an adapter, the name of its base model."""
    task: Literal["generate", "embed", "rerank"] = "generate"


@dataclass(frozen=True, slots=True)
class WorkerStatus:
    id: str
    state: WorkerState
    info: WorkerInfo | None
    """None while the worker is starting."""
    load: Load
    counted: bool = True
    """Whether this router's metrics show the worker. One router's do."""
    fingerprint: str = ""
    """Empty while the worker is starting."""
