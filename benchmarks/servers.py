"""Starts, watches and stops the servers under test."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import orjson
import psutil

from benchmarks.load import BenchmarkError, Client

INSTEP = "instep"
LLAMA_CPP = "llama.cpp"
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

_HOST = "127.0.0.1"
_START_SECONDS = 600
_STOP_SECONDS = 45
_QUOTED_LOG_BYTES = 2000


@dataclass(frozen=True, slots=True, kw_only=True)
class Server:
    """One program with one choice of settings."""

    name: str
    settings: str
    command: tuple[str, ...]
    port_flags: tuple[str, ...]
    """Each is given a free port. The first is for HTTP."""
    tokenize_body: Callable[[str], Mapping[str, object]]


def instep_server(model: str, quantize: str | None, threads: int | None) -> Server:
    flags = ["--quantize", quantize] if quantize else []
    if threads:
        flags += ["--threads", str(threads)]
    return Server(
        name=INSTEP,
        settings=" ".join(flags) or "defaults",
        command=(sys.executable, "-m", "instep", "serve", model, "--host", _HOST, *flags),
        port_flags=("--http-port", "--grpc-port"),
        tokenize_body=lambda text: {"prompt": text, "add_special_tokens": False},
    )


def llama_server(
    program: Path, gguf: Path, *, slots: int, flash_attention: str, slot_tokens: int, threads: int
) -> Server:
    tuned = ("--parallel", str(slots), "--flash-attn", flash_attention)
    return Server(
        name=LLAMA_CPP,
        settings=" ".join(tuned),
        command=(
            *(str(program), "--model", str(gguf), "--host", _HOST, *tuned),
            *("--ctx-size", str(slots * slot_tokens), "--threads", str(threads)),
        ),
        port_flags=("--port",),
        tokenize_body=lambda text: {"content": text, "add_special": False},
    )


def drafting(server: Server, settings: Sequence[str], fixed: Sequence[str] = ()) -> Server:
    """The same server with more flags. Only `settings` show in the report."""
    return replace(
        server,
        name={INSTEP: INSTEP_DRAFTING, LLAMA_CPP: LLAMA_CPP_DRAFTING}[server.name],
        settings=" ".join([server.settings.removeprefix("defaults"), *settings]).strip(),
        command=(*server.command, *settings, *fixed),
    )


@dataclass(frozen=True, slots=True)
class RunningServer:
    server: Server
    pid: int
    client: Client
    startup_seconds: float
    """From starting the process to its first generated token."""

    async def tokenize(self, text: str) -> list[int]:
        reply = await self.client.request("/tokenize", self.server.tokenize_body(text))
        return list(orjson.loads(reply)["tokens"])

    def resident_bytes(self) -> int:
        """Of all its processes. On Linux, a page that several of them share counts once."""
        total = 0
        for process in _family(self.pid):
            with contextlib.suppress(psutil.NoSuchProcess):
                if sys.platform == "linux":
                    total += process.memory_full_info().pss
                else:
                    total += process.memory_info().rss
        return total


@contextlib.asynccontextmanager
async def running(server: Server) -> AsyncIterator[RunningServer]:
    """Yields once the server has answered. Afterwards none of its processes is left."""
    ports = _free_ports(len(server.port_flags))
    command = list(server.command)
    for flag, port in zip(server.port_flags, ports, strict=True):
        command += [flag, str(port)]
    client = Client(_HOST, ports[0])

    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = await asyncio.create_subprocess_exec(
            *command, stdin=asyncio.subprocess.DEVNULL, stdout=log, stderr=log
        )
        try:
            await _until_healthy(client, process)
            await client.complete([1], max_tokens=1)
            yield RunningServer(server, process.pid, client, time.perf_counter() - start)
        except BenchmarkError as error:
            end = os.fstat(log.fileno()).st_size
            tail = os.pread(log.fileno(), _QUOTED_LOG_BYTES, max(0, end - _QUOTED_LOG_BYTES))
            raise BenchmarkError(
                f"{server.name} ({server.settings}): {error}\n"
                f"Its log ends:\n{tail.decode(errors='replace')}"
            ) from error
        finally:
            await _stop(process)


async def _until_healthy(client: Client, process: asyncio.subprocess.Process) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.returncode is None:
        try:
            await client.request("/health")
        except BenchmarkError as error:
            if time.monotonic() > deadline:
                raise BenchmarkError(f"Not ready after {_START_SECONDS} s. {error}") from error
            await asyncio.sleep(0.05)
        else:
            return
    raise BenchmarkError(f"It exited with status {process.returncode} before it was ready.")


async def _stop(process: asyncio.subprocess.Process) -> None:
    if process.returncode is not None:
        return
    family = _family(process.pid)
    process.send_signal(signal.SIGTERM)
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(process.wait(), _STOP_SECONDS)
    # A straggler would take processor time from the next server.
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    await process.wait()


def _family(pid: int) -> list[psutil.Process]:
    try:
        parent = psutil.Process(pid)
        return [parent, *parent.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((_HOST, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in sockets]
