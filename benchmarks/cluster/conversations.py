"""Conversations that each have a long prefix of their own, and grow by short turns."""

import asyncio
import random

from benchmarks.cluster.fleet import RunningCluster
from instep._bench.replies import TimedReply

_TURN_TOKENS = 16
_OUTPUT_TOKENS = 8
_CLIENTS = 2


def final_length(prefix_tokens: int, turns: int) -> int:
    return prefix_tokens + turns * (_TURN_TOKENS + _OUTPUT_TOKENS)


async def converse(
    fleet: RunningCluster, count: int, prefix_tokens: int, turns: int, seed: int
) -> list[list[TimedReply]]:
    """The replies of each turn. No two seeds share a cache."""
    chance, stride = random.Random(seed), prefix_tokens + turns * _TURN_TOKENS
    prompts = [fleet.cut(index * stride, prefix_tokens) for index in range(count)]
    clients = asyncio.Semaphore(_CLIENTS)

    async def speak(index: int, turn: int) -> TimedReply:
        prompt = prompts[index]
        prompt += fleet.cut(index * stride + prefix_tokens + turn * _TURN_TOKENS, _TURN_TOKENS)
        async with clients:
            reply = await fleet.answer(prompt, _OUTPUT_TOKENS, index, f"conversations-{seed}")
        prompt += reply.tokens
        return reply

    replies = []
    for turn in range(turns):
        # In a fixed order, round-robin would meet the same worker each time, or never, and a
        # cache that is too small would never hit.
        order = chance.sample(range(count), count)
        replies.append(await asyncio.gather(*(speak(index, turn) for index in order)))
    return replies
