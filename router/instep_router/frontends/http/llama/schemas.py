"""The JSON that llama.cpp's clients send."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from instep_core.errors import quote
from instep_router.frontends.http.shared.body import FieldError
from instep_router.frontends.http.shared.objects import Array, JsonObject, OneOrMore, is_token_ids
from instep_router.frontends.http.shared.sampling import WithSampling, add_sampling_fields
from instep_router.infill.prompt import File, Gap
from instep_router.infill.service import MAX_FILES
from instep_router.limits.validation import suggest
from instep_router.types.request import RequestOptions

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
_UNLIMITED = 2**31 - 1
_RANDOM_SEEDS = (-1, 2**32 - 1)
_MAX_RESPONSE_FIELDS = 256


@add_sampling_fields
class LlamaBody(WithSampling):
    """The fields that /infill and /completion share."""

    field_names: ClassVar = {
        "max_tokens": "n_predict",
        "n": "n_cmpl",
        "repetition_penalty": "repeat_penalty",
    }
    harmless: ClassVar = frozenset(
        {"id_slot", "cache_prompt", "t_max_prompt_ms", "n_keep", "n_cache_reuse"}
    )
    neutral: ClassVar = {
        "lora": ([],),
        "logit_bias": ([], {}),
        "grammar": ("",),
        "n_probs": (0,),
        "min_keep": (0, 1),
        "typical_p": (1,),
        "mirostat": (0,),
        "dynatemp_range": (0,),
        "dry_multiplier": (0,),
        "xtc_probability": (0,),
        "top_n_sigma": (-1,),
        "repeat_last_n": (-1,),
        "timings_per_token": (False,),
        "return_progress": (False,),
    }

    model: str = ""
    stream: bool = False
    n_predict: Annotated[int, Field(ge=-1)] | None = None
    n_cmpl: int = 1
    n_indent: int = 0
    t_max_predict_ms: float = 0
    samplers: Array[str] | None = None
    seed: int | None = None
    stop: OneOrMore = Field(default_factory=list)
    ignore_eos: bool = False
    cache_salt: str = ""
    priority: int = 0
    return_tokens: bool = False
    response_fields: Array[str] = Field(default_factory=list, max_length=_MAX_RESPONSE_FIELDS)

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

    def options(self) -> RequestOptions:
        return RequestOptions(
            sampling=dict(self._sampler_defaults()) | self.sampling(),
            max_tokens=_UNLIMITED if self.n_predict == -1 else self.n_predict,
            seed=None if self.seed in _RANDOM_SEEDS else self.seed,
            n=self.n_cmpl,
            stop=tuple(self.stop),
            ignore_eos=self.ignore_eos,
            cache_salt=self.cache_salt,
            priority=self.priority,
            field_names=self.field_names,
        )

    def _sampler_defaults(self) -> Iterator[tuple[str, float]]:
        if self.samplers is not None:
            yield from (off for name, off in _SWITCHED_OFF.items() if name not in self.samplers)
            if "infill" in self.samplers:
                yield "min_p", _INFILL_MIN_P


class LlamaCompletionBody(LlamaBody):
    prompt: Any

    @field_validator("prompt")
    @classmethod
    def _require_text_or_ids(cls, prompt: Any) -> str | tuple[int, ...]:
        if is_token_ids(prompt):
            return tuple(prompt)
        if isinstance(prompt, str):
            return prompt
        raise FieldError(f"is {quote(prompt)}; expected a string or an array of token ids.")


class _Chunk(JsonObject):
    harmless: ClassVar = frozenset({"time"})

    text: str
    filename: str = "tmp"


class InfillBody(LlamaBody):
    input_prefix: str
    input_suffix: str
    input_extra: Array[_Chunk] = Field(default_factory=list, max_length=MAX_FILES)
    prompt: str = ""

    def gap(self) -> Gap:
        files = [File(chunk.filename, chunk.text) for chunk in self.input_extra]
        return Gap(
            prefix=self.input_prefix, line=self.prompt, suffix=self.input_suffix, files=files
        )
