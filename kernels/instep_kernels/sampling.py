"""What a back end needs to pick or score one token, and the noise that all of them share.

Logits are adjusted (bias, repetition, then frequency and presence), divided by the temperature
and filtered (top-k, top-p, min-p). The pick is the largest of them plus Gumbel noise, and ties
go to the lowest id.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_MASK = 2**64 - 1
_STEP = 0x9E3779B97F4A7C15
_MIXERS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


@dataclass(slots=True, kw_only=True)
class Draw:
    noise_key: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Sequence[tuple[int, float]] = ()
    prompt: Sequence[int] = ()
    """Tokens that the repetition penalty counts."""
    answer: Sequence[int] = ()
    """Tokens that all three penalties count."""
    allowed: NDArray[np.int32] | None = None
    """A bit for each token id, lowest first. Only tokens whose bit is set can be picked."""
    given: int | None = None
    """Score this token instead of picking one."""
    alternatives: int | None = None
    """How many of the likeliest tokens to list. None skips scoring."""


class Pick(NamedTuple):
    token: int
    """Negative if the logits were not all finite, or no token was allowed."""
    logprob: float
    alternatives: list[tuple[int, float]]


def noise_key(seed: int, choice: int, position: int) -> int:
    """Keyed by position, not by draw count, so that sampling has no state to lose."""
    key = 0
    for part in (seed, choice, position):
        # SplitMix64's output function.
        key = (key + (part + 1) * _STEP) & _MASK
        for shift, factor in _MIXERS:
            key = ((key ^ (key >> shift)) * factor) & _MASK
        key ^= key >> 31
    return key


def uniform_noise(key: int, vocab_size: int) -> NDArray[np.float64]:
    """A number in (0, 1) for each token id. Its Gumbel noise is `-log(-log(1 - u))`."""
    bits = np.uint64(key) + np.arange(1, vocab_size + 1, dtype=np.uint64) * np.uint64(_STEP)
    for shift, factor in _MIXERS:
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    return ((bits >> np.uint64(12)).astype(np.float64) + 0.5) * 2.0**-52
