"""Rotary position embeddings.

Frequencies use decimals and single float operations, never the platform's `pow` or `log`, so
that every machine gets the same bits.
"""

import math
from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from instep_core.errors import ConfigError
from instep_kernels.batch import ROTARY_AXES
from instep_kernels.handles import Act
from instep_kernels.ops import Ops
from instep_workers.layers.decoder import ForwardContext
from instep_workers.layers.weight_loader import WeightLoader

Floats = NDArray[np.float32]


class Rotary:
    """RoPE for one head size. The angles are computed once in each forward pass."""

    def __init__(self, loader: WeightLoader, settings: Mapping[str, Any], head_size: int) -> None:
        """`settings` is a configuration's `rope_parameters`.

        It may hold `frequency_divisors`, one for each pair, which is how GGUF files scale them.
        With `mrope_section`, images move the positions: interleaved M-RoPE.
        """
        frequencies, self._scale = rotary_frequencies(settings, head_size)
        if (divisors := settings.get("frequency_divisors")) is not None:
            frequencies = _divide(frequencies, divisors)
        self._frequencies = loader.as_vector(torch.from_numpy(frequencies))
        self._head_size = head_size
        self._sections = settings.get("mrope_section")
        if self._sections is not None and not (
            len(self._sections) == ROTARY_AXES
            and all(isinstance(pairs, int) and pairs >= 0 for pairs in self._sections)
        ):
            raise ConfigError(
                f"mrope_section is {self._sections!r}; expected the pairs of time, row and column."
            )

    def __call__(self, ctx: ForwardContext, x: Act) -> Act:
        return ctx.ops.rotate(x, self.angles(ctx), self._head_size)

    def angles(self, ctx: ForwardContext) -> Act:
        if self not in ctx.shared:
            ctx.shared[self] = self._compute_angles(ctx.ops)
        return ctx.shared[self]

    def _compute_angles(self, ops: Ops) -> Act:
        if self._sections is None:
            return ops.rotary_angles(self._frequencies, self._scale)
        return ops.multimodal_angles(self._frequencies, self._scale, *self._sections[1:])


def rotary_frequencies(settings: Mapping[str, Any], head_size: int) -> tuple[Floats, float]:
    """A frequency for each pair of columns, and the factor on cosines and sines."""
    kind, fraction = settings.get("rope_type", "default"), settings.get("partial_rotary_factor", 1)
    size = head_size if kind == "proportional" else int(head_size * fraction)
    base = Decimal(settings["rope_theta"])
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    powers = np.array([float(base ** Decimal(e)) for e in exponents.tolist()], np.float32)
    plain = np.asarray(1 / powers, np.float32)
    match kind:
        # Dynamic scaling starts only past the model's context, which is never served.
        case "default" | "dynamic":
            return plain, 1.0
        case "linear":
            return plain / np.float32(settings["factor"]), 1.0
        case "proportional":
            # Pairs span the whole head, and only the fastest of them turn.
            plain[int(fraction * head_size // 2) :] = 0
            return plain / np.float32(settings.get("factor", 1)), 1.0
        case "llama3":
            return _slow_down(plain, settings["factor"], _llama3_fractions(plain, settings)), 1.0
        case "yarn":
            fractions = _yarn_fractions(settings, size)
            return _slow_down(plain, settings["factor"], fractions), _yarn_scale(settings)
        # `choose_factors` has put the long ones here, if the context needs them.
        case "longrope":
            return _divide(plain, settings["short_factor"]), _longrope_scale(settings)
    raise ConfigError(
        f"Rotary scaling of type {kind!r} is not supported; "
        "expected default, dynamic, linear, proportional, llama3, yarn or longrope."
    )


def _divide(frequencies: Floats, divisors: Sequence[float]) -> Floats:
    if len(divisors) != len(frequencies) or not all(divisor > 0 for divisor in divisors):
        raise ConfigError(
            f"The {len(divisors)} rotary frequency divisors do not fit the model; "
            f"expected {len(frequencies)} positive numbers."
        )
    return np.asarray(frequencies / np.array(divisors, np.float32), np.float32)


def _log(x: float) -> float:
    return float(Decimal(x).ln())


def _slow_down(plain: Floats, factor: float, fractions: NDArray[np.floating]) -> Floats:
    """Each frequency goes its fraction of the way from itself to itself over `factor`."""
    slowed = fractions.clip(0, 1).astype(np.float32)
    return np.asarray(plain / np.float32(factor) * slowed + plain * (1 - slowed), np.float32)


def _llama3_fractions(plain: Floats, settings: Mapping[str, Any]) -> NDArray[np.floating]:
    turns = plain.astype(np.float64) * (settings["original_max_position_embeddings"] / math.tau)
    low, high = settings["low_freq_factor"], settings["high_freq_factor"]
    return np.asarray((high - turns) / max(high - low, 1e-9))


def _yarn_fractions(settings: Mapping[str, Any], size: int) -> NDArray[np.floating]:
    def pair_that_turns(times: float) -> float:
        period = settings["original_max_position_embeddings"] / (times * math.tau)
        return size * _log(period) / (2 * _log(settings["rope_theta"]))

    first = pair_that_turns(settings.get("beta_fast") or 32)
    last = pair_that_turns(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    return (np.arange(size // 2, dtype=np.float64) - first) / ((last - first) or 0.001)


def yarn_growth(factor: float, rate: float) -> float:
    """YaRN's `mscale`: how much queries and keys grow in a context stretched by `factor`."""
    return 1 + 0.1 * rate * _log(max(factor, 1))


def _yarn_scale(settings: Mapping[str, Any]) -> float:
    growth = partial(yarn_growth, settings["factor"])
    if (given := settings.get("attention_factor")) is not None:
        return float(given)
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return growth(settings["mscale"]) / growth(settings["mscale_all_dim"])
    return growth(1)


def _longrope_scale(settings: Mapping[str, Any]) -> float:
    if (given := settings.get("attention_factor")) is not None:
        return float(given)
    original = settings["original_max_position_embeddings"]
    return math.sqrt(1 + _log(max(settings["factor"], 1)) / _log(original))
