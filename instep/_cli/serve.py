"""`instep serve`."""

import contextlib
import dataclasses
import logging
import math
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from instep._cli.ports import check_ports
from instep._cli.terminal import printable
from instep_cluster.config import ClusterConfig
from instep_core.config import DType, EngineConfig, Quantization
from instep_router.config import RouterConfig

MAX_WORKERS = 256
MAX_THREADS = 1024
MAX_PORT = 65535


def _option(
    name: str, help: str, metavar: str | None = None, **checks: int | Callable[[Any], Any]
) -> Any:
    """A flag, and the environment variable of the same name."""
    variable = "INSTEP_" + name.upper().replace("-", "_")
    settings: dict[str, Any] = {"envvar": variable, "help": help, "metavar": metavar, **checks}
    return typer.Option(f"--{name}", show_envvar=False, **settings)


def _not_blank(value: str | None) -> str | None:
    if value is not None and not value.strip():
        raise typer.BadParameter("it is empty.")
    return value


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise typer.BadParameter(f"{value} is not a number of seconds.")
    return value


def serve(
    model: Annotated[
        str,
        typer.Argument(
            envvar="INSTEP_MODEL",
            metavar="MODEL",
            help="A Hugging Face name, or a folder of safetensors.",
            callback=_not_blank,
        ),
    ],
    workers: Annotated[
        int, _option("workers", "Copies of the model.", "N", min=1, max=MAX_WORKERS)
    ] = 1,
    threads: Annotated[
        int | None,
        _option(
            "threads",
            "Threads for each worker. By default they share the cores.",
            "N",
            min=1,
            max=MAX_THREADS,
        ),
    ] = None,
    host: Annotated[
        str, _option("host", "The address to listen on.", "HOST", callback=_not_blank)
    ] = "127.0.0.1",
    http_port: Annotated[
        int, _option("http-port", "0 picks a free port.", "PORT", min=0, max=MAX_PORT)
    ] = 8000,
    grpc_port: Annotated[
        int, _option("grpc-port", "0 picks a free port.", "PORT", min=0, max=MAX_PORT)
    ] = 50051,
    quantize: Annotated[
        Quantization | None, _option("quantize", "Quantise the weights as they load.")
    ] = None,
    cache_tokens: Annotated[
        int | None,
        _option(
            "cache-tokens",
            "Tokens in each worker's KV cache. By default it is sized from free memory.",
            "N",
            min=2,
        ),
    ] = None,
    max_context: Annotated[
        int | None,
        _option(
            "max-context",
            "The most tokens in a prompt and its answer. By default, the model's own limit.",
            "N",
            min=2,
        ),
    ] = None,
    dtype: Annotated[
        DType, _option("dtype", "Precision of the weights. auto keeps the checkpoint's.")
    ] = "auto",
    served_model_name: Annotated[
        str | None,
        _option(
            "served-model-name",
            "The model's name in the API. By default, MODEL.",
            "NAME",
            callback=_not_blank,
        ),
    ] = None,
    revision: Annotated[
        str | None,
        _option("revision", "A branch, tag or commit on the hub.", "REV", callback=_not_blank),
    ] = None,
    drain_timeout: Annotated[
        float,
        _option(
            "drain-timeout",
            "How long running requests get to finish after SIGTERM or Ctrl-C.",
            "SECONDS",
            min=0,
            callback=_finite,
        ),
    ] = 30.0,
) -> None:
    """Serve MODEL over OpenAI-compatible HTTP and over gRPC.

    Each flag has an environment variable: INSTEP_HTTP_PORT for --http-port, and so on.
    """
    router = RouterConfig(
        model=model,
        served_model_name=served_model_name or model,
        host=host,
        http_port=http_port,
        grpc_port=grpc_port,
    )
    engine = EngineConfig(
        model=model,
        revision=revision,
        dtype=dtype,
        quantize=quantize,
        threads=threads,
        cache_tokens=cache_tokens,
        max_context=max_context,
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
        _run(_with_model_folder(config))
    except KeyboardInterrupt:
        pass
    print("Stopped.", file=sys.stderr)


def _with_model_folder(config: ClusterConfig) -> ClusterConfig:
    """Downloads once, here, so that every actor and every replacement reads the same files."""
    from instep_core.model_files import resolve_model
    from instep_workers.models.registry import check_supported

    files = resolve_model(config.engine.model, config.engine.revision, check=check_supported)
    return dataclasses.replace(
        config,
        router=dataclasses.replace(config.router, model=files.location),
        engine=dataclasses.replace(config.engine, model=files.location, revision=None),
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
