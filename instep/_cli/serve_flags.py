"""The flags of `instep serve`. Each class's docstring heads its panel in the help."""

from dataclasses import dataclass
from typing import Annotated

from instep._cli.flags import (
    fraction,
    layer_numbers,
    list_option,
    option,
    port_option,
    seconds_option,
    size_option,
    text_option,
)
from instep_cluster.config import MAX_ROUTERS, MAX_WORKERS, Role
from instep_core.config import (
    MAX_DRAFT_TOKENS,
    MAX_RANKS,
    MAX_STEP_TOKENS,
    MAX_THREADS,
    Attention,
    Device,
    DType,
    EngineConfig,
    Numerics,
    Quantization,
)
from instep_router.config import RouterConfig, Routing

_ROUTER = RouterConfig(model="")
_ENGINE = EngineConfig(model="")


@dataclass(frozen=True)
class ModelFlags:
    """Model"""

    revision: Annotated[
        str | None, text_option("revision", "A branch, tag or commit on the hub.", "REV")
    ] = None
    served_model_name: Annotated[
        list[str] | None,
        list_option(
            "served-model-name", "The name in the API; repeat for more. By default, MODEL.", "NAME"
        ),
    ] = None
    dtype: Annotated[
        DType, option("dtype", "Precision of the weights. auto keeps the checkpoint's.")
    ] = "auto"
    quantize: Annotated[
        Quantization | None, option("quantize", "Quantise the weights as they load.")
    ] = None
    max_context: Annotated[
        int | None, option("max-context", "The most tokens in a prompt and its answer.", "N", min=2)
    ] = None
    chat_template: Annotated[
        str | None, text_option("chat-template", "A Jinja file to use as the template.", "FILE")
    ] = None
    mmproj: Annotated[
        str | None,
        text_option("mmproj", "A GGUF vision projector: a file, or owner/repo:F16.", "SOURCE"),
    ] = None
    draft: Annotated[
        str | None,
        text_option(
            "draft", "A drafter: ngram, mtp, a hub name, a folder or a GGUF file.", "SOURCE"
        ),
    ] = None
    draft_tokens: Annotated[
        int | None,
        option(
            "draft-tokens", "A fixed depth. By default it adapts.", "N", min=1, max=MAX_DRAFT_TOKENS
        ),
    ] = None
    draft_layers: Annotated[
        list[str] | None,
        option("draft-layers", "The layers an Eagle3 head reads.", "N,...", callback=layer_numbers),
    ] = None


@dataclass(frozen=True)
class WorkerFlags:
    """Each worker"""

    device: Annotated[Device, option("device", "auto takes GPUs where there are any.")] = "auto"
    threads: Annotated[
        int | None,
        option("threads", "By default, workers share the cores.", "N", min=1, max=MAX_THREADS),
    ] = None
    tensor_parallel: Annotated[
        int, option("tensor-parallel", "Ranks that split each layer.", "N", min=1, max=MAX_RANKS)
    ] = 1
    pipeline_parallel: Annotated[
        int, option("pipeline-parallel", "Stages that split the layers.", "N", min=1, max=MAX_RANKS)
    ] = 1
    cache_tokens: Annotated[
        int | None,
        option("cache-tokens", "The KV cache's size. By default, from free memory.", "N", min=2),
    ] = None
    step_tokens: Annotated[
        int | None,
        option(
            "step-tokens",
            "The most tokens in one step. By default 256 on a CPU and 2048 on a GPU.",
            "N",
            min=1,
            max=MAX_STEP_TOKENS,
        ),
    ] = None
    snapshot_memory: Annotated[
        str | None, size_option("snapshot-memory", "For saved recurrent state, such as 64MiB.")
    ] = None
    encoder_cache_memory: Annotated[
        str, size_option("encoder-cache-memory", "For images seen before.")
    ] = "256MiB"
    gpu_memory_fraction: Annotated[
        float,
        option("gpu-memory-fraction", "How much of a card to use.", "SHARE", callback=fraction),
    ] = _ENGINE.gpu_memory_fraction
    numerics: Annotated[
        Numerics, option("numerics", "On a GPU, fast gives up the same bits for speed.")
    ] = "exact"
    attention: Annotated[Attention, option("attention", "The attention kernels on a GPU.")] = "auto"


@dataclass(frozen=True)
class FrontFlags:
    """HTTP and gRPC"""

    host: Annotated[str, text_option("host", "The address to listen on.", "HOST")] = _ROUTER.host
    http_port: Annotated[int, port_option("http-port", "0 picks a free port.")] = _ROUTER.http_port
    grpc_port: Annotated[int, port_option("grpc-port", "0 picks a free port.")] = _ROUTER.grpc_port
    max_queued_requests: Annotated[
        int, option("max-queued-requests", "What a router admits for each worker.", "N", min=1)
    ] = _ROUTER.max_jobs_per_worker
    client_timeout: Annotated[
        float, seconds_option("client-timeout", "For a caller that stops sending or reading.", 1)
    ] = _ROUTER.client_timeout
    image_hosts: Annotated[
        list[str] | None, option("image-hosts", "Where images may be fetched from.", "HOST,...")
    ] = None
    infill_window: Annotated[
        int | None, option("infill-window", "The most tokens in an infill prompt.", "N", min=64)
    ] = None
    context_store: Annotated[
        str | None, text_option("context-store", "A redis:// URL to keep contexts at.", "URL")
    ] = None
    max_contexts: Annotated[
        int, option("max-contexts", "The most contexts at once.", "N", min=1)
    ] = _ROUTER.max_contexts
    context_memory: Annotated[
        str, size_option("context-memory", "For the tokens and images of all contexts.")
    ] = "512MiB"
    context_idle_timeout: Annotated[
        float, seconds_option("context-idle-timeout", "How long an unused context is kept.", 1)
    ] = _ROUTER.context_idle_timeout


@dataclass(frozen=True, repr=False)
class AccessFlags:
    """Access"""

    api_key: Annotated[
        list[str] | None, list_option("api-key", "A key that callers need.", "KEY", secret=True)
    ] = None
    api_key_file: Annotated[
        list[str] | None, list_option("api-key-file", "A file or a folder of such keys.", "PATH")
    ] = None
    admin_key: Annotated[
        list[str] | None,
        list_option("admin-key", "A key to drain, scale and reset caches.", "KEY", secret=True),
    ] = None
    admin_key_file: Annotated[
        list[str] | None, list_option("admin-key-file", "A file or a folder of such keys.", "PATH")
    ] = None
    allowed_hosts: Annotated[
        list[str] | None,
        option("allowed-hosts", "Names to answer to, beside localhost and addresses.", "HOST,..."),
    ] = None
    allowed_origins: Annotated[
        list[str] | None,
        option("allowed-origins", "Web pages that may call, such as https://a.com.", "ORIGIN,..."),
    ] = None
    tls_cert: Annotated[str | None, text_option("tls-cert", "A PEM certificate chain.", "FILE")] = (
        None
    )
    tls_key: Annotated[str | None, text_option("tls-key", "Its private key.", "FILE")] = None


@dataclass(frozen=True)
class ClusterFlags:
    """Cluster"""

    workers: Annotated[
        int | None,
        option("workers", "Copies of the model; one by default.", "N", min=1, max=MAX_WORKERS),
    ] = None
    min_workers: Annotated[
        int | None,
        option("min-workers", "The fewest when scaling with load.", "N", min=1, max=MAX_WORKERS),
    ] = None
    max_workers: Annotated[
        int | None,
        option("max-workers", "Scale with load, up to this.", "N", min=1, max=MAX_WORKERS),
    ] = None
    routers: Annotated[
        int, option("routers", "Each takes the next two ports.", "N", min=1, max=MAX_ROUTERS)
    ] = 1
    routing: Annotated[Routing, option("routing", "How a request's worker is chosen.")] = (
        _ROUTER.routing
    )
    role: Annotated[
        Role, option("role", "Run only routers, or only workers, on a shared cluster.")
    ] = "all"
    stall_timeout: Annotated[
        float,
        seconds_option("stall-timeout", "Replace a worker with no progress for this long.", 1),
    ] = _ROUTER.stall_timeout
    drain_timeout: Annotated[
        float, seconds_option("drain-timeout", "What running requests get to finish.", 0)
    ] = 30.0
    placement_timeout: Annotated[
        float, seconds_option("placement-timeout", "How long a worker waits for room.", 1)
    ] = 30.0
