"""The options of every route that generates, as OpenAI, vLLM and llama-server spell them."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from instep_core.errors import quote
from instep_router.config import MAX_BAD_WORDS, MAX_LOGIT_BIASES
from instep_router.frontends.http.completions.accepted import HARMLESS, NEUTRAL
from instep_router.frontends.http.completions.structures import WithStructure
from instep_router.frontends.http.shared.body import FieldError
from instep_router.frontends.http.shared.objects import Array, OneOrMore
from instep_router.frontends.http.shared.sampling import WithSampling, add_sampling_fields
from instep_router.limits.validation import suggest
from instep_router.types.request import RequestOptions

_SPELLINGS = {
    "max_tokens": ("max_tokens", "max_completion_tokens", "n_predict"),
    "n": ("n", "n_cmpl"),
    "repetition_penalty": ("repetition_penalty", "repeat_penalty"),
    "thinking_budget": (
        "thinking_budget",
        "thinking_token_budget",
        "thinking_budget_tokens",
        "reasoning_budget_tokens",
    ),
}
_LONGEST_TOKEN_ID = 10
_BANNED = -100
_SAMPLERS = {
    "k": "top_k",
    "p": "top_p",
    "m": "min_p",
    "t": "temperature",
    "e": "penalties",
    "i": "infill",
    # These do nothing unless options that we refuse turn them on.
    "d": "dry",
    "x": "xtc",
    "y": "typ_p",
    "s": "top_n_sigma",
}
# The option that each sampler reads, and the value at which it does nothing.
_SWITCHED_OFF = {
    "top_k": ("top_k", 0),
    "top_p": ("top_p", 1.0),
    "min_p": ("min_p", 0.0),
    "temperature": ("temperature", 1.0),
    "penalties": ("repetition_penalty", 1.0),
}
_INFILL_MIN_P = 0.2


@add_sampling_fields
class WithOptions(WithStructure, WithSampling):
    """The base of the bodies that generate. Each takes every spelling of an option."""

    harmless: ClassVar = HARMLESS
    neutral: ClassVar = NEUTRAL
    usual_names: ClassVar[Mapping[str, str]] = {}
    """What errors call an option that the caller left out, if not as the router does."""

    model: str = ""
    stream: bool = False
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n_predict: int | None = None
    min_tokens: int = 0
    thinking_budget: int | None = None
    thinking_token_budget: int | None = None
    thinking_budget_tokens: int | None = None
    reasoning_budget_tokens: int | None = None
    n: int | None = None
    n_cmpl: int | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int = -1
    samplers: Array[str] | None = None
    logit_bias: dict[int, float] = Field(default_factory=dict)
    bad_words: Array[str] = Field(default_factory=list, max_length=MAX_BAD_WORDS)
    seed: int | None = None
    stop: OneOrMore = Field(default_factory=list)
    stop_token_ids: Array[int] = Field(default_factory=list)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    add_special_tokens: bool | None = None
    skip_special_tokens: bool = True
    n_probs: int = 0
    cache_salt: str = ""
    priority: int = 0
    system_fingerprint: str = ""

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _read_biases(cls, biases: Any) -> Any:
        """llama-server also takes a list of pairs, and `false` for a token that is banned."""
        if not isinstance(biases, dict | list):
            return biases
        if len(biases) > MAX_LOGIT_BIASES:
            raise FieldError(f"has {len(biases)} items; the limit is {MAX_LOGIT_BIASES}.")
        if isinstance(biases, list):
            for entry in biases:
                # llama-server reads a string here as text to tokenize, even if it is digits.
                if not (isinstance(entry, list) and len(entry) == 2 and type(entry[0]) is int):
                    raise FieldError(f"has {quote(entry)}; expected a token id and its bias.")
            biases = {str(token): bias for token, bias in biases}
        for key in biases:
            if len(key) > _LONGEST_TOKEN_ID or not key.removeprefix("-").isdecimal():
                raise FieldError(f"has the key {quote(key)}; expected a token id.")
        return {int(key): _BANNED if bias is False else bias for key, bias in biases.items()}

    @field_validator("samplers", mode="before")
    @classmethod
    def _spell_out_letters(cls, samplers: Any) -> Any:
        if isinstance(samplers, str):
            return [_SAMPLERS.get(letter, letter) for letter in dict.fromkeys(samplers)]
        return samplers

    @model_validator(mode="after")
    def _check_samplers(self) -> Self:
        known = _SAMPLERS.values()
        for name in self.samplers or ():
            if name not in known:
                problem = f"has {quote(name)}; expected any of {', '.join(known)}."
                raise FieldError(problem + suggest(name, known), "samplers")
        return self

    @model_validator(mode="after")
    def _check_spellings(self) -> Self:
        for option in _SPELLINGS:
            names = self._spellings_used(option)
            for name in names[1:]:
                if getattr(self, name) != getattr(self, names[0]):
                    raise FieldError(f"differs from {names[0]}. Send only one.", name)
        return self

    @model_validator(mode="after")
    def _check_penalty_window(self) -> Self:
        if self.repeat_last_n != -1 and self._may_penalise():
            raise FieldError(
                f"is {quote(self.repeat_last_n)}, but penalties always cover every token. "
                "Remove it, or set repeat_penalty to 1 and no other penalty.",
                "repeat_last_n",
            )
        return self

    def options(self) -> RequestOptions:
        used = {
            option: names[0] for option in _SPELLINGS if (names := self._spellings_used(option))
        }
        return RequestOptions(
            max_tokens=self._value("max_tokens"),
            min_tokens=self.min_tokens,
            thinking_budget=self._value("thinking_budget"),
            sampling=dict(self._sampler_defaults()) | self.sampling(),
            logit_bias=self.logit_bias,
            bad_words=tuple(self.bad_words),
            seed=self.seed,
            n=self._value("n"),
            stop=tuple(self.stop),
            stop_token_ids=tuple(self.stop_token_ids),
            include_stop_str_in_output=self.include_stop_str_in_output,
            ignore_eos=self.ignore_eos,
            add_special_tokens=self.add_special_tokens,
            skip_special_tokens=self.skip_special_tokens,
            logprobs=self.n_probs or None,
            cache_salt=self.cache_salt,
            priority=self.priority,
            system_fingerprint=self.system_fingerprint,
            structure=self.structure(),
            field_names={"logprobs": "n_probs", **self.usual_names, **used},
        )

    def sampling(self) -> dict[str, float]:
        given = super().sampling()
        if self.repeat_penalty is not None:
            given["repetition_penalty"] = self.repeat_penalty
        return given

    def _spellings_used(self, option: str) -> list[str]:
        return [name for name in _SPELLINGS[option] if getattr(self, name) is not None]

    def _value(self, option: str) -> Any:
        return next((getattr(self, name) for name in self._spellings_used(option)), None)

    def _may_penalise(self) -> bool:
        given = self.sampling()
        others = given.get("presence_penalty") or given.get("frequency_penalty")
        return given.get("repetition_penalty") != 1 or bool(others)

    def _sampler_defaults(self) -> Iterator[tuple[str, float]]:
        if self.samplers is not None:
            yield from (off for name, off in _SWITCHED_OFF.items() if name not in self.samplers)
            if "infill" in self.samplers:
                yield "min_p", _INFILL_MIN_P
