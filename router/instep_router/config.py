"""Where a router listens, and the limits it holds requests to."""

from dataclasses import dataclass, field
from typing import Literal

from instep_router.access.config import Access

Routing = Literal["cache-aware", "round-robin"]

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
MAX_IMAGES = 32
MAX_IMAGE_PIXELS = 64_000_000
MAX_IMAGE_SIDE = 32_768
MAX_IMAGE_REDIRECTS = 3
MAX_BYTES_BESIDE_IMAGES = 4 * 1024 * 1024
"""In one body or message. Parsing text and numbers costs far more than parsing an image's data."""
MAX_JSON_DEPTH = 32
MAX_JSON_CONTAINERS = 65536
"""Arrays and objects in one body. Building a million would stall every stream for a second."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RouterConfig:
    model: str
    """A hub name or a local path."""
    revision: str | None = None
    mmproj: str | None = None
    """The vision projector of a GGUF model."""
    served_model_name: str | None = None
    model_aliases: tuple[str, ...] = ()
    """Further names that a request may ask for."""
    chat_template: str | None = None
    """The path of a Jinja file that replaces the model's template."""
    host: str = "127.0.0.1"
    http_port: int = 8000
    """Zero picks a free port, as it does for `grpc_port`."""
    grpc_port: int = 50051
    max_body_bytes: int = 32 * 1024 * 1024
    """The largest HTTP body, gRPC message or fetched image."""
    image_hosts: tuple[str, ...] = ()
    """Where images may be fetched from, each as `host` or `host:port`."""
    image_timeout: float = 10.0
    """Seconds for fetching one image, redirects included."""
    prepared_image_bytes: int = 128 * 1024 * 1024
    """For the resized pixels of recent images, so that a later turn need not decode them."""
    max_queued_image_bytes: int = 1024 * 1024 * 1024
    """The resized pixels of all admitted requests, and again of those still being read."""
    max_jobs_per_worker: int = 512
    """Admitted choices, running or waiting, for each worker."""
    max_queued_caches: float = 8.0
    """Admitted tokens, as a multiple of what the workers' caches hold."""
    routing: Routing = "cache-aware"
    stall_timeout: float = 30.0
    """Seconds that a worker may be silent, or finish no step, before its requests move."""
    client_timeout: float = 60.0
    """Seconds that a caller may stall an upload, or leave its answer unread."""
    access: Access = field(default_factory=Access)
    command_timeout: float = 120.0
    """Seconds that a worker may take to empty its cache, or to say what is in it."""
    replacement_timeout: float = 120.0
    """Seconds that a request waits for another worker after losing its own.

    It waits up to five times as long while a worker is starting.
    """
    context_store: str | None = field(default=None, repr=False)
    """A Redis URL, which may hold a password. None keeps contexts in this process."""
    max_contexts: int = 1024
    context_memory: int = 512 * 2**20
    """Bytes for all contexts, when they are kept in this process."""
    context_idle_timeout: float = 3600.0
    """Seconds after its last use at which a context expires."""
    infill_window: int | None = None
    """The most tokens in an infill prompt. None takes what the model's context allows."""

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model

    @property
    def model_names(self) -> tuple[str, ...]:
        """Replies carry the first."""
        return tuple(dict.fromkeys((self.model_name, *self.model_aliases)))
