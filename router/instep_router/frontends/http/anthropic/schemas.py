"""The bodies of /v1/messages and count_tokens. The router checks their values."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PrivateAttr, model_validator

from instep_router.config import MAX_MESSAGES
from instep_router.frontends.http.anthropic.conversation import Conversation
from instep_router.frontends.http.anthropic.tools import WithTools
from instep_router.frontends.http.shared.body import FieldError
from instep_router.frontends.http.shared.objects import Array, JsonObject
from instep_router.frontends.http.shared.sampling import WithSampling, add_sampling_fields
from instep_router.prompts.chat.controls import thinking_switches
from instep_router.types.output_spec import Structure
from instep_router.types.request import Chat, Request, RequestOptions

_NAMES = {
    "stop": "stop_sequences",
    "reasoning_effort": "output_config.effort",
    "thinking_budget": "thinking.budget_tokens",
}


class Thinking(JsonObject):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)
    display: str = "summarized"


class OutputFormat(JsonObject):
    type: Literal["json_schema"]
    # Pydantic keeps the name `schema` for itself.
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(JsonObject):
    harmless: ClassVar = frozenset({"task_budget"})

    effort: str | None = None
    format: OutputFormat | None = None


@add_sampling_fields
class CountBody(WithTools, WithSampling):
    """A request for a message, in which `max_tokens` may be missing."""

    # Billing, and features of Anthropic's servers that a client can do without.
    harmless: ClassVar = frozenset(
        {
            "anthropic_beta",
            "anthropic_version",
            "betas",
            "billing_policy",
            "cache_control",
            "container",
            "context_management",
            "diagnostics",
            "fallbacks",
            "inference_geo",
            "mcp_servers",
            "metadata",
            "server_timeout_minutes",
            "service_tier",
            "speed",
        }
    )

    model: str = ""
    system: Any = None
    messages: Array[Any]
    max_tokens: int | None = None
    stream: bool = False
    stop_sequences: Array[str] = Field(default_factory=list)
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    """The earlier spelling of `output_config.format`."""
    seed: int | None = None
    system_fingerprint: str = ""
    cache_salt: str = ""
    priority: int = 0
    ignore_eos: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    _conversation: Conversation = PrivateAttr()

    @classmethod
    def reshape(cls, given: dict[str, Any]) -> dict[str, Any]:
        """A thread is refused before any other fault, since the SDK can recover from that."""
        if given.get("thread") is not None:
            raise FieldError("is not supported. Send the whole history in messages.", "thread")
        return given

    @model_validator(mode="after")
    def _translate(self) -> Self:
        """Done here, since a large body is validated off the event loop."""
        if not 0 < (count := len(self.messages)) <= MAX_MESSAGES:
            raise FieldError(f"has {count} items; expected 1 to {MAX_MESSAGES}.", "messages")
        if self.output_format and self.output_config.format:
            raise FieldError("cannot be used with output_config.format.", "output_format")
        self._conversation = Conversation(self.system, self.messages)
        return self

    def chat(self) -> Chat:
        messages = self._conversation.messages
        last = messages[-1]
        prefilled = last.role == "assistant" and not last.tool_calls
        effort, variables = self.output_config.effort, self.chat_template_kwargs
        if self.thinking and self.thinking.type == "disabled":
            effort = "none"
        elif self.thinking:
            variables = thinking_switches(True) | variables
        return Chat(
            tuple(messages),
            tool_use=self.tool_use(),
            template_kwargs=variables,
            continue_final_message=prefilled,
            reasoning_effort=effort,
        )

    def own_name(self, field: str) -> str:
        """What this body calls a field that an error of the router's names."""
        prefill = {"continue_final_message": f"messages[{len(self.messages) - 1}]"}
        names = _NAMES | prefill | self.tool_paths() | self._conversation.names
        parents = (path for path in names if f"{field}.".startswith((f"{path}.", f"{path}[")))
        parent = max(parents, key=len, default="")
        return names.get(parent, "") + field.removeprefix(parent)


class MessagesBody(CountBody):
    max_tokens: int

    def to_request(self) -> Request:
        options = RequestOptions(
            max_tokens=self.max_tokens,
            # The API requires max_tokens, and clients' defaults suit Anthropic's larger contexts.
            fit_max_tokens=True,
            sampling=self.sampling(),
            seed=self.seed,
            stop=tuple(self.stop_sequences),
            ignore_eos=self.ignore_eos,
            cache_salt=self.cache_salt,
            priority=self.priority,
            system_fingerprint=self.system_fingerprint,
            structure=self._structure(),
            thinking_budget=self.thinking.budget_tokens if self.thinking else None,
        )
        return Request(prompts=(self.chat(),), options=options, model=self.model)

    def _structure(self) -> Structure | None:
        if not (form := self.output_config.format or self.output_format):
            return None
        path = "output_format" if self.output_format else "output_config.format"
        return Structure("json_schema", form.schema_, f"{path}.schema")
