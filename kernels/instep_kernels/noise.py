"""The sampler's counter-based noise, which every back end reproduces.

A token's key is the sum, modulo 2**64, of a hash of the seed and choice and a hash of each item
before it. Different prompts therefore get independent noise under one seed, and sampling has no
state: ten tokens and ten more equal twenty. As a sum, the key can gain or lose an item in one step.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

MASK = 2**64 - 1
_STEP = 0x9E3779B97F4A7C15
_MIXERS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
# Below this many items, numpy's calls cost more than Python's arithmetic.
_FEW_ITEMS = 16


def noise_key(seed: int, choice: int, prefix_hash: int) -> int:
    """`prefix_hash` is `items_hash` of everything before the token that is sampled."""
    return (_mix(_mix(0, seed), choice) + prefix_hash) & MASK


def item_hash(position: int, item: int) -> int:
    # Not from zero, where seeds start: a seed and choice must not hash like a position and item.
    return _mix(_mix(_MIXERS[0][1], position), item)


def items_hash(items: Sequence[int], start: int = 0) -> int:
    """The sum of `item_hash` over items that lie from position `start` on."""
    if len(items) < _FEW_ITEMS:
        return sum(item_hash(start + at, item) for at, item in enumerate(items)) & MASK
    positions = np.arange(start, start + len(items), dtype=np.uint64)
    low_bits = np.array([item & MASK for item in items], np.uint64)
    return int(_mix_all(_mix_all(np.uint64(_MIXERS[0][1]), positions), low_bits).sum())


def uniform_noise(key: int, vocab_size: int) -> NDArray[np.float64]:
    """A number in (0, 1) for each token id. Its Gumbel noise is `-log(-log(1 - u))`."""
    bits = _mix_all(np.uint64(key), np.arange(vocab_size, dtype=np.uint64))
    return ((bits >> np.uint64(12)).astype(np.float64) + 0.5) * 2.0**-52


def _mix(key: int, counter: int) -> int:
    """SplitMix64's output number `counter` from the state `key`."""
    bits = (key + (counter + 1) * _STEP) & MASK
    for shift, factor in _MIXERS:
        bits = ((bits ^ (bits >> shift)) * factor) & MASK
    return bits ^ (bits >> 31)


def _mix_all(
    keys: np.uint64 | NDArray[np.uint64], counters: NDArray[np.uint64]
) -> NDArray[np.uint64]:
    bits: NDArray[np.uint64] = keys + (counters + np.uint64(1)) * np.uint64(_STEP)
    for shift, factor in _MIXERS:
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))
