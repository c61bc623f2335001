"""The sampler's input and output for one token.

Logits are adjusted (bias, repetition, then frequency and presence), divided by the temperature and
filtered (top-k, top-p, min-p). The sampled token has the largest of them plus Gumbel noise, and
ties go to the lowest id.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


@dataclass(slots=True, kw_only=True)
class SampleRequest:
    """How to sample, or score, one row of logits."""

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
    """A bit for each token id, lowest first. Only tokens whose bit is set can be sampled."""
    given: int | None = None
    """Return the logprob of this token instead of sampling one."""
    alternatives: int | None = None
    """How many of the likeliest tokens to list. None skips logprobs."""


class SampledToken(NamedTuple):
    """The result of a `SampleRequest`."""

    token: int
    """Negative if the logits were not all finite, or no token was allowed."""
    logprob: float
    alternatives: list[tuple[int, float]]
