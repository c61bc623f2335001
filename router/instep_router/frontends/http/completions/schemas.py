"""The JSON that callers send. Only types are checked here; the router checks the values."""

from dataclasses import replace
from typing import Any, ClassVar, Self

from pydantic import field_validator, model_validator

from instep_core.errors import InvalidRequestError, quote
from instep_router.config import MAX_CHOICES
from instep_router.frontends.http.completions.messages import ChatMessage, WithMessages
from instep_router.frontends.http.completions.options import WithOptions
from instep_router.frontends.http.shared.body import FieldError
from instep_router.frontends.http.shared.objects import Array, JsonObject, is_token_ids
from instep_router.types.request import Chat, Prompt, Request


class StreamOptions(JsonObject):
    harmless: ClassVar = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False
    """With `include_usage`, every chunk carries the usage of its choice so far, as in vLLM."""


class GenerationBody(WithOptions):
    """The fields that chats, completions and contexts share."""

    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    prompt_logprobs: int | None = None

    @property
    def echoes(self) -> bool:
        """Whether each choice's text begins with its prompt."""
        return False

    def request_for(
        self, prompts: tuple[Prompt, ...], logprobs: int | None, logprobs_name: str = "logprobs"
    ) -> Request:
        options = self.options()
        if logprobs is not None:
            if self.n_probs not in (0, logprobs):
                raise InvalidRequestError(
                    f"n_probs differs from {logprobs_name}. Send only one.", "n_probs"
                )
            names = {**options.field_names, "logprobs": logprobs_name}
            options = replace(options, logprobs=logprobs, field_names=names)
        if self.echoes or self.prompt_logprobs is not None:
            options = replace(options, echo=self.echoes, prompt_logprobs=self.prompt_logprobs)
        return Request(prompts=prompts, options=options, model=self.model)


class TextBody(GenerationBody):
    """A body whose answer is a `text_completion`."""

    logprobs: int | None = None
    echo: bool = False

    @property
    def echoes(self) -> bool:
        return self.echo


class ChatBody(GenerationBody, WithMessages):
    usual_names: ClassVar = {"max_tokens": "max_completion_tokens"}

    messages: Array[ChatMessage]
    logprobs: bool = False
    top_logprobs: int = 0

    @model_validator(mode="after")
    def _check_agreement(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise FieldError("needs logprobs to be true.", "top_logprobs")
        return self

    def to_request(self) -> Request:
        logprobs = self.top_logprobs if self.logprobs else None
        return self.request_for((self._chat(self.messages),), logprobs, "top_logprobs")


class CompletionBody(TextBody):
    prompt: Any
    suffix: str = ""

    @field_validator("prompt")
    @classmethod
    def _split_prompts(cls, prompt: Any) -> tuple[Prompt, ...]:
        prompts = prompt if isinstance(prompt, list) and not is_token_ids(prompt) else [prompt]
        if len(prompts) > MAX_CHOICES:
            raise FieldError(
                f"has {len(prompts)} items that are not all token ids; "
                f"the limit is {MAX_CHOICES} prompts."
            )
        if not all(isinstance(one, str) or is_token_ids(one) for one in prompts):
            raise FieldError(
                f"is {quote(prompt)}; expected a string, an array of token ids, "
                "or an array of either."
            )
        return tuple(one if isinstance(one, str) else tuple(one) for one in prompts)

    def to_request(self) -> Request:
        return self.request_for(self.prompt, self.logprobs)


class TokenizeBody(WithMessages):
    neutral: ClassVar = {
        "with_pieces": (False,),
        "parse_special": (True,),
        "return_token_strs": (False,),
    }

    model: str = ""
    prompt: str | None = None
    add_special_tokens: bool | None = None
    content: str | None = None
    add_special: bool | None = None
    messages: Array[ChatMessage] | None = None

    def source(self) -> str | Chat | None:
        """None unless exactly one was given."""
        chat = None if self.messages is None else self._chat(self.messages)
        given = [one for one in (self.prompt, self.content, chat) if one is not None]
        return given[0] if len(given) == 1 else None

    def adds_special_tokens(self) -> bool:
        # By default vLLM adds them to `prompt` alone, and llama.cpp does not add them to `content`.
        stated = self.add_special if self.add_special_tokens is None else self.add_special_tokens
        return self.prompt is not None if stated is None else stated


class DetokenizeBody(JsonObject):
    model: str = ""
    tokens: Array[int]
    skip_special_tokens: bool = False
