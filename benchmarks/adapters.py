"""What LoRA adapters cost on a real server: many in a batch, many registered, and loading one.

Usage: python -m benchmarks.adapters [MODEL] [--rounds 3] [--tokens 64] [--registered 1000]
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from collections.abc import Sequence
from itertools import count, pairwise
from pathlib import Path

import orjson
import torch

from benchmarks.programs import instep_server
from benchmarks.report import table
from benchmarks.servers import running
from instep._bench.client import BenchClient
from instep._bench.errors import BenchmarkError
from instep._bench.replies import TimedReply
from instep_core.checkpoint.adapters.peft import CONFIG
from instep_core.checkpoint.model_files import resolve_model
from instep_workers.check.models.adapters import write_adapter

_STREAMS = 16
_RANK = 16
_PROMPT = range(1000, 1016)
_BARE = [""] * _STREAMS
_ADAPTED = [f"used-{number}" for number in range(_STREAMS)]


class _Rig:
    def __init__(self, client: BenchClient, tokens: int, rounds: int) -> None:
        self._client = client
        self._tokens = tokens
        self._rounds = rounds
        self._numbers = count(1)

    async def load(self, name: str, folder: Path) -> None:
        """The folder gets a new scale first, so no two loads have the same content."""
        config = orjson.loads((folder / CONFIG).read_bytes())
        config["lora_alpha"] = config["r"] * (1 + next(self._numbers) / 4096)
        (folder / CONFIG).write_bytes(orjson.dumps(config))
        body = {"lora_name": name, "lora_path": str(folder), "load_inplace": True}
        await self._client.endpoint.send("load_lora_adapter", body)

    async def worker(self) -> dict[str, int]:
        [worker] = orjson.loads((await self._client.endpoint.send("cluster")).body)["workers"]
        return dict(worker)

    async def streams(self, names: Sequence[str], tokens: int) -> list[TimedReply]:
        answers = (
            self._client.complete(
                _PROMPT,
                tokens,
                model=name,
                cache_salt=str(next(self._numbers)),
                return_token_ids=True,
            )
            for name in names
        )
        return await asyncio.gather(*answers)

    async def against_bare(self) -> str:
        """The two take turns, so that drift falls on both. A first turn brings the adapters in."""
        await self.streams(_ADAPTED, 2)
        pairs = [
            (await self._speed(_BARE), await self._speed(_ADAPTED)) for _ in range(self._rounds)
        ]
        bare, adapted = (statistics.median(each) for each in zip(*pairs, strict=True))
        ratio = statistics.median(own / base for base, own in pairs)
        return f"{ratio:.2f}x the bare model: {adapted:.0f} against {bare:.0f} tokens/s"

    async def while_loading(self, folder: Path) -> str:
        """New weights for an adapter that a running stream uses."""
        during: list[float] = []
        besides: list[float] = []
        seconds = []
        for _ in range(self._rounds):
            streams = asyncio.create_task(self.streams(_ADAPTED, 2 * self._tokens))
            while not streams.done() and not _all_decoding(await self.worker()):  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            await asyncio.sleep(0.2)
            began = time.perf_counter()
            await self.load(_ADAPTED[0], folder)
            ended = time.perf_counter()
            seconds.append(ended - began)
            replies = await streams
            if min(reply.ended for reply in replies) < ended:
                raise BenchmarkError("A stream ended before the load did. Raise --tokens.")
            for earlier, later in (pair for each in replies for pair in pairwise(each.arrivals)):
                if later > began:
                    (during if earlier < ended else besides).append(later - earlier)
        return (
            f"Longest pause {max(during):.2f} s, against {max(besides, default=0):.2f} s after it. "
            f"A load takes {statistics.median(seconds):.2f} s."
        )

    async def _speed(self, names: Sequence[str]) -> float:
        began = time.perf_counter()
        replies = await self.streams(names, self._tokens)
        seconds = time.perf_counter() - began
        if any(names) == (len({reply.tokens for reply in replies}) == 1):
            raise BenchmarkError("Greedy answers must differ between adapters, and only there.")
        return len(names) * self._tokens / seconds


def _all_decoding(worker: dict[str, int]) -> bool:
    return worker["running"] == _STREAMS and worker["uncomputed_tokens"] <= _STREAMS


async def measure(arguments: argparse.Namespace, folder: Path) -> None:
    weights = resolve_model(arguments.model).folder
    full = write_adapter(weights, folder / "full", rank=_RANK, dtype=torch.bfloat16, strength=0.1)
    small = write_adapter(weights, folder / "small", rank=1, modules=r".*\.[qv]_proj")
    async with running(instep_server(arguments.model, "q8_0", None, arguments.flags)) as live:
        rig = _Rig(live.client, arguments.tokens, arguments.rounds)
        for name in _ADAPTED:
            await rig.load(name, full)
        rows = [
            [f"{_STREAMS} streams on as many adapters of rank {_RANK}", await rig.against_bare()],
            ["Loading an adapter while serving", await rig.while_loading(full)],
        ]
        for number in range(_STREAMS, arguments.registered):
            await rig.load(f"idle-{number}", small)
        speed, worker = await rig.against_bare(), await rig.worker()
        held, budget = (worker[key] / 2**20 for key in ("adapter_bytes", "adapter_memory"))
        title = f"{arguments.registered:,} adapters registered, {_STREAMS} in use"
        rows.append([title, f"{speed}. The worker holds {held:.0f} of {budget:.0f} MiB."])
    print(table(["Work", "Result"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.adapters")
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=64, help="the length of each answer")
    parser.add_argument("--registered", type=int, default=1000, help="the idle ones have rank 1")
    parser.add_argument("--flags", default="", help="more flags for instep serve")
    arguments = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(measure(arguments, Path(folder)))
    except BenchmarkError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
