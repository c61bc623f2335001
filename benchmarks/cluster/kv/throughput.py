"""The same work on a server with both tiers and on one with none: with many hits, and with none."""

import asyncio
import contextlib
import tempfile
from collections.abc import AsyncIterator, Sequence

from benchmarks.cluster.conversations import converse, final_length
from benchmarks.cluster.fleet import RunningCluster, Setup
from benchmarks.cluster.kv.figures import Figure, Sizes, require
from instep._bench.replies import TimedReply

_CONVERSATIONS = 10
_TURNS = 3
_PREFIXES_PER_CACHE = 4
_BATCH = 4
_BATCHES_CACHED = 2
_BATCH_ANSWER_TOKENS = 16
_PAIRS_PER_ROUND = 4


async def with_hits(setup: Setup, sizes: Sizes) -> list[Figure]:
    """Without each conversation's first turn, which no cache can help."""
    prefix, figures = sizes.prefix_tokens, []
    cache = max(_CONVERSATIONS * prefix // _PREFIXES_PER_CACHE, final_length(prefix, _TURNS))
    async with _servers(setup, f"--cache-tokens {cache}") as (plain, tiered):
        for seed in range(sizes.rounds):
            before = await tiered.metric("kv_loaded_tokens_total")
            slow, fast = [
                _later(await converse(fleet, _CONVERSATIONS, prefix, _TURNS, seed))
                for fleet in (plain, tiered)
            ]
            _require_equal(slow, fast)
            loaded = await tiered.metric("kv_loaded_tokens_total", at_least=before + 1) - before
            proof = f"{loaded:,.0f} tokens loaded; {_hits(fast):.0%} cached, not {_hits(slow):.0%}"
            work = "Later turns of conversations four times the cache"
            figures.append(Figure(work, _seconds(slow), _seconds(fast), proof))
    return figures


async def without_hits(setup: Setup, sizes: Sizes) -> list[Figure]:
    length, figures = sizes.prefix_tokens // 2, []
    cache = _BATCHES_CACHED * _BATCH * (length + _BATCH_ANSWER_TOKENS)
    async with _servers(setup, f"--cache-tokens {cache}") as servers:
        tiered = servers[1]
        # Both caches are filled first, since only a worker with tiers prefaults memory while idle.
        for fleet in servers:
            for filling in range(_BATCHES_CACHED):
                await _batch(fleet, length, sizes.rounds * _PAIRS_PER_ROUND + filling)
        for seed in range(sizes.rounds * _PAIRS_PER_ROUND):
            before = await tiered.metric("kv_saved_bytes_total:disk")
            # Each goes first as often, so that a machine's drift cancels.
            turn = -1 if seed % 2 else 1
            off, on = [await _batch(fleet, length, seed) for fleet in servers[::turn]][::turn]
            _require_equal(off, on)
            require(not _hits(on), "A prompt met a cache.")
            saved = await tiered.metric("kv_saved_bytes_total:disk", at_least=before + 1) - before
            proof = f"{saved / 1e6:,.0f} MB written to disk"
            figures.append(Figure("Both tiers on, no hits", _seconds(off), _seconds(on), proof))
    return figures


@contextlib.asynccontextmanager
async def _servers(
    setup: Setup, flags: str = ""
) -> AsyncIterator[tuple[RunningCluster, RunningCluster]]:
    """Without tiers, and with. One is idle while the other is measured."""
    with tempfile.TemporaryDirectory(prefix="instep-kv-") as folder:
        tiers = f"{flags} --kv-host-memory 1GiB --kv-disk {folder}"
        async with setup.fleet(1, flags) as plain, setup.fleet(1, tiers) as tiered:
            yield plain, tiered


async def _batch(fleet: RunningCluster, length: int, seed: int) -> list[TimedReply]:
    prompt = fleet.cut(0, length)
    return await asyncio.gather(
        *(fleet.answer(prompt, _BATCH_ANSWER_TOKENS, n, f"{seed}-{n}") for n in range(_BATCH))
    )


def _later(turns: list[list[TimedReply]]) -> list[TimedReply]:
    return [reply for turn in turns[1:] for reply in turn]


def _seconds(replies: Sequence[TimedReply]) -> float:
    return max(reply.ended for reply in replies) - min(reply.sent for reply in replies)


def _hits(replies: Sequence[TimedReply]) -> float:
    return sum(r.cached_tokens for r in replies) / sum(r.prompt_tokens or 0 for r in replies)


def _require_equal(plain: Sequence[TimedReply], tiered: Sequence[TimedReply]) -> None:
    same = [reply.tokens for reply in plain] == [reply.tokens for reply in tiered]
    require(same, "An answer differs between the servers with tiers and without.")
