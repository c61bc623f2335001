"""An LLM serving cluster where the same request and seed give the same bits.

`LLM` runs a model in this process. `Client` and `AsyncClient` call a server.
"""

import importlib
from typing import TYPE_CHECKING

from instep._api.options import ChatOptions, Options
from instep._api.results import (
    BatchError,
    Choice,
    Chunk,
    ContextState,
    EchoedPrompt,
    Embeddings,
    ModelInfo,
    RankedDocument,
    Ranking,
    Reply,
    TokenLogprob,
    ToolCall,
    Usage,
)
from instep_core.errors import (
    AuthenticationError,
    ConfigError,
    ConflictError,
    ContextLengthError,
    InstepError,
    InvalidRequestError,
    NotFoundError,
    OverloadedError,
    PermissionDeniedError,
    RequestTooLargeError,
    RetryableError,
    UnavailableError,
)

__version__ = "0.2.0"

__all__ = [
    "LLM",
    "AsyncClient",
    "AsyncContext",
    "AuthenticationError",
    "BatchError",
    "ChatOptions",
    "Choice",
    "Chunk",
    "Client",
    "ConfigError",
    "ConflictError",
    "Context",
    "ContextLengthError",
    "ContextState",
    "EchoedPrompt",
    "Embeddings",
    "InstepError",
    "InvalidRequestError",
    "ModelInfo",
    "NotFoundError",
    "Options",
    "OverloadedError",
    "PermissionDeniedError",
    "RankedDocument",
    "Ranking",
    "Reply",
    "RequestTooLargeError",
    "RetryableError",
    "TokenLogprob",
    "ToolCall",
    "UnavailableError",
    "Usage",
]

# Loaded on first use, so that `instep --help` does not wait for gRPC and protobuf.
_MODULES = {
    "AsyncClient": "_client.clients",
    "AsyncContext": "_api.contexts",
    "Client": "_client.clients",
    "Context": "_api.blocking",
    "LLM": "_local.llm",
}

if TYPE_CHECKING:
    from instep._api.blocking import Context
    from instep._api.contexts import AsyncContext
    from instep._client.clients import AsyncClient, Client
    from instep._local.llm import LLM
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'instep' has no attribute {name!r}")
        return getattr(importlib.import_module(f"instep.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
