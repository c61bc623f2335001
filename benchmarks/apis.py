"""What /v1/responses and /v1/messages cost over the equal chat, on a real server.

Usage: python -m benchmarks.apis [MODEL] [--seconds 40] [--tokens 32]
"""

import argparse
import asyncio
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from benchmarks.programs import instep_server
from benchmarks.report import table
from benchmarks.servers import running
from instep._bench.endpoint import Endpoint
from instep._bench.errors import BenchmarkError

Json = dict[str, Any]
Requests = dict[str, tuple[str, Json]]
"""By name, a route and a body."""

_CHAT = "Chat"
_STREAMS = (1, 8)
_CALLS = 4
_SYSTEM, _TASK = "You mend programs.", "Find the fault, and explain it."
_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
_CACHED = re.compile(rb'"(?:cached_tokens|cache_read_input_tokens)":(\d+)')
_WRITTEN = re.compile(rb'"(?:completion|output)_tokens":(\d+)')


def _rounds() -> Iterator[tuple[str, str, str]]:
    """The id, the path and the result of each of an agent's earlier calls."""
    return ((f"call_{n}", f"{n}.py", f"def f{n}(x):\n    return x / {n}") for n in range(_CALLS))


def _chat(tokens: int) -> Json:
    messages: list[Json] = [
        {"role": "system", "content": _SYSTEM},
        {"role": "user", "content": _TASK},
    ]
    for id_, path, result in _rounds():
        call = {"id": id_, "function": {"name": "read", "arguments": f'{{"path": "{path}"}}'}}
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": id_, "content": result})
    tools = [{"type": "function", "function": {"name": "read", "parameters": _SCHEMA}}]
    usage = {"stream_options": {"include_usage": True}}
    return {"messages": messages, "tools": tools, "max_tokens": tokens} | usage


def _responses(tokens: int) -> Json:
    items: list[Json] = [{"role": "user", "content": _TASK}]
    for id_, path, result in _rounds():
        call = {"call_id": id_, "name": "read", "arguments": f'{{"path": "{path}"}}'}
        items.append({"type": "function_call"} | call)
        items.append({"type": "function_call_output", "call_id": id_, "output": result})
    tools = [{"type": "function", "name": "read", "parameters": _SCHEMA, "strict": False}]
    return {"instructions": _SYSTEM, "input": items, "tools": tools, "max_output_tokens": tokens}


def _messages(tokens: int) -> Json:
    messages: list[Json] = [{"role": "user", "content": _TASK}]
    for id_, path, result in _rounds():
        call = {"type": "tool_use", "id": id_, "name": "read", "input": {"path": path}}
        answer = {"type": "tool_result", "tool_use_id": id_, "content": result}
        messages.append({"role": "assistant", "content": [call]})
        messages.append({"role": "user", "content": [answer]})
    tools = [{"name": "read", "input_schema": _SCHEMA}]
    return {"system": _SYSTEM, "messages": messages, "tools": tools, "max_tokens": tokens}


def equal_requests(tokens: int) -> Requests:
    """One turn of an agent's, streamed. A second chat shows what noise alone does."""
    requests = {
        _CHAT: ("chat/completions", _chat(tokens)),
        "Chat again": ("chat/completions", _chat(tokens)),
        "Responses": ("responses", _responses(tokens)),
        "Responses, not stored": ("responses", _responses(tokens) | {"store": False}),
        "Messages": ("messages", _messages(tokens)),
    }
    common = {"stream": True, "temperature": 0, "ignore_eos": True}
    return {name: (route, body | common) for name, (route, body) in requests.items()}


async def _seconds(endpoint: Endpoint, route: str, body: Json, streams: int, tokens: int) -> float:
    began = time.perf_counter()
    replies = await asyncio.gather(*(endpoint.send(route, body) for _ in range(streams)))
    taken = time.perf_counter() - began
    for reply in replies:
        if _WRITTEN.findall(reply.body)[-1:] != [b"%d" % tokens]:
            raise BenchmarkError(f"{route} did not give {tokens} tokens: {reply.body[-300:]!r}")
    return taken


async def _warm_up(endpoint: Endpoint, requests: Requests) -> None:
    """With the prompt cached, an API's own cost weighs most. Equal hits show equal prompts."""
    await endpoint.send(*requests[_CHAT])
    hits = {
        name: _CACHED.findall((await endpoint.send(*request)).body)[-1]
        for name, request in requests.items()
    }
    if len(set(hits.values())) > 1:
        raise BenchmarkError(f"The APIs made different prompts. Their cached tokens: {hits}")


async def compare(endpoint: Endpoint, streams: int, tokens: int, seconds: float) -> list[list[str]]:
    """Each round sends every request once, and begins with another, so drift falls on all alike."""
    requests = equal_requests(tokens)
    order = list(requests)
    times: dict[str, list[float]] = defaultdict(list)
    await _warm_up(endpoint, requests)
    deadline = time.monotonic() + seconds
    while len(times[_CHAT]) < 2 or time.monotonic() < deadline:
        for name in order:
            times[name].append(await _seconds(endpoint, *requests[name], streams, tokens))
        order = [*order[1:], order[0]]
    rows = []
    for name in requests:
        costs = [own / chat - 1 for own, chat in zip(times[name], times[_CHAT], strict=True)]
        low, median, high = statistics.quantiles(costs, n=4, method="inclusive")
        cost = "" if name == _CHAT else f"{median:+.1%} ({low:+.1%} to {high:+.1%})"
        milliseconds = f"{1e3 * statistics.median(times[name]):.0f} ms"
        rows.append([name, str(streams), str(len(costs)), milliseconds, cost])
    return rows


async def measure(model: str, tokens: int, seconds: float) -> None:
    rows = []
    async with running(instep_server(model, "q8_0", None)) as live:
        for streams in _STREAMS:
            rows += await compare(live.client.endpoint, streams, tokens, seconds / len(_STREAMS))
    print(table(["API", "Streams", "Rounds", "Time", "Over chat: median (quartiles)"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.apis")
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=float, default=40.0, help="the time spent measuring")
    parser.add_argument("--tokens", type=int, default=32, help="the length of each answer")
    arguments = parser.parse_args()
    try:
        asyncio.run(measure(arguments.model, arguments.tokens, arguments.seconds))
    except BenchmarkError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
