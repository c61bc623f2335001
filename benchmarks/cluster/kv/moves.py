"""A long prompt's pages come from elsewhere, against computing them on the same server."""

import asyncio
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.cluster.fleet import RunningCluster, Setup
from benchmarks.cluster.kv.figures import Figure, Sizes, require
from instep._bench.replies import TimedReply

_ANSWER_TOKENS = 4
_STREAM_TOKENS = 96
_TOKENS_BEFORE_THE_DRAIN = 8


async def from_disk(setup: Setup, sizes: Sizes) -> list[Figure]:
    """Each load is the first request of a new process, whose cache memory is untouched."""
    figures = []
    for seed in range(sizes.rounds):
        with tempfile.TemporaryDirectory(prefix="instep-kv-") as folder:
            flags = f"--kv-disk {folder}"
            async with setup.fleet(1, flags) as fleet:
                cold = await _cold(fleet, sizes, seed, _ANSWER_TOKENS)
            _drop_from_page_cache(Path(folder))
            async with setup.fleet(1, flags) as fleet:
                figures.append(await _loaded("First token from disk", fleet, cold, seed, "disk"))
    return figures


async def from_peer(setup: Setup, sizes: Sizes) -> list[Figure]:
    figures = []
    # Routing by cache would send the repeat to the worker that has its pages.
    async with setup.fleet(2, "--routing round-robin") as fleet:
        for seed in range(sizes.rounds):
            cold = await _cold(fleet, sizes, seed, _ANSWER_TOKENS)
            figures.append(await _loaded("First token from a peer", fleet, cold, seed, "peer"))
    return figures


async def in_a_drain(setup: Setup, sizes: Sizes) -> list[Figure]:
    async with setup.fleet(2, "--drain-timeout 0") as fleet:
        return [await _one_drain(fleet, sizes, seed) for seed in range(sizes.rounds)]


async def _ask(fleet: RunningCluster, length: int, seed: int, tokens: int) -> TimedReply:
    return await fleet.answer(fleet.cut(0, length), tokens, seed, f"round-{seed}")


async def _cold(fleet: RunningCluster, sizes: Sizes, seed: int, tokens: int) -> TimedReply:
    cold = await _ask(fleet, sizes.moved_tokens, seed, tokens)
    require(not cold.cached_tokens, "The cold run met a cache.")
    return cold


async def _loaded(
    work: str, fleet: RunningCluster, cold: TimedReply, seed: int, source: str
) -> Figure:
    length, counter = cold.prompt_tokens or 0, f"kv_loaded_tokens_total:{source}"
    before = await fleet.metric(counter)
    warm = await _ask(fleet, length, seed, _ANSWER_TOKENS)
    require(warm.tokens == cold.tokens, f"The answer from the {source} differs from the cold one.")
    loaded = await fleet.metric(counter, at_least=before + length - 1) - before
    proof = f"{loaded:,.0f} of {length:,} tokens loaded"
    return Figure(work, cold.first_token_seconds, warm.first_token_seconds, proof)


async def _one_drain(fleet: RunningCluster, sizes: Sizes, seed: int) -> Figure:
    """The pause includes what the start of the worker's replacement takes from the cores."""
    length, counter = sizes.moved_tokens, "kv_loaded_tokens_total:peer"
    cold = await _cold(fleet, sizes, seed, _STREAM_TOKENS)
    idle = await fleet.until(lambda worker: not worker.running, fleet.size)
    due = {worker.id: worker.computed_tokens_total + _TOKENS_BEFORE_THE_DRAIN for worker in idle}
    before = await fleet.metric(counter)
    stream = asyncio.create_task(_ask(fleet, length, seed, _STREAM_TOKENS))
    [drained] = await fleet.until(lambda worker: worker.computed_tokens_total >= due[worker.id])
    _, moved = await asyncio.gather(fleet.drain(drained), stream)
    require(moved.tokens == cold.tokens, "The answer that moved differs from its lone run.")
    loaded = await fleet.metric(counter, at_least=before + length) - before
    await fleet.replaced(drained)
    proof = f"{loaded:,.0f} tokens carried"
    return Figure("A drained stream's pause", cold.first_token_seconds, max(moved.gaps), proof)


def _drop_from_page_cache(folder: Path) -> None:
    """Where the system can, so that the blocks come from the disk itself."""
    if sys.platform == "linux":
        for path in folder.rglob("*.block"):
            with path.open("rb") as file:
                os.fsync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
