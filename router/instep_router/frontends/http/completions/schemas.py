"""The JSON that callers send. Only types are checked here; the router checks the values."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from instep_core.errors import quote
from instep_router.config import MAX_CHOICES, MAX_LOGIT_BIASES
from instep_router.frontends.http.completions.messages import ChatMessage, WithMessages
from instep_router.frontends.http.completions.structures import WithStructure
from instep_router.frontends.http.shared.body import FieldError
from instep_router.frontends.http.shared.objects import Array, JsonObject, OneOrMore, is_token_ids
from instep_router.frontends.http.shared.sampling import WithSampling, add_sampling_fields
from instep_router.types.request import Chat, Prompt, Request, RequestOptions

_LONGEST_TOKEN_ID = 10


class StreamOptions(JsonObject):
    neutral: ClassVar = {"include_obfuscation": (False,)}

    include_usage: bool = False
    continuous_usage_stats: bool = False
    """With `include_usage`, every chunk carries the usage of its choice so far, as in vLLM."""


@add_sampling_fields
class GenerationBody(WithStructure, WithSampling):
    """The fields that chats, completions and contexts share."""

    harmless: ClassVar = frozenset(
        {
            "user",
            "metadata",
            "safety_identifier",
            "service_tier",
            "prompt_cache_key",
            "prompt_cache_retention",
            "prediction",
        }
    )
    neutral: ClassVar = {
        "store": (False,),
        "best_of": (1,),
        "suffix": ("",),
        "parallel_tool_calls": (True, False),
        "modalities": (["text"],),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "chat_template_kwargs": ({},),
        "skip_special_tokens": (True,),
        "min_tokens": (0,),
        "cache_prompt": (True,),
        "echo": (False,),
    }

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    max_tokens: int | None = None
    logit_bias: dict[int, float] = Field(default_factory=dict)
    seed: int | None = None
    n: int | None = None
    stop: OneOrMore = Field(default_factory=list)
    stop_token_ids: Array[int] = Field(default_factory=list)
    ignore_eos: bool = False
    cache_salt: str = ""
    priority: int = 0
    system_fingerprint: str = ""

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _read_bias_keys(cls, biases: Any) -> Any:
        if not isinstance(biases, dict):
            return biases
        if len(biases) > MAX_LOGIT_BIASES:
            raise FieldError(f"has {len(biases)} items; the limit is {MAX_LOGIT_BIASES}.")
        for key in biases:
            if len(key) > _LONGEST_TOKEN_ID or not key.removeprefix("-").isdecimal():
                raise FieldError(f"has the key {quote(key)}; expected a token id.")
        return {int(key): bias for key, bias in biases.items()}

    def request_for(
        self, prompts: tuple[Prompt, ...], max_tokens: int | None, logprobs: int | None, echo: bool
    ) -> Request:
        options = RequestOptions(
            max_tokens=max_tokens,
            sampling=self.sampling(),
            logit_bias=self.logit_bias,
            seed=self.seed,
            n=self.n,
            stop=tuple(self.stop),
            stop_token_ids=tuple(self.stop_token_ids),
            ignore_eos=self.ignore_eos,
            logprobs=logprobs,
            echo=echo,
            cache_salt=self.cache_salt,
            priority=self.priority,
            system_fingerprint=self.system_fingerprint,
            structure=self.structure(),
            field_names=self._field_names(),
        )
        return Request(prompts=prompts, options=options, model=self.model)

    def _field_names(self) -> Mapping[str, str]:
        return self.field_names


class ChatBody(GenerationBody, WithMessages):
    messages: Array[ChatMessage]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    @model_validator(mode="after")
    def _check_agreement(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise FieldError("needs logprobs to be true.", "top_logprobs")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise FieldError("differs from max_tokens. Send only one.", "max_completion_tokens")
        return self

    def to_request(self) -> Request:
        max_tokens = self.max_completion_tokens if self.max_tokens is None else self.max_tokens
        logprobs = self.top_logprobs if self.logprobs else None
        return self.request_for((self._chat(self.messages),), max_tokens, logprobs, echo=False)

    def _field_names(self) -> Mapping[str, str]:
        length = "max_completion_tokens" if self.max_tokens is None else "max_tokens"
        return {"max_tokens": length, "logprobs": "top_logprobs"}


class CompletionBody(GenerationBody):
    prompt: Any
    suffix: str = ""
    logprobs: int | None = None
    echo: bool = False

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
        return self.request_for(self.prompt, self.max_tokens, self.logprobs, self.echo)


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
        # vLLM adds them to `prompt` by default, and llama.cpp does not add them to `content`.
        stated = self.add_special if self.add_special_tokens is None else self.add_special_tokens
        return self.content is None if stated is None else stated


class DetokenizeBody(JsonObject):
    model: str = ""
    tokens: Array[int]
    skip_special_tokens: bool = False
