"""Usage: python -m benchmarks.bystander [--model MODEL] [--load NAME]..."""

import argparse
import asyncio
import json
import multiprocessing
import resource
import sys
import time
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass

import grpc
import psutil
import uvloop

from benchmarks.bystander.loads import CONTEXT, CROWD, LOADS, OK, LoadClient, send
from benchmarks.overhead.rig import Rig, private_node, start_rig
from benchmarks.report import table
from instep_cluster.node.ray_node import RayNode
from instep_core.config import EngineConfig
from instep_router.config import RouterConfig

LONGEST_PAUSE_SECONDS = 0.5
ROUTER_MEMORY_BYTES = 2 * 2**30
"""As docs/sizing.md states it."""

_STEP_SECONDS = 0.002
_SMALL_CHAT = {"messages": [{"role": "user", "content": "Tell me more. " * 220}]}
_HEADER = [
    "Load",
    "Longest pause",
    "Longest turn of the loop",
    "Longest gap between the worker's steps",
    "Slowest 3 kB chat to tokenize",
    "Router's peak memory",
    "Took",
    "Answers",
]


@dataclass(slots=True)
class Worst:
    pause: float = 0.0
    small_chat: float = 0.0
    memory: int = 0


async def watch_stream(rig: Rig, worst: Worst, begun: asyncio.Event) -> None:
    body = {"prompt": "Hello", "max_tokens": CONTEXT - 16, "ignore_eos": True, "stream": True}
    data = json.dumps(body).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", rig.http_port)
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    writer.write(head % len(data) + data)
    await reader.readuntil(b'"text":')
    begun.set()
    try:
        while True:
            waiting_since = time.monotonic()
            try:
                received = await reader.read(65536)
            finally:
                worst.pause = max(worst.pause, time.monotonic() - waiting_since)
            if not received or b"[DONE]" in received:
                raise RuntimeError(f"The bystander's stream ended: {received[-300:]!r}")
    finally:
        writer.close()


async def watch_small_chats(caller: LoadClient, worst: Worst) -> None:
    while True:
        began = time.monotonic()
        if (status := await caller.post("/tokenize", _SMALL_CHAT)) != OK:
            raise RuntimeError(f"A small chat got {status}.")
        worst.small_chat = max(worst.small_chat, time.monotonic() - began)
        await asyncio.sleep(0.2)


async def watch_memory(router: psutil.Process, worst: Worst) -> None:
    while True:
        worst.memory = max(worst.memory, router.memory_info().rss)
        await asyncio.sleep(0.01)


async def beside(
    name: str, rig: Rig, caller: LoadClient, sender: Executor
) -> tuple[list[str], bool]:
    """A row of the table, and whether it meets the targets."""
    worst, begun = Worst(), asyncio.Event()
    router = psutil.Process(await rig.router.pid.remote())
    async with asyncio.TaskGroup() as group:
        watchers = [
            group.create_task(watch_stream(rig, worst, begun)),
            group.create_task(watch_small_chats(caller, worst)),
            group.create_task(watch_memory(router, worst)),
        ]
        await begun.wait()
        await rig.router.longest_turn.remote()
        await rig.worker.longest_gap.remote()
        began = time.monotonic()
        answers = await asyncio.wrap_future(sender.submit(send, name, rig.http_port, rig.grpc_port))
        seconds = time.monotonic() - began
        await asyncio.sleep(0.5)  # Freeing what the load left can stall the loop too.
        for watcher in watchers:
            watcher.cancel()
    row = [
        LOADS[name][0],
        f"{worst.pause:.2f} s",
        f"{await rig.router.longest_turn.remote():.2f} s",
        f"{await rig.worker.longest_gap.remote():.2f} s",
        f"{worst.small_chat:.2f} s",
        f"{worst.memory / 2**20:,.0f} MiB",
        f"{seconds:.1f} s",
        ", ".join(f"{count:,} {status}" for status, count in answers.most_common()),
    ]
    return row, worst.pause < LONGEST_PAUSE_SECONDS and worst.memory < ROUTER_MEMORY_BYTES


async def measure(node: RayNode, model: str, names: list[str]) -> bool:
    config = RouterConfig(model=model, http_port=0, grpc_port=0, max_jobs_per_worker=3 * CROWD)
    rig = await start_rig(node, config, EngineConfig(model=model, max_context=CONTEXT))
    await rig.worker.pace.remote(_STEP_SECONDS)
    for actor in (rig.router, rig.worker):
        await actor.log_no_requests.remote()
    rows, missed = [], []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as sender:
        async with grpc.aio.insecure_channel(f"127.0.0.1:{rig.grpc_port}") as channel:
            for name in names:
                row, met = await beside(name, rig, LoadClient(rig.http_port, channel), sender)
                print(*row, sep="; ", file=sys.stderr)
                rows.append(row)
                missed += [] if met else [name]
    print(table(_HEADER, rows))
    print(
        f"\nThe targets are {LONGEST_PAUSE_SECONDS} s and {ROUTER_MEMORY_BYTES // 2**20:,} MiB. "
        + (f"Missed by: {', '.join(missed)}." if missed else "Every load meets them.")
    )
    return not missed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bystander")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="only its tokenizer is used"
    )
    parser.add_argument("--load", choices=LOADS, action="append", help="by default, all")
    arguments = parser.parse_args()
    # Each request of a crowd takes a socket, here and in the router.
    files, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(files, 2 * CROWD), most_files))
    with private_node() as node:
        met = uvloop.run(measure(node, arguments.model, arguments.load or list(LOADS)))
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
