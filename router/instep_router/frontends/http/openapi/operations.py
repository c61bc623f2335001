"""What each route reads and replies. A new route needs an entry here, and a test says so."""

from dataclasses import dataclass, field
from typing import Any, Literal

from instep_router.contexts.service import ContextSummary
from instep_router.frontends.http import adapters, cluster
from instep_router.frontends.http.anthropic.schemas import CountBody, MessagesBody
from instep_router.frontends.http.completions import schemas as completions
from instep_router.frontends.http.contexts import schemas as contexts
from instep_router.frontends.http.llama.schemas import InfillBody, LlamaCompletionBody
from instep_router.frontends.http.openapi import agent_replies as agent
from instep_router.frontends.http.openapi import completion_replies as text
from instep_router.frontends.http.openapi import other_replies as other
from instep_router.frontends.http.pooling.schemas import CohereEmbedBody, EmbeddingsBody, RerankBody
from instep_router.frontends.http.responses.schemas import ResponseBody
from instep_router.frontends.http.shared.objects import Json, JsonObject


@dataclass(frozen=True, slots=True)
class Operation:
    summary: str
    reply: Any
    """A type. `media_type` says how it is written."""
    body: type[JsonObject] | None = None
    events: Any = None
    """The type of each event's data, if the reply can be a stream."""
    query: dict[str, Any] = field(default_factory=dict)
    error: Any = text.Error
    admin: bool = False
    body_optional: bool = False
    media_type: str = "application/json"


def _of_context(summary: str, body: type[JsonObject], reply: Any = ContextSummary) -> Operation:
    required = any(each.is_required() for each in body.model_fields.values())
    return Operation(summary, reply, body, body_optional=not required)


_MODEL = {"model": str}
_DONE = Literal["[DONE]"]
_EITHER_ERROR = text.Error | agent.AnthropicError
_BY_HEADER = "With an anthropic-version header, in Anthropic's shape"
_LLAMA_REPLY = text.LlamaCompletion | list[text.LlamaCompletion]
_LLAMA_EVENT = text.LlamaCompletion | text.Error

OPERATIONS: dict[str, dict[str, Operation]] = {
    "Completions": {
        "POST /v1/chat/completions": Operation(
            "Answer a chat",
            text.ChatCompletion,
            completions.ChatBody,
            text.ChatChunk | text.Error | _DONE,
        ),
        "POST /v1/completions": Operation(
            "Continue a prompt",
            text.Completion,
            completions.CompletionBody,
            text.Completion | text.Error | _DONE,
        ),
        "POST /infill": Operation(
            "Fill a gap in code, as llama.cpp does", _LLAMA_REPLY, InfillBody, _LLAMA_EVENT
        ),
        "POST /completion": Operation(
            "Continue a prompt, as llama.cpp does", _LLAMA_REPLY, LlamaCompletionBody, _LLAMA_EVENT
        ),
    },
    "Responses": {
        "POST /v1/responses": Operation(
            "Create a response",
            agent.Response,
            ResponseBody,
            agent.ResponseEvent | agent.ResponseErrorEvent,
        ),
        "POST /v1/responses/input_tokens": Operation(
            "Count a request's input tokens", agent.ResponseTokenCount, ResponseBody
        ),
        "GET /v1/responses/{response_id}": Operation("Read a stored response", agent.Response),
        "DELETE /v1/responses/{response_id}": Operation("Delete a stored response", other.Deleted),
        "GET /v1/responses/{response_id}/input_items": Operation(
            "List a stored response's input",
            agent.InputItemList,
            query={"order": Literal["asc", "desc"], "limit": int, "after": str},
        ),
    },
    "Messages": {
        "POST /v1/messages": Operation(
            "Create a message, as Anthropic's API does",
            agent.Message,
            MessagesBody,
            agent.MessageEvent | agent.AnthropicError,
            error=agent.AnthropicError,
        ),
        "POST /v1/messages/count_tokens": Operation(
            "Count a request's input tokens",
            agent.TokenCount,
            CountBody,
            error=agent.AnthropicError,
        ),
    },
    "Embeddings": {
        "POST /v1/embeddings": Operation("Embed texts", other.Embeddings, EmbeddingsBody),
        **dict.fromkeys(
            ("POST /v1/embed", "POST /v2/embed"),
            Operation("Embed texts, as Cohere's API does", other.CohereEmbeddings, CohereEmbedBody),
        ),
        **dict.fromkeys(
            ("POST /rerank", "POST /v1/rerank", "POST /v2/rerank"),
            Operation("Rank documents by their relevance to a query", other.Ranking, RerankBody),
        ),
    },
    "Contexts": {
        "POST /v1/contexts": _of_context("Create a context", contexts.CreateBody),
        "GET /v1/contexts/{name}": Operation("Read a context", other.Context),
        "DELETE /v1/contexts/{name}": _of_context(
            "Delete a context", contexts.ChangeBody, other.Deleted
        ),
        "POST /v1/contexts/{name}/append": _of_context("Append to it", contexts.AppendBody),
        "POST /v1/contexts/{name}/truncate": _of_context("Shorten it", contexts.TruncateBody),
        "POST /v1/contexts/{name}/fork": _of_context("Copy it", contexts.ForkBody),
        "POST /v1/contexts/{name}/reset": _of_context("Empty it", contexts.ChangeBody),
        "POST /v1/contexts/{name}/generate": Operation(
            "Continue it, and keep the answer in it",
            text.ContextCompletion,
            contexts.GenerateBody,
            text.ContextCompletion | text.Error | _DONE,
            body_optional=True,
        ),
    },
    "Models": {
        "GET /v1/models": Operation(
            f"List the models and adapters. {_BY_HEADER}",
            other.ModelList | other.AnthropicModelList,
            error=_EITHER_ERROR,
        ),
        "GET /v1/models/{name}": Operation(
            f"Describe a model or an adapter. {_BY_HEADER}",
            other.Model | other.AnthropicModel,
            error=_EITHER_ERROR,
        ),
        "POST /tokenize": Operation(
            "Tokenize a text or a chat", other.Tokens, completions.TokenizeBody
        ),
        "POST /detokenize": Operation(
            "Turn tokens into text", other.Detokenized, completions.DetokenizeBody
        ),
        "GET /tokenizer_info": Operation(
            "The named special tokens, and model_max_length",
            dict[str, str | int | None],
            query=_MODEL,
        ),
    },
    "Administration": {
        "POST /v1/load_lora_adapter": Operation(
            "Load or replace a LoRA adapter", other.Model, adapters.LoadAdapterBody, admin=True
        ),
        "POST /v1/unload_lora_adapter": Operation(
            "Unload a LoRA adapter", other.Deleted, adapters.UnloadAdapterBody, admin=True
        ),
        "POST /v1/cluster/drain": Operation(
            "Drain a worker", other.WorkerName, cluster.DrainBody, admin=True
        ),
        "POST /v1/cluster/scale": Operation(
            "Set the number of workers", other.WorkerCount, cluster.ScaleBody, admin=True
        ),
        "POST /v1/cluster/weights": Operation(
            "Load new weights", other.NewWeights, cluster.WeightsBody, admin=True
        ),
        "POST /v1/cache/reset": Operation(
            "Empty the prefix caches and their tiers",
            other.WorkerCount,
            cluster.ResetBody,
            query=_MODEL,
            admin=True,
            body_optional=True,
        ),
    },
    "Server": {
        "GET /v1/cluster": Operation("Each worker's state and load", other.Cluster, query=_MODEL),
        "GET /health": Operation("Whether a worker is ready", other.Health, query=_MODEL),
        "GET /live": Operation("Whether the router runs", other.Health),
        "GET /metrics": Operation("Prometheus metrics", str, media_type="text/plain"),
        "GET /version": Operation("instep's version", other.Version),
        "GET /openapi.json": Operation("This document", Json),
        "GET /": Operation("A chat and a view of the cluster", str, media_type="text/html"),
    },
}
"""By tag, and then by method and path."""
