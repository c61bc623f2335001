"""The JSON that llama.cpp's clients send."""

from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field, field_validator

from instep_core.errors import quote
from instep_router.frontends.http.completions.options import WithOptions
from instep_router.frontends.http.shared.body import FieldError
from instep_router.frontends.http.shared.objects import Array, JsonObject, is_token_ids
from instep_router.infill.prompt import File, Gap
from instep_router.infill.service import MAX_FILES
from instep_router.types.request import RequestOptions

_RANDOM_SEEDS = (-1, 2**32 - 1)
_MAX_RESPONSE_FIELDS = 256


class LlamaBody(WithOptions):
    """The fields that /infill and /completion share."""

    usual_names: ClassVar = {
        "max_tokens": "n_predict",
        "n": "n_cmpl",
        "repetition_penalty": "repeat_penalty",
    }

    n_indent: int = 0
    t_max_predict_ms: float = 0
    return_tokens: bool = False
    response_fields: Array[str] = Field(default_factory=list, max_length=_MAX_RESPONSE_FIELDS)

    def options(self) -> RequestOptions:
        options = super().options()
        return replace(options, seed=None) if self.seed in _RANDOM_SEEDS else options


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
