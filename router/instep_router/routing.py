"""Estimates how long a prompt would wait on one worker. The lowest estimate wins."""

from collections import OrderedDict, defaultdict
from collections.abc import Sequence

from instep_core.messages import Job, Probe

_BLOCK_TOKENS = 16
_MOST_BLOCKS = 65536
# One more running stream is taken to cost as much as computing this many prompt tokens. So a short
# shared prefix never piles requests onto one worker, and a long one is worth a short queue.
_TOKENS_PER_JOB = 128


def prefix_keys(prompt: Job | Probe) -> list[int]:
    """One key for each whole block, covering the salt and everything up to that block's end."""
    # Every image has the same placeholder tokens, so only its digest tells it from another.
    digests = defaultdict(list)
    for image in prompt.images:
        digests[image.start // _BLOCK_TOKENS].append(image.digest)
    keys = []
    key = hash(prompt.cache_salt)
    for block in range(len(prompt.prompt) // _BLOCK_TOKENS):
        start = block * _BLOCK_TOKENS
        key = hash((key, prompt.prompt[start : start + _BLOCK_TOKENS], *digests.get(block, ())))
        keys.append(key)
    return keys


class WorkEstimate:
    """Guesses a worker's cache from the prompts sent to it. A wrong guess costs only time."""

    def __init__(self, cache_tokens: int) -> None:
        self._capacity = min(cache_tokens // _BLOCK_TOKENS, _MOST_BLOCKS)
        self._blocks: OrderedDict[int, None] = OrderedDict()
        self._prefill: dict[str, int] = {}

    def cost(self, prompt_length: int, keys: Sequence[int], jobs: int) -> int:
        queued = sum(self._prefill.values()) + jobs * _TOKENS_PER_JOB
        return queued + self._uncached(prompt_length, keys)

    def add(self, job_id: str, prompt_length: int, keys: Sequence[int]) -> None:
        self._prefill[job_id] = self._uncached(prompt_length, keys)
        # Backwards, so that a prompt's end is forgotten before its beginning.
        for key in reversed(keys):
            self._blocks[key] = None
            self._blocks.move_to_end(key)
        while len(self._blocks) > self._capacity:
            self._blocks.popitem(last=False)

    def forget_cache(self) -> None:
        self._blocks.clear()

    def end_prefill(self, job_id: str) -> None:
        self._prefill.pop(job_id, None)

    def _uncached(self, prompt_length: int, keys: Sequence[int]) -> int:
        for index, key in enumerate(keys):
            if key not in self._blocks:
                return prompt_length - index * _BLOCK_TOKENS
        return prompt_length - len(keys) * _BLOCK_TOKENS
