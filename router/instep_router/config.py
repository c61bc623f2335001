"""Where a router listens, and the limits it holds requests to."""

from dataclasses import dataclass

MAX_CHOICES = 128
"""Prompts times `n`, in one request."""
MAX_LOGPROBS = 20
MAX_LOGIT_BIASES = 1024
MAX_MESSAGES = 4096
MAX_SALT_CHARACTERS = 256
MAX_STOP_STRINGS = 32
MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKENS = 256
MAX_SCORES = 4_000_000
"""Log-probabilities that one reply may hold, alternatives included."""
MAX_JSON_DEPTH = 32
MAX_JSON_CONTAINERS = 65536
"""Arrays and objects in one body. Building a million would stall every stream for a second."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RouterConfig:
    model: str
    """A hub name or a local path."""
    revision: str | None = None
    served_model_name: str | None = None
    host: str = "127.0.0.1"
    http_port: int = 8000
    """Zero picks a free port, as it does for `grpc_port`."""
    grpc_port: int = 50051
    max_body_bytes: int = 4 * 1024 * 1024
    """The largest HTTP body or gRPC message."""
    max_jobs_per_worker: int = 512
    """Admitted choices, running or waiting, for each worker."""
    max_queued_caches: float = 8.0
    """Admitted tokens, as a multiple of what the workers' caches hold."""
    max_attempts: int = 3
    """How many workers one choice may be sent to."""
    command_timeout: float = 120.0
    """Seconds that a worker may take to empty its cache, or to say what is in it."""
    replacement_timeout: float = 120.0
    """Seconds that a request waits for another worker after losing its own."""

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model
