"""Usage: python -m benchmarks.overhead [--model MODEL] [--seconds 10] [--frontend http|grpc]"""

import argparse
import asyncio
import statistics
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

import grpc
import uvloop

from benchmarks.overhead.rig import private_node, start_rig
from benchmarks.overhead.streams import Stream, over_grpc, over_http
from benchmarks.report import table
from instep_cluster.node.ray_node import RayNode
from instep_core.config import EngineConfig
from instep_router.config import RouterConfig

Caller = Callable[[int], Coroutine[Any, Any, Stream]]

_CROWD = 512
# Just under the time for which a worker joins tokens, so nearly each is an event of its own.
_CROWD_STEP_SECONDS = 0.044
_PACED_STEP_SECONDS = 0.005
_LONE_REQUESTS = 200


def _spread(seconds: list[float]) -> str:
    high = statistics.quantiles(seconds, n=100, method="inclusive")[-1] if seconds[1:] else None
    median = f"{1e3 * statistics.median(seconds):.1f} ms"
    return median if high is None else f"{median} (99%: {1e3 * high:.1f} ms)"


async def first_token(call: Caller, worker: Any) -> dict[str, str]:
    """All that a caller waits for, the engine's bookkeeping included."""
    await worker.pace.remote(_PACED_STEP_SECONDS)
    seconds = []
    for _ in range(_LONE_REQUESTS):
        seconds.append((await call(2)).first_token_seconds)
        await asyncio.sleep(2 * _PACED_STEP_SECONDS)
    return {"First token, alone": _spread(seconds[_LONE_REQUESTS // 10 :])}


async def pace(call: Caller, worker: Any, streams: int, seconds: float) -> dict[str, str]:
    await worker.pace.remote(_PACED_STEP_SECONDS)
    tokens = max(int(seconds / 2 / _PACED_STEP_SECONDS), 2)
    done = await asyncio.gather(*(call(tokens) for _ in range(streams)))
    name = f"{streams} at a token every {1e3 * _PACED_STEP_SECONDS:g} ms"
    return {
        f"{name}: first token": _spread([stream.first_token_seconds for stream in done]),
        f"{name}: time for each token": _spread(
            [sum(stream.gaps) / (tokens - 1) for stream in done]
        ),
        f"{name}: between events": _spread([gap for stream in done for gap in stream.gaps]),
    }


async def crowd(call: Caller, worker: Any, router: Any, seconds: float) -> dict[str, str]:
    """Measured in the middle of the answers, when every stream runs."""
    await worker.pace.remote(_CROWD_STEP_SECONDS)
    tokens = max(int(seconds / _CROWD_STEP_SECONDS), 8)
    _, _, before = await router.meter.remote()
    streams = asyncio.gather(*(call(tokens) for _ in range(_CROWD)))
    readings = []
    for share in (0.25, 0.75):
        while (reading := await router.meter.remote())[2] < before + share * tokens * _CROWD:
            await asyncio.wait([streams], timeout=0.2)
            if streams.done():
                streams.result()
        readings.append(reading)
    events = sum(len(stream.arrivals) for stream in await streams)
    wall, processor, carried = (end - start for start, end in zip(*readings, strict=True))
    if not carried:
        raise RuntimeError("The streams ended too soon to be measured. Raise --seconds.")
    name = f"{_CROWD} streams"
    return {
        f"{name}: tokens a second": f"{carried / wall:,.0f}",
        f"{name}: tokens in an event": f"{tokens * _CROWD / events:.2f}",
        f"{name}: router's use of a core": f"{processor / wall:.0%}",
        f"{name}: router's time for a token": f"{1e6 * processor / carried:.0f} µs",
    }


async def measure(node: RayNode, model: str, frontends: list[str], seconds: float) -> None:
    config = RouterConfig(model=model, http_port=0, grpc_port=0, max_jobs_per_worker=2 * _CROWD)
    rig = await start_rig(node, config, EngineConfig(model=model, max_running=2 * _CROWD))
    router, worker, http_port, grpc_port = rig.router, rig.worker, rig.http_port, rig.grpc_port
    columns = []
    async with grpc.aio.insecure_channel(f"127.0.0.1:{grpc_port}") as channel:
        for frontend in frontends:
            call = (
                partial(over_http, http_port) if frontend == "http" else partial(over_grpc, channel)
            )
            figures = await first_token(call, worker)
            for streams in (1, 128):
                figures |= await pace(call, worker, streams, seconds)
            columns.append(figures | await crowd(call, worker, router, seconds))
    print(table(["", *frontends], [[name, *(c[name] for c in columns)] for name in columns[0]]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="only its tokenizer is used"
    )
    parser.add_argument("--seconds", type=float, default=10.0, help="the length of the streams")
    parser.add_argument("--frontend", choices=("http", "grpc"), action="append")
    arguments = parser.parse_args()
    with private_node() as node:
        frontends = arguments.frontend or ["http", "grpc"]
        uvloop.run(measure(node, arguments.model, frontends, arguments.seconds))


if __name__ == "__main__":
    main()
