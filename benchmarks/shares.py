"""One key's latency alone, and while another key floods the server.

Usage: python -m benchmarks.shares [MODEL] [--load 10] [--seconds 20]
"""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.programs import instep_server
from benchmarks.report import table
from benchmarks.servers import running
from instep._bench.client import BenchClient
from instep._bench.endpoint import Endpoint
from instep._bench.errors import BenchmarkError, RequestError
from instep._bench.replies import TimedReply

_PROMPT_TOKENS = _ANSWER_TOKENS = 32
_BATCH = 32
_PAUSE_SECONDS = 0.2


@dataclass(slots=True)
class Key:
    """A caller, and what it got since the last `reset`."""

    client: BenchClient
    replies: list[TimedReply] = field(default_factory=list)
    refusals: int = 0

    async def ask(self) -> None:
        """With a new prompt each time, so that the prefix cache saves nothing."""
        prompt = random.choices(range(10, 200), k=_PROMPT_TOKENS)
        try:
            reply = await self.client.complete(prompt, _ANSWER_TOKENS)
        except RequestError as error:
            if error.kind != 429:
                raise
            self.refusals += 1
        else:
            self.replies.append(reply)

    async def one_at_a_time(self, seconds: float) -> None:
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            await self.ask()
            await asyncio.sleep(_PAUSE_SECONDS)

    async def flood(self, per_second: float) -> None:
        """Keeps its rate, whatever the answers."""
        due = time.perf_counter()
        async with asyncio.TaskGroup() as group:
            while True:
                group.create_task(self.ask())
                due += 1 / per_second
                await asyncio.sleep(due - time.perf_counter())

    def reset(self) -> None:
        self.replies, self.refusals = [], 0

    def row(self, name: str, usual: float | None) -> list[str]:
        counts = [str(len(self.replies)), str(self.refusals)]
        if not (usual and self.replies):
            return [name, *counts, "", "", ""]
        seconds = [reply.seconds for reply in self.replies]
        first = statistics.median(reply.first_token_seconds for reply in self.replies)
        whole = (statistics.median(seconds), max(seconds))
        times = (f"{each:.2f} s, {each / usual:.2f}\N{MULTIPLICATION SIGN}" for each in whole)
        return [name, *counts, f"{first:.2f} s", *times]


async def flooders_tokens(endpoint: Endpoint) -> float:
    """Its streams take turns and so end together, perhaps after a short run is over."""
    text = (await endpoint.send("/metrics")).body.decode()
    return sum(
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == "instep_key_generated_tokens_total" and sample.labels["key"] == "flood"
    )


async def measure(quiet: Key, flooder: Key, load: float, seconds: float) -> str:
    await quiet.one_at_a_time(seconds / 4)
    usual = statistics.median(reply.seconds for reply in quiet.replies)
    rows = [quiet.row("Quiet key, alone", usual)]
    quiet.reset()

    began = time.perf_counter()
    await asyncio.gather(*(flooder.ask() for _ in range(_BATCH)))
    capacity = len(flooder.replies) / (time.perf_counter() - began)

    async with asyncio.TaskGroup() as group:
        flood = group.create_task(flooder.flood(load * capacity))
        try:
            async with asyncio.timeout(60):
                while not flooder.refusals:  # noqa: ASYNC110
                    await asyncio.sleep(0.1)
        except TimeoutError:
            raise BenchmarkError("The flood did not fill the queue. Raise --load.") from None
        flooder.reset()
        before, began = await flooders_tokens(quiet.client.endpoint), time.perf_counter()
        await quiet.one_at_a_time(seconds)
        tokens = await flooders_tokens(quiet.client.endpoint) - before
        rate = tokens / (time.perf_counter() - began)
        flood.cancel()
    rows += [quiet.row("Quiet key, in the flood", usual), flooder.row("Flooding key", None)]
    heads = ["Caller", "Answers", "429s", "First token", "Whole answer, median", "Slowest"]
    rates = f"Capacity is {capacity:.1f} requests a second, and the flood {load * capacity:.0f}."
    part = rate / (capacity * _ANSWER_TOKENS)
    kept = f"The flooding key got {rate:.0f} tokens a second, {part:.0%} of its lone rate."
    return f"{rates} {kept}\n\n{table(heads, rows)}"


async def run(model: str, flags: str, load: float, seconds: float) -> str:
    with tempfile.TemporaryDirectory() as folder:
        (keys := Path(folder, "keys")).write_text("key-1 name=quiet\nkey-2 name=flood\n")
        sizes = f"--max-running {_BATCH} --max-queued-requests {4 * _BATCH}"
        server = instep_server(model, None, None, f"--api-key-file {keys} {sizes} {flags}")
        async with running(replace(server, first_request=("/health", None))) as live:
            endpoints = [Endpoint(live.client.endpoint.url, key=key) for key in ("key-1", "key-2")]
            quiet, flooder = (Key(BenchClient(endpoint, model="")) for endpoint in endpoints)
            try:
                await flooder.ask()
                flooder.reset()
                return await measure(quiet, flooder, load, seconds)
            finally:
                for endpoint in endpoints:
                    await endpoint.close()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shares")
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--load", type=float, default=10, help="the flood, in capacities")
    parser.add_argument("--seconds", type=float, default=20, help="for the quiet key in the flood")
    parser.add_argument("--flags", default="", help="more flags for instep serve")
    given = parser.parse_args()
    try:
        print(asyncio.run(run(given.model, given.flags, given.load, given.seconds)))
    except* BenchmarkError as errors:
        raise SystemExit(str(errors.exceptions[0])) from None


if __name__ == "__main__":
    main()
