"""Starts, watches and stops the servers under test."""

import asyncio
import contextlib
import os
import random
import signal
import socket
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from itertools import islice

import orjson
import psutil

from benchmarks.pipe import PipeEndpoint
from instep._bench.client import BenchClient
from instep._bench.endpoint import MAX_REPLY_BYTES, Endpoint
from instep._bench.errors import BenchmarkError

HOST = "127.0.0.1"
_PORTS = range(20000, 30000)
_START_SECONDS = 1200
_STOP_SECONDS = 45
_QUOTED_LOG_BYTES = 2000


@dataclass(frozen=True, slots=True, kw_only=True)
class Server:
    """One program with one choice of settings."""

    name: str
    settings: str
    weights: str = ""
    """What it serves, for the report."""
    command: tuple[str, ...]
    port_flags: tuple[str, ...]
    """Each is given a free port. The first is for HTTP. With none, a pipe is used."""
    tokenize_body: Callable[[str], Mapping[str, object]]
    environment: Mapping[str, str] = field(default_factory=dict)
    slots: int | None = None
    """The most requests that it runs at once, if its settings limit that."""
    first_request: tuple[str, Mapping[str, object] | None] | None = None
    """A route and a body, for a model that cannot be asked for a token."""
    perplexity_command: tuple[str, ...] = ()
    """llama.cpp's tool for that, since its server cannot score a prompt."""


@dataclass(frozen=True, slots=True)
class RunningServer:
    server: Server
    pid: int
    client: BenchClient
    startup_seconds: float
    """From starting the process to its first generated token."""

    async def tokenize(self, text: str) -> list[int]:
        reply = await self.client.endpoint.send("/tokenize", self.server.tokenize_body(text))
        return list(orjson.loads(reply.body)["tokens"])

    def kill(self, pid: int) -> None:
        """Kills one of its processes, and refuses any other."""
        for process in _family(self.pid):
            if process.pid == pid:
                return process.kill()
        raise BenchmarkError(f"Process {pid} is not one of the server's.")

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

    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = await asyncio.create_subprocess_exec(
            *command,
            env={**os.environ, **server.environment},
            stdin=asyncio.subprocess.DEVNULL if ports else asyncio.subprocess.PIPE,
            stdout=log if ports else asyncio.subprocess.PIPE,
            stderr=log,
            limit=MAX_REPLY_BYTES,
        )
        endpoint = Endpoint(f"http://{HOST}:{ports[0]}") if ports else PipeEndpoint(process)
        client = BenchClient(endpoint, model="")
        try:
            await _until_healthy(client, process)
            if server.first_request:
                await client.endpoint.send(*server.first_request)
            else:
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
            await client.endpoint.close()
            await _stop(process)


async def _until_healthy(client: BenchClient, process: asyncio.subprocess.Process) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.returncode is None:
        try:
            await client.endpoint.send("/health")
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
    """Below those that the system hands out, one of which Ray could take first."""
    ports = (port for port in random.sample(_PORTS, 1000) if _is_free(port))
    return list(islice(ports, count))


def _is_free(port: int) -> bool:
    try:
        socket.create_server((HOST, port)).close()
    except OSError:
        return False
    return True
