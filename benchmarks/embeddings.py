"""Embeds passages through HTTP, against sentence-transformers in this process.

Usage: python -m benchmarks.embeddings [MODEL] [--passages 1000] [--rounds 1]
"""

import argparse
import asyncio
import random
import statistics
import time
from base64 import b64decode
from dataclasses import replace
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

from benchmarks.programs import instep_server
from benchmarks.report import table
from benchmarks.servers import running
from instep._bench.errors import BenchmarkError
from instep_workers.hardware.host import usable_cores

_WORDS = 20, 100
_WARM_UP = 64
_BATCH_SIZES = 8, 16, 32
_FORMATS = {"float32": "--dtype float32", "8 bits": "--quantize q8_0"}


class Run(NamedTuple):
    name: str
    seconds: float
    vectors: NDArray[np.float32]


def passages(count: int) -> list[str]:
    """Of varied lengths, from the Python language reference."""
    words = [word for text in topics.values() for word in text.split() if word[0].isalpha()]
    draw = random.Random(0)
    starts = [draw.randrange(len(words) - _WORDS[1]) for _ in range(count)]
    return [" ".join(words[start : start + draw.randint(*_WORDS)]) for start in starts]


def in_process(model: str, texts: list[str], threads: int, rounds: int) -> Run:
    """At the batch size that is fastest on a sample. The library sorts the texts by length."""
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    library = SentenceTransformer(model, device="cpu", model_kwargs={"dtype": torch.float32})

    def encode(some: list[str], size: int) -> tuple[float, Any]:
        began = time.perf_counter()
        vectors = library.encode(some, batch_size=size)
        return time.perf_counter() - began, vectors

    # Alike in length, as a whole run's batches are.
    sample = sorted(texts, key=len)[len(texts) // 2 :][:_WARM_UP]
    encode(sample, max(_BATCH_SIZES))
    size = min(_BATCH_SIZES, key=lambda size: encode(sample, size)[0])
    times, vectors = zip(*(encode(texts, size) for _ in range(rounds)), strict=True)
    name = f"sentence-transformers in process, float32, batches of {size}"
    return Run(name, statistics.median(times), vectors[0])


async def through_http(
    model: str, texts: list[str], threads: int, rounds: int, weights: str
) -> tuple[Run, int]:
    """The run and its tokens. The time ends when the client has an array."""
    options = {"encoding_format": "base64", "truncate": True}
    server = instep_server(model, None, threads, _FORMATS[weights])
    warm_up = "embeddings", {"input": texts[:_WARM_UP], **options}
    times = []
    async with running(replace(server, first_request=warm_up)) as live:
        for _ in range(rounds):
            began = time.perf_counter()
            sent = await live.client.endpoint.send("embeddings", {"input": texts, **options})
            reply = orjson.loads(sent.body)
            rows = [np.frombuffer(b64decode(row["embedding"]), "<f4") for row in reply["data"]]
            vectors = np.stack(rows)
            times.append(time.perf_counter() - began)
    run = Run(f"instep through HTTP, {weights}", statistics.median(times), vectors)
    return run, reply["usage"]["prompt_tokens"]


def _row(run: Run, reference: Run) -> list[str]:
    ours, theirs = (each.vectors.astype(np.float64) for each in (run, reference))
    cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    speed = [f"{run.seconds:.2f} s", f"{len(ours) / run.seconds:.0f}"]
    if run is reference:
        return [run.name, *speed, "", ""]
    closeness = f"{cosines.min():.6f}, {cosines.mean():.6f}"
    return [
        run.name,
        *speed,
        f"{reference.seconds / run.seconds:.2f}\N{MULTIPLICATION SIGN}",
        closeness,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embeddings")
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--passages", type=int, default=1000, help="all go in one request")
    parser.add_argument("--rounds", type=int, default=1, help="the median is shown")
    parser.add_argument("--threads", type=int, default=usable_cores(), help="for each program")
    given = parser.parse_args()
    work = given.model, passages(given.passages), given.threads, given.rounds
    try:
        served = [asyncio.run(through_http(*work, weights)) for weights in _FORMATS]
    except BenchmarkError as error:
        raise SystemExit(str(error)) from None
    reference = in_process(*work)
    print(f"{given.passages} passages, {served[0][1]} tokens, {given.threads} threads.\n")
    rows = [_row(run, reference) for run in (reference, *(run for run, _ in served))]
    print(table(["Program", "Time", "Passages/s", "Speed", "Cosines: least, mean"], rows))


if __name__ == "__main__":
    main()
