"""Training examples, their held-out split and their batches."""

import hashlib
import json
import random
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from instep_core.errors import ConfigError

Prompt = tuple[int, ...]

MAX_HELD_OUT = 32


class Example(NamedTuple):
    """A prompt and the model's answer."""

    tokens: torch.Tensor
    features: torch.Tensor
    """For each token but the last, the inputs of three layers side by side, in bfloat16."""
    likely: torch.Tensor
    """For each token of the answer, the likeliest ids in its place."""
    chances: torch.Tensor
    """Their probabilities."""

    @property
    def chains(self) -> int:
        """A chain of drafts can start after each token of the answer but the last."""
        return len(self.likely) - 1

    @property
    def first_slot(self) -> int:
        """Where the first chain starts. Slot t pairs the features at t with token t + 1."""
        return len(self.features) - len(self.likely)

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in self)


def split_prompts(prompts: Iterable[Prompt]) -> tuple[list[Prompt], list[Prompt]]:
    """Those to learn from and those held out. The file's order and its repeats do not matter."""
    shuffled = sorted(set(prompts), key=digest)
    if len(shuffled) < 2:
        raise ConfigError(
            f"Found {len(shuffled)} distinct prompts; expected at least 2, since one is held out. "
            "A good head needs a few thousand."
        )
    held_out = max(1, min(MAX_HELD_OUT, len(shuffled) // 5))
    return shuffled[held_out:], shuffled[:held_out]


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def next_batch(examples: Sequence[Example], seen: int, chains: int) -> list[Example]:
    """The examples after the first `seen`, up to `chains` chains or the end of the epoch."""
    epoch, start = divmod(seen, len(examples))
    batch = []
    for example in random.Random(epoch).sample(examples, len(examples))[start:]:
        batch.append(example)
        if (chains := chains - example.chains) <= 0:
            break
    return batch
