"""`instep serve`."""

import contextlib
import dataclasses
import logging
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from instep._cli.flags import finite, layer_numbers, not_blank, option, size, valid_size, words
from instep._cli.ports import check_ports
from instep._cli.terminal import printable
from instep_cluster.config import ClusterConfig
from instep_core.config import MAX_DRAFT_TOKENS, DType, EngineConfig, Quantization
from instep_core.errors import ConfigError
from instep_router.config import RouterConfig

MAX_WORKERS = 256
MAX_THREADS = 1024
MAX_PORT = 65535

_ROUTER = RouterConfig(model="")


def serve(
    model: Annotated[
        str,
        typer.Argument(
            envvar="INSTEP_MODEL",
            metavar="MODEL",
            help="A Hugging Face name, a folder of safetensors, a GGUF file or owner/repo:Q4_K_M.",
            callback=not_blank,
        ),
    ],
    workers: Annotated[
        int, option("workers", "Copies of the model.", "N", min=1, max=MAX_WORKERS)
    ] = 1,
    threads: Annotated[
        int | None,
        option(
            "threads",
            "Threads for each worker. By default they share the cores.",
            "N",
            min=1,
            max=MAX_THREADS,
        ),
    ] = None,
    host: Annotated[
        str, option("host", "The address to listen on.", "HOST", callback=not_blank)
    ] = "127.0.0.1",
    http_port: Annotated[
        int, option("http-port", "0 picks a free port.", "PORT", min=0, max=MAX_PORT)
    ] = 8000,
    grpc_port: Annotated[
        int, option("grpc-port", "0 picks a free port.", "PORT", min=0, max=MAX_PORT)
    ] = 50051,
    quantize: Annotated[
        Quantization | None, option("quantize", "Quantise the weights as they load.")
    ] = None,
    cache_tokens: Annotated[
        int | None,
        option(
            "cache-tokens",
            "Tokens in each worker's KV cache. By default it is sized from free memory.",
            "N",
            min=2,
        ),
    ] = None,
    max_context: Annotated[
        int | None,
        option(
            "max-context",
            "The most tokens in a prompt and its answer. By default, the model's own limit.",
            "N",
            min=2,
        ),
    ] = None,
    dtype: Annotated[
        DType, option("dtype", "Precision of the weights. auto keeps the checkpoint's.")
    ] = "auto",
    served_model_name: Annotated[
        str | None,
        option(
            "served-model-name",
            "The model's name in the API. By default, MODEL.",
            "NAME",
            callback=not_blank,
        ),
    ] = None,
    revision: Annotated[
        str | None,
        option("revision", "A branch, tag or commit on the hub.", "REV", callback=not_blank),
    ] = None,
    snapshot_memory: Annotated[
        str | None,
        option(
            "snapshot-memory",
            "Each worker's memory for saved recurrent state, such as 64MiB.",
            "SIZE",
            callback=valid_size,
        ),
    ] = None,
    chat_template: Annotated[
        str | None,
        option(
            "chat-template",
            "A Jinja file that replaces the model's chat template.",
            "FILE",
            callback=not_blank,
        ),
    ] = None,
    mmproj: Annotated[
        str | None,
        option(
            "mmproj",
            "A GGUF model's vision projector: a file, or owner/repo:F16.",
            "SOURCE",
            callback=not_blank,
        ),
    ] = None,
    image_hosts: Annotated[
        str | None,
        option(
            "image-hosts", "Hosts that images may be fetched from. By default, none.", "HOST,..."
        ),
    ] = None,
    encoder_cache_memory: Annotated[
        str,
        option(
            "encoder-cache-memory",
            "Each worker's memory for images that it has seen.",
            "SIZE",
            callback=valid_size,
        ),
    ] = "256MiB",
    draft: Annotated[
        str | None,
        option(
            "draft",
            "A drafter: ngram, mtp, a hub name, a folder or a GGUF file.",
            "SOURCE",
            callback=not_blank,
        ),
    ] = None,
    draft_tokens: Annotated[
        int | None,
        option(
            "draft-tokens",
            "A fixed depth of drafting. By default it adapts.",
            "N",
            min=1,
            max=MAX_DRAFT_TOKENS,
        ),
    ] = None,
    draft_layers: Annotated[
        str | None,
        option(
            "draft-layers",
            "The layers that an Eagle3 head reads. By default, its own choice.",
            "N,...",
            callback=layer_numbers,
        ),
    ] = None,
    infill_window: Annotated[
        int | None,
        option(
            "infill-window",
            "The most tokens in an infill prompt. By default, the context.",
            "N",
            min=64,
        ),
    ] = None,
    context_store: Annotated[
        str | None,
        option(
            "context-store",
            "A redis:// URL to keep contexts at. By default, they stay in memory.",
            "URL",
            callback=not_blank,
        ),
    ] = None,
    max_contexts: Annotated[
        int, option("max-contexts", "The most contexts at once.", "N", min=1)
    ] = _ROUTER.max_contexts,
    context_memory: Annotated[
        str,
        option(
            "context-memory",
            "Memory for the tokens and images of all contexts.",
            "SIZE",
            callback=valid_size,
        ),
    ] = "512MiB",
    context_idle_timeout: Annotated[
        float,
        option(
            "context-idle-timeout",
            "How long an unused context is kept.",
            "SECONDS",
            min=1,
            callback=finite,
        ),
    ] = _ROUTER.context_idle_timeout,
    drain_timeout: Annotated[
        float,
        option(
            "drain-timeout",
            "How long running requests get to finish after SIGTERM or Ctrl-C.",
            "SECONDS",
            min=0,
            callback=finite,
        ),
    ] = 30.0,
) -> None:
    """Serve MODEL over OpenAI-compatible HTTP and over gRPC.

    Each flag has an environment variable: INSTEP_HTTP_PORT for --http-port, and so on.
    """
    if draft is None and (draft_tokens or draft_layers):
        given = "--draft-tokens" if draft_tokens else "--draft-layers"
        raise typer.BadParameter("it needs --draft.", param_hint=given)
    router = RouterConfig(
        model=model,
        served_model_name=served_model_name or model,
        host=host,
        http_port=http_port,
        grpc_port=grpc_port,
        chat_template=chat_template and str(Path(chat_template).expanduser().absolute()),
        image_hosts=words(image_hosts),
        infill_window=infill_window,
        context_store=context_store,
        max_contexts=max_contexts,
        context_memory=size(context_memory),
        context_idle_timeout=context_idle_timeout,
    )
    engine = EngineConfig(
        model=model,
        revision=revision,
        dtype=dtype,
        quantize=quantize,
        threads=threads,
        cache_tokens=cache_tokens,
        max_context=max_context,
        snapshot_memory=size(snapshot_memory) if snapshot_memory else None,
        mmproj=mmproj,
        encoder_cache_memory=size(encoder_cache_memory),
        draft=draft,
        draft_tokens=draft_tokens,
        draft_layers=tuple(map(int, words(draft_layers))) or None,
        host_workers=workers,
    )
    config = ClusterConfig(
        router=router, engine=engine, workers=workers, drain_timeout=drain_timeout
    )
    # Until the cluster takes the signals over, nothing is running that could need a drain.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        check_ports(host, {"--http-port": http_port, "--grpc-port": grpc_port})
        _run(_with_local_files(config))
    except KeyboardInterrupt:
        pass
    print("Stopped.", file=sys.stderr)


def _with_local_files(config: ClusterConfig) -> ClusterConfig:
    """Downloads once, here, so that every actor and every replacement reads the same files."""
    from instep_core.draft_files import resolve_draft
    from instep_core.model_files import resolve_model
    from instep_router.images.urls import parse_hosts
    from instep_router.text.jinja import read_template_file
    from instep_workers.models.registry import check_supported

    router, engine = config.router, config.engine
    # The router would refuse these too, but only after the downloads and Ray's start.
    parse_hosts(router.image_hosts)
    if router.chat_template:
        read_template_file(Path(router.chat_template))

    files = resolve_model(engine.model, engine.revision, check_supported, engine.mmproj)
    if config.workers > 1:
        # A lone worker's own check is enough, and spares this process the import of torch.
        from instep_workers.loading.load import check_workers_fit

        check_workers_fit(files, engine)
    try:
        draft = engine.draft and resolve_draft(engine.draft, check=check_supported).location
    except ConfigError as error:
        raise ConfigError(f"--draft: {error}") from None
    return dataclasses.replace(
        config,
        router=dataclasses.replace(router, model=files.location, mmproj=files.mmproj),
        engine=dataclasses.replace(
            engine, model=files.location, revision=None, mmproj=files.mmproj, draft=draft
        ),
    )


def _run(config: ClusterConfig) -> None:
    from instep_cluster.serve import serve

    logger = logging.getLogger("instep_cluster")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler())
    stdout = sys.stdout
    name = printable(config.router.model_name)
    host = f"[{config.router.host}]" if ":" in config.router.host else config.router.host

    def announce(http_port: int, grpc_port: int) -> None:
        addresses = f"http://{host}:{http_port}/v1 and gRPC {host}:{grpc_port}"
        print(f"Ready: serving {name} at {addresses}", file=stdout, flush=True)

    # Scripts read the ready line. Ray would add a page of guesses there for each dead worker.
    with Path(os.devnull).open("w") as nowhere, contextlib.redirect_stdout(nowhere):
        serve(config, announce)
