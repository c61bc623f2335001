"""What a field takes in JSON, where its validator reads other shapes than its annotation says.

A test fails if such a field is missing here.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from instep_router.frontends.http.anthropic.schemas import CountBody
from instep_router.frontends.http.anthropic.tools import OfferedTool
from instep_router.frontends.http.completions.messages import (
    CalledFunction,
    ChatMessage,
    ChatToolCall,
    WithMessages,
)
from instep_router.frontends.http.completions.options import WithOptions
from instep_router.frontends.http.completions.schemas import CompletionBody
from instep_router.frontends.http.completions.structures import (
    NamedSchema,
    ResponseFormat,
    StructuredOutputs,
    WithStructure,
)
from instep_router.frontends.http.completions.tools import AllowedToolsChoice, WithTools
from instep_router.frontends.http.contexts.schemas import WithContents
from instep_router.frontends.http.llama.schemas import LlamaCompletionBody
from instep_router.frontends.http.pooling.schemas import EmbeddingsBody, PoolingBody, RerankBody
from instep_router.frontends.http.responses import items, tools
from instep_router.frontends.http.responses.schemas import ResponseBody
from instep_router.frontends.http.shared.objects import Json, JsonObject, OpenObject


class Shape(BaseModel, defer_build=True):
    """An object that is only described. No instance is ever made."""


class Typed(Shape):
    """An object whose other keys depend on its type."""

    type: str


class Url(Shape):
    url: str


class TextPart(Shape):
    type: Literal["text"]
    text: str


class ImagePart(Shape):
    type: Literal["image_url"]
    image_url: Url | str


class FunctionName(Shape):
    name: str


class NamedToolChoice(Shape):
    type: Literal["function"]
    function: FunctionName


class WrappedText(Shape):
    text: str


class AnthropicMessage(Shape):
    role: str
    content: str | list[Typed]


def _one_of(kinds: Mapping[str, type[JsonObject]], others: Json) -> Any:
    """The union of `kinds` by their `type`, and of objects whose `type` fits `others`."""
    tags = [(model, {"enum": [kind, None]}) for kind, model in kinds.items()]
    union: Any = Annotated[Typed, Field(json_schema_extra={"properties": {"type": others}})]
    for model, tag in reversed(tags):
        extra: Json = {"properties": {"type": tag}}
        union = Annotated[model, Field(json_schema_extra=extra)] | union
    return union


_HOSTED_TOOL = {"pattern": f"^({'|'.join(tools.HOSTED)})"}
_ITEM: Any = _one_of(items.KINDS, {"enum": sorted(items.HOSTED)})
_CHAT_TOOL = Annotated[NamedToolChoice, Field(description="A function as a chat spells it.")]
_TOOL: Any = _one_of(tools.KINDS, _HOSTED_TOOL) | _CHAT_TOOL
_JSON_SCHEMA = Json | bool | str
_TEXT = str | WrappedText
_TOKENS = list[int]
_TOOL_RESULT = Annotated[
    list[Any] | Json | float | bool,
    Field(description="A tool's result as data, or parts in other clients' spellings."),
]

WIRE_TYPES: dict[type[JsonObject], dict[str, Any]] = {
    WithOptions: {
        "stop": str | list[str],
        "samplers": str | list[str],
        "logit_bias": dict[str, float | Literal[False]] | list[tuple[int, float | Literal[False]]],
    },
    WithStructure: {"json_schema": _JSON_SCHEMA, "guided_json": _JSON_SCHEMA},
    NamedSchema: {"schema_": _JSON_SCHEMA},
    ResponseFormat: {"schema_": _JSON_SCHEMA},
    StructuredOutputs: {"json_": _JSON_SCHEMA},
    WithMessages: {"messages": list[ChatMessage]},
    ChatMessage: {"content": str | list[TextPart | ImagePart] | _TOOL_RESULT},
    CalledFunction: {"arguments": str | Json},
    WithTools: {
        "tool_choice": Literal["none", "auto", "required"] | NamedToolChoice | AllowedToolsChoice
    },
    CompletionBody: {"prompt": str | _TOKENS | list[str | _TOKENS]},
    LlamaCompletionBody: {"prompt": str | _TOKENS},
    WithContents: {"images": list[str | Url]},
    PoolingBody: {"truncate": bool | str},
    EmbeddingsBody: {"input": _TEXT | _TOKENS | list[_TEXT | _TOKENS]},
    RerankBody: {"query": _TEXT, "documents": str | list[_TEXT]},
    CountBody: {"system": str | list[Typed], "messages": list[AnthropicMessage]},
    ResponseBody: {
        "input": str | list[_ITEM],
        "tools": list[_TOOL],
        "tool_choice": Literal["none", "auto", "required"] | Typed,
    },
    items.Part: {
        "type": Literal["input_text", "output_text", "input_image", "text", "refusal"],
        "image_url": str | Url,
    },
    items.MessageItem: {"content": str | list[items.Part]},
    items.ResultItem: {"output": str | list[items.Part]},
    items.ToolsItem: {"tools": list[_TOOL]},
    tools.KINDS["namespace"]: {"tools": list[Typed]},
}

OPEN_OBJECTS = (OpenObject, ChatMessage, ChatToolCall, CalledFunction, OfferedTool)
"""These take keys beside their fields."""

HIDDEN_FIELDS: dict[type[JsonObject], tuple[str, ...]] = {
    ChatMessage: ("extra_json",),
    ResponseBody: ("max_tokens", "max_completion_tokens", "n_predict", "prompt_logprobs"),
}
"""Fields that the parser fills itself, or inherits and refuses."""


def wire_types(model: type[JsonObject]) -> dict[str, Any]:
    """By field, with those of its bases."""
    return {
        name: kind
        for base in reversed(model.__mro__)
        for name, kind in WIRE_TYPES.get(base, {}).items()
    }
