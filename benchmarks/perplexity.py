"""Scores one text with each program, by the method of llama.cpp's `llama-perplexity`."""

import asyncio
import math
import re
import statistics
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import orjson

from benchmarks.servers import RunningServer, Server, running
from benchmarks.workloads import source_text
from instep._bench.errors import BenchmarkError, RequestError

CHUNK_TOKENS, CHUNKS = 512, 4
_CHARACTERS = 20_000


async def measure_perplexity(server: Server) -> float | str:
    """The figure, or why this program gives none."""
    text = source_text(_CHARACTERS)
    if server.perplexity_command:
        return await asyncio.to_thread(_by_llama_cpp, server.perplexity_command, text)
    async with running(server) as live:
        try:
            return await score(live, text)
        except RequestError as error:
            return str(error)


async def score(live: RunningServer, text: str) -> float:
    """Only the second half of a chunk counts, so that each token has some context."""
    send = live.client.endpoint.send
    reply = await send("/tokenize", {"prompt": text, "add_special_tokens": True})
    tokens = orjson.loads(reply.body)["tokens"]
    if len(tokens) < CHUNKS * CHUNK_TOKENS:
        raise BenchmarkError(f"The text has {len(tokens)} tokens, too few to be scored.")
    has_begin_token = tokens[0] != (await live.tokenize(text))[0]
    scores: list[float] = []
    for start in range(0, CHUNKS * CHUNK_TOKENS, CHUNK_TOKENS):
        chunk = tokens[start : start + CHUNK_TOKENS]
        if has_begin_token:
            chunk[0] = tokens[0]
        fields = {"prompt": chunk, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
        reply = await send("completions", {"model": live.client.model, **fields})
        logprobs = orjson.loads(reply.body)["choices"][0]["logprobs"]["token_logprobs"]
        if len(logprobs) < CHUNK_TOKENS:
            raise BenchmarkError(f"It scored {len(logprobs)} tokens of {CHUNK_TOKENS}.")
        scores += logprobs[CHUNK_TOKENS // 2 + 1 : CHUNK_TOKENS]
    return math.exp(-statistics.fmean(scores))


def _by_llama_cpp(command: Sequence[str], text: str) -> float | str:
    program = Path(command[0])
    if not program.is_file():
        return f"its server cannot score a prompt, and {program.name} is not beside it."
    sizes = ("-c", str(CHUNK_TOKENS), "-b", str(CHUNK_TOKENS), "--chunks", str(CHUNKS))
    with tempfile.NamedTemporaryFile() as file:
        file.write(text.encode())
        file.flush()
        arguments = [*command, "-f", file.name, "--no-escape", *sizes]
        done = subprocess.run(arguments, capture_output=True, check=False)
    printed = (done.stdout + done.stderr).decode(errors="replace")
    if found := re.search(r"Final estimate: PPL = ([\d.]+)", printed):
        return float(found[1])
    ending = " ".join(printed[-200:].split())
    return f"{program.name} exited with status {done.returncode}: {ending}"
