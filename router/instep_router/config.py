"""Where a router listens, and the limits it holds requests to."""

import secrets
from dataclasses import dataclass, field
from typing import Literal

from instep_core.settings import (
    CLUSTER,
    CONTEXTS,
    FRONTENDS,
    MAX_PORT,
    MODEL,
    PROMPTS,
    Integer,
    ListOf,
    OneOf,
    Repeated,
    Seconds,
    Size,
    Switch,
    Text,
    setting,
)
from instep_router.access.config import Access

Routing = Literal["cache-aware", "round-robin"]

MAX_ADAPTERS = 4096
MAX_CHOICES = 128
"""Prompts times `n`, in one request."""
MAX_LOGPROBS = 20
MAX_LOGIT_BIASES = 1024
MAX_MESSAGES = 4096
MAX_SALT_CHARACTERS = 256
MAX_STOP_STRINGS = 32
MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKENS = 256
MAX_BAD_WORDS = 256
MAX_BAD_WORD_CHARACTERS = 256
MAX_REPLY_LOGPROBS = 4_000_000
"""Log-probabilities that one reply may hold, alternatives included."""
MAX_IMAGES = 32
MAX_IMAGE_PIXELS = 64_000_000
MAX_IMAGE_SIDE = 32_768
MAX_IMAGE_REDIRECTS = 3
MAX_BYTES_BESIDE_IMAGES = 4 * 1024 * 1024
"""In one body or message. Parsing text and numbers costs far more than parsing an image's data."""
HAND_OVER_SECONDS = 10.0
"""How long a worker stays after its drain, while others fetch its pages."""
MAX_JSON_DEPTH = 32
MAX_JSON_CONTAINERS = 65536
"""Arrays and objects in one body. Building a million would stall every stream for a second."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RouterConfig:
    model: str
    """A hub name or a local path. `instep serve` gives the path of the files that it fetched."""
    mmproj: str | None = None
    """The vision projector of a GGUF model."""
    served_model_name: str | None = setting(
        MODEL,
        Repeated("NAME"),
        None,
        "The model's name in the API. Repeat it for more names: "
        "`/v1/models` lists all, and replies carry the first.",
        unset="`MODEL`",
    )
    model_aliases: tuple[str, ...] = ()
    """The names after the first that were given as `served_model_name`."""
    lora: tuple[str, ...] = setting(
        MODEL,
        Repeated("NAME=SOURCE", pairs=True),
        (),
        "A [LoRA adapter](adapters.md), which requests choose by its name: a PEFT folder, a GGUF "
        "file or a hub name. Repeat it for more.",
        aliases=("lora_modules",),
        in_chart=False,
    )
    lora_store_size: int = setting(
        MODEL,
        Size(),
        16 * 2**30,
        "The most that the snapshots of all adapters take: in a temporary file on Ray's head, or "
        "in Redis. A router's temporary copies of those in use have the same bound.",
    )
    launch: str = field(default_factory=secrets.token_hex, compare=False, repr=False)
    """The same for all routers of one `instep serve`, and for those that replace them."""
    chat_template: str | None = setting(
        PROMPTS, Text("FILE", path=True), None, "A Jinja chat template.", unset="the model's"
    )
    host: str = setting(FRONTENDS, Text("HOST"), "127.0.0.1", "Where HTTP and gRPC listen.")
    http_port: int = setting(
        FRONTENDS,
        Integer(0, MAX_PORT, "PORT"),
        8000,
        "0 picks a free port, which the ready line shows.",
        aliases=("port",),
    )
    grpc_port: int = setting(
        FRONTENDS,
        Integer(0, MAX_PORT, "PORT"),
        50051,
        "0 picks a free port, which the ready line shows.",
    )
    no_ui: bool = setting(FRONTENDS, Switch(), False, "Turns off [the page](ui.md) at `/`.")
    max_body_bytes: int = 32 * 1024 * 1024
    """The largest HTTP body, gRPC message or fetched image."""
    image_hosts: tuple[str, ...] = setting(
        PROMPTS,
        ListOf(str, "HOST,..."),
        (),
        "Where [images](images.md) may be fetched from, each as `host` or `host:port`.",
    )
    image_timeout: float = 10.0
    """Seconds for fetching one image, redirects included."""
    prepared_image_bytes: int = 128 * 1024 * 1024
    """For the resized pixels of recent images, so that a later turn need not decode them."""
    max_queued_image_bytes: int = 1024 * 1024 * 1024
    """The resized pixels of all admitted requests, and again of those still being read."""
    max_jobs_per_worker: int = setting(
        FRONTENDS,
        Integer(1),
        512,
        "Choices, running or waiting, that a router admits for each worker. "
        "Past it a caller gets 429.",
        name="max_queued_requests",
    )
    max_queued_caches: float = 8.0
    """Admitted tokens, as a multiple of what the workers' caches hold."""
    routing: Routing = setting(
        CLUSTER, OneOf(Routing), "cache-aware", "How a request's worker is chosen."
    )
    prefill_threshold: int = setting(
        CLUSTER,
        Integer(1, metavar="TOKENS"),
        1024,
        "A prompt with more uncached tokens than this goes to a "
        "[prefill worker](kv-cache.md#prefill-workers), if there is one.",
    )
    stall_timeout: float = setting(
        CLUSTER,
        Seconds(1),
        30.0,
        "A worker that is silent, or computes nothing, for this long is replaced. "
        "A step may take longer.",
    )
    client_timeout: float = setting(
        FRONTENDS,
        Seconds(1),
        60.0,
        "How long a caller may stall an upload, or leave its answer unread.",
    )
    access: Access = field(default_factory=Access)
    command_timeout: float = 120.0
    """Seconds that a worker may take to empty its cache, or to say what is in it."""
    replacement_timeout: float = 120.0
    """Seconds that a request waits for another worker after losing its own.

    It waits up to five times as long while a worker is starting.
    """
    context_store: str | None = setting(
        CLUSTER,
        Text("URL"),
        None,
        "A `redis://` URL to keep [contexts](contexts.md) and stored responses at. "
        "Redis must not evict. "
        "If it holds a password, use `INSTEP_CONTEXT_STORE`, since `ps` shows flags.",
        unset="in Ray's head",
        in_chart=False,
        repr=False,
    )
    max_contexts: int = setting(
        CONTEXTS, Integer(1), 1024, "The most [contexts](contexts.md) at once."
    )
    context_memory: int = setting(
        CONTEXTS, Size(), 512 * 2**20, "Memory for the tokens and images of all contexts."
    )
    context_idle_timeout: float = setting(
        CONTEXTS, Seconds(1), 3600.0, "How long an unused context is kept."
    )
    response_memory: int = setting(
        FRONTENDS,
        Size(),
        256 * 2**20,
        "Memory for [stored responses](responses.md#stored-responses), beside that of contexts. "
        "The oldest make room for new ones, and 0 stores none.",
    )
    response_idle_timeout: float = setting(
        FRONTENDS, Seconds(1), 86400.0, "How long an unused stored response is kept."
    )
    infill_window: int | None = setting(
        PROMPTS,
        Integer(64),
        None,
        "The most tokens in an [infill](infill.md) prompt.",
        unset="the context",
    )

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model

    @property
    def model_names(self) -> tuple[str, ...]:
        """Replies carry the first."""
        return tuple(dict.fromkeys((self.model_name, *self.model_aliases)))
