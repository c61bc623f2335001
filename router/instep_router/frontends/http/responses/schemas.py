"""The JSON that callers send to /v1/responses."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from instep_router.config import MAX_MESSAGES
from instep_router.frontends.http.completions.schemas import GenerationBody
from instep_router.frontends.http.responses.items import AnyItem, check_text_or_array
from instep_router.frontends.http.responses.tools import AnyTool, shown_tools
from instep_router.frontends.http.shared.body import FieldError
from instep_router.frontends.http.shared.objects import Array, Json, JsonObject
from instep_router.types.output_spec import Structure
from instep_router.types.request import Chat, Request, RequestOptions

MAX_ITEMS = 4 * MAX_MESSAGES
"""In one conversation. Reasoning, text and each call are items of one message."""

OWN_NAMES = {"messages": "input", "reasoning_effort": "reasoning.effort"}
"""What this API calls fields of a chat."""


class TextFormat(JsonObject):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    schema_: Json | None = Field(default=None, alias="schema")

    @model_validator(mode="after")
    def _match_type(self) -> Self:
        if (self.type == "json_schema") != (self.schema_ is not None):
            raise FieldError('is required if type is "json_schema", and only then.', "schema")
        return self


class Text(JsonObject):
    harmless: ClassVar = frozenset({"verbosity"})

    format: TextFormat = TextFormat()


class Reasoning(JsonObject):
    harmless: ClassVar = frozenset({"summary", "generate_summary", "context", "experimental"})
    neutral: ClassVar = {"mode": ("standard",)}

    effort: str | None = None


class ResponseBody(GenerationBody):
    """It also takes the options that chats share with completions, such as `seed` and `top_k`."""

    harmless: ClassVar = (GenerationBody.harmless - {"metadata", "store"}) | {
        *("client_metadata", "max_tool_calls", "prompt_cache_options", "storage_routing"),
        *("access_programs", "personality", "stream_options"),
    }
    neutral: ClassVar = {
        **GenerationBody.neutral,
        "background": (False,),
        "context_management": ([],),
    }
    usual_names: ClassVar = {"max_tokens": "max_output_tokens"}

    input: Array[AnyItem] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: Array[AnyTool] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    max_output_tokens: int | None = None
    top_logprobs: int = 0
    include: Array[str] = Field(default_factory=list)
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: Json = Field(default_factory=dict)
    chat_template_kwargs: Json = Field(default_factory=dict)

    @classmethod
    def reshape(cls, given: Json) -> Json:
        for name, own in OWN_NAMES.items():
            if given.get(name) is not None:
                raise FieldError(f"is called {own} here.", name)
        return super().reshape(given)

    @field_validator("input", mode="before")
    @classmethod
    def _wrap_text(cls, given: Any) -> Any:
        check_text_or_array(given, "items")
        if isinstance(given, list) and len(given) > MAX_ITEMS:
            raise FieldError(f"has {len(given)} items; the limit is {MAX_ITEMS}.")
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @model_validator(mode="after")
    def _check_agreement(self) -> Self:
        if not (self.input or self.instructions or self.previous_response_id):
            raise FieldError("is required.", "input")
        if self._value("n") not in (None, 1):
            raise FieldError("must be 1, since a response has one answer.", "n")
        for name in self._spellings_used("max_tokens"):
            raise FieldError("is called max_output_tokens here.", name)
        for name in ("return_token_ids", "prompt_logprobs", "n_probs"):
            if getattr(self, name) != GenerationBody.model_fields[name].default:
                raise FieldError("is not supported here. Use a chat completion.", name)
        return self

    @property
    def with_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include

    def chat(self, plain: Chat) -> Chat:
        """With this request's options for the template."""
        effort, kwargs = self.reasoning.effort, self.chat_template_kwargs
        return replace(plain, reasoning_effort=effort, template_kwargs=kwargs)

    def to_request(self, plain: Chat) -> Request:
        logprobs = self.top_logprobs if self.with_logprobs else None
        return self.request_for((self.chat(plain),), logprobs, "top_logprobs")

    def options(self) -> RequestOptions:
        return replace(super().options(), max_tokens=self.max_output_tokens)

    def repeated(self) -> Json:
        """The fields that a response repeats."""
        form = self.text.format.model_dump(by_alias=True, exclude_none=True)
        return {
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "tools": shown_tools(self.tools),
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "text": {"format": form},
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "max_output_tokens": self.max_output_tokens,
            "top_logprobs": self.top_logprobs,
            "truncation": self.truncation,
            "metadata": self.metadata,
        }

    def _structures(self) -> Iterator[Structure]:
        form = self.text.format
        if form.type == "json_schema":
            yield Structure("json_schema", form.schema_, "text.format.schema")
        elif form.type == "json_object":
            yield Structure("json_object", None, "text.format")
        yield from super()._structures()
