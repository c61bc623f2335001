"""How each program under test is started, and which of its settings are worth a try."""

import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import typer

from benchmarks.servers import HOST, Server

INSTEP = "instep"
LLAMA_CPP = "llama.cpp"
VLLM = "vllm"
OPENVINO = "openvino"
PEERS = (LLAMA_CPP, VLLM, OPENVINO)
INSTEP_DRAFTING = "instep, drafting"
LLAMA_CPP_DRAFTING = "llama.cpp, drafting"

LLAMA_NGRAM_SETTINGS = (
    "--spec-type ngram-simple",
    "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 12",
    "--spec-type ngram-map-k",
    "--spec-type ngram-map-k4v",
    "--spec-type ngram-mod",
    "--spec-type ngram-cache",
)
LLAMA_DRAFT_MODEL_SETTINGS = (
    "--spec-type draft-simple",
    "--spec-type draft-simple --spec-draft-n-max 8 --spec-draft-p-min 0.5",
    "--spec-type draft-simple --spec-draft-n-max 16 --spec-draft-p-min 0.75",
)
VLLM_SETTINGS = ("--dtype bfloat16", "--dtype float32")
OPENVINO_SETTINGS = (
    "--max-batched-tokens 256",
    "--max-batched-tokens 2048",
    # Its defaults are bfloat16 where the processor has that, and an 8-bit cache.
    "--property INFERENCE_PRECISION_HINT=f32 --property KV_CACHE_PRECISION=f16",
)

_VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    # Or it looks for an address that faces the internet, and listens there.
    "VLLM_HOST_IP": HOST,
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    # Its own binding keeps one core for the scheduler, which on two cores halves its speed.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # In GiB. Or it takes most of the machine's memory.
    "VLLM_CPU_KVCACHE_SPACE": "2",
}


def instep_server(model: str, quantize: str | None, threads: int | None, more: str = "") -> Server:
    # A GGUF file is served as it is.
    flags = ["--quantize", quantize] if quantize and not is_gguf(model) else []
    if threads:
        flags += ["--threads", str(threads)]
    environment, extra = _split(more)
    # Peers draft only when asked to, and a drafter would flatter text that repeats itself.
    extra = ["--draft", "none", *extra]
    return Server(
        name=INSTEP,
        settings=" ".join([*flags, more]).strip() or "defaults",
        weights=_describe(model),
        command=(sys.executable, "-m", "instep", "serve", model, "--host", HOST, *flags, *extra),
        port_flags=("--http-port", "--grpc-port"),
        tokenize_body=_tokenize_prompt,
        environment=environment,
    )


def llama_server(
    program: Path,
    gguf: Path,
    *,
    slots: int,
    flash_attention: str,
    slot_tokens: int,
    threads: int,
    more: str = "",
) -> Server:
    arithmetic = ("--flash-attn", flash_attention, *split_flags(more))
    tuned = ("--parallel", str(slots), *arithmetic)
    return Server(
        name=LLAMA_CPP,
        settings=" ".join(tuned),
        weights=_describe(str(gguf)),
        slots=slots,
        command=(
            *(str(program), "--model", str(gguf), "--host", HOST, *tuned),
            *("--ctx-size", str(slots * slot_tokens), "--threads", str(threads)),
        ),
        port_flags=("--port",),
        tokenize_body=lambda text: {"content": text, "add_special": False},
        perplexity_command=(
            str(program.with_name("llama-perplexity")),
            *("--model", str(gguf), "--threads", str(threads), *arithmetic),
        ),
    )


def vllm_server(python: Path, model: str, settings: str, *, context: int, threads: int) -> Server:
    environment, flags = _split(settings)
    # vLLM installs Intel's OpenMP and asks for it to be preloaded, which makes it a fifth faster.
    openmp = python.absolute().parents[1] / "lib" / "libiomp5.so"
    if openmp.exists() and "LD_PRELOAD" not in environment:
        environment["LD_PRELOAD"] = str(openmp)
        settings = f"LD_PRELOAD={openmp.name} {settings}"
    return Server(
        name=VLLM,
        settings=settings,
        weights=_describe(model),
        command=(
            *(str(python), "-P", "-m", "vllm.entrypoints.openai.api_server", "--model", model),
            *("--host", HOST, "--max-model-len", str(context), "--enable-prompt-tokens-details"),
            *flags,
        ),
        port_flags=("--port",),
        tokenize_body=_tokenize_prompt,
        environment={**_VLLM_ENVIRONMENT, "OMP_NUM_THREADS": str(threads), **environment},
    )


def openvino_server(python: Path, export: Path, settings: str, *, threads: int) -> Server:
    environment, flags = _split(settings)
    size = sum(file.stat().st_size for file in export.glob("openvino_model.bin"))
    return Server(
        name=OPENVINO,
        settings=settings or "defaults",
        weights=f"{export.name} ({size:,} bytes)",
        command=(
            *(str(python), "-P", str(Path(__file__).with_name("openvino_driver.py")), str(export)),
            *("--property", f"INFERENCE_NUM_THREADS={threads}", *flags),
        ),
        port_flags=(),
        tokenize_body=_tokenize_prompt,
        environment={"OPENVINO_TELEMETRY_OPTOUT": "1", **environment},
    )


def drafting(
    server: Server, settings: Sequence[str], fixed: Sequence[str] = (), drafter: str = ""
) -> Server:
    """The same server with more flags. `fixed` ones do not show in the report."""
    return replace(
        server,
        weights=f"{server.weights} with {_describe(drafter)}" if drafter else server.weights,
        name={INSTEP: INSTEP_DRAFTING, LLAMA_CPP: LLAMA_CPP_DRAFTING}[server.name],
        settings=" ".join([server.settings.removeprefix("defaults"), *settings]).strip(),
        command=(*server.command, *settings, *fixed),
    )


def is_gguf(model: str) -> bool:
    return model.lower().endswith(".gguf")


def split_flags(settings: str) -> list[str]:
    try:
        return shlex.split(settings)
    except ValueError as error:
        raise typer.BadParameter(f"Cannot split {settings!r} into flags: {error}.") from None


def _describe(model: str) -> str:
    path = Path(model)
    return f"{path.name} ({path.stat().st_size:,} bytes)" if path.is_file() else model


def _tokenize_prompt(text: str) -> dict[str, object]:
    return {"prompt": text, "add_special_tokens": False}


def _split(settings: str) -> tuple[dict[str, str], list[str]]:
    """As in a shell, NAME=value before the flags sets a variable."""
    words = split_flags(settings)
    variables = list(takewhile(lambda word: "=" in word and not word.startswith("-"), words))
    return dict(word.split("=", 1) for word in variables), words[len(variables) :]
