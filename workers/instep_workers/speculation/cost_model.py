"""The cost model of speculative decoding: step times and acceptance rates, measured online."""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import pairwise

_SMOOTHING = 0.1
# A size that has not run for this many steps is forgotten, so that a slow spell, or another
# batch's long contexts, cannot rule it out for good.
_STALE_STEPS = 128
# The acceptance rate assumed until it is measured, and how many drafts that is worth.
_PRIOR_CHANCE = 0.7
_PRIOR_TRIES = 4
# Finer towards 1, where a small difference decides the length of a long chain.
_LEVEL_EDGES = (0.15, 0.3, 0.45, 0.6, 0.75, 0.85, 0.93)
_LEVEL_MIDDLES = tuple((low + high) / 2 for low, high in pairwise((0, *_LEVEL_EDGES, 1)))
# In tokens: what a drafter may lose in a run of bad luck, and for each token that steps make.
_ALLOWANCE, _ALLOWANCE_SHARE = 8.0, 0.0025
_LONGEST_DEBT_STEPS = 1600


def _size_class(rows: int) -> int:
    """Kernels work in tiles, so a power of two belongs with the sizes below it."""
    return (rows - 1).bit_length()


@dataclass(slots=True)
class _Point:
    rows: float
    seconds: float
    last_step: int


class CostCurve:
    """Seconds by number of rows, smoothed for each power of two."""

    def __init__(self) -> None:
        self._points: dict[int, _Point] = {}
        """In order of size."""
        self._steps = 0

    def record(self, rows: int, seconds: float) -> None:
        self._steps += 1
        point, oldest = self._points.get(_size_class(rows)), self._steps - _STALE_STEPS
        # Delays only ever add time, so a quick sample says more than a slow one.
        slow = point and seconds * point.rows > 0.7 * point.seconds * rows
        weight = _SMOOTHING if slow else 0.5
        if point is None:
            point = _Point(rows, min(self.estimate(rows)[0] or seconds, seconds), 0)
            self._points = dict(sorted({**self._points, _size_class(rows): point}.items()))
        point.rows += weight * (rows - point.rows)
        point.seconds += weight * (min(seconds, 2 * point.seconds) - point.seconds)
        point.last_step = self._steps
        if self._steps % 16 == 0:
            self._points = {key: p for key, p in self._points.items() if p.last_step > oldest}

    def fade(self) -> None:
        """Lowers what is not being measured, so that one slow spell cannot rule it out for good."""
        for point in self._points.values():
            point.seconds *= 0.998

    def estimate(self, rows: int) -> tuple[float, float]:
        """The time for `rows`, and for one row more. Both are zero before any measurement."""
        near = far = None
        for point in self._points.values():
            if point.rows > rows + 0.5:
                far = point
                break
            near = point
        if near is None:
            near, far = far, None
        if near is None:
            return 0.0, 0.0
        # Unmeasured: reading the weights takes about as long as computing six rows.
        slope = near.seconds / (near.rows + 6)
        if far:
            # Points that lie close together differ mostly by noise.
            apart = max(far.rows - near.rows, 1)
            assumed = max(near.rows / 2 - apart, 0)
            slope = (far.seconds - near.seconds + assumed * slope) / (apart + assumed)
        each = near.seconds / near.rows
        slope = min(max(slope, 0.03 * each), each)
        return max(near.seconds + slope * (rows - near.rows), slope), slope


class Acceptance:
    """A drafter's acceptance rate at each level of confidence, as a moving average."""

    def __init__(self, memory: float, overall: "Acceptance | None" = None) -> None:
        self._overall = overall
        self._retained = 1 - 1 / memory
        self._tries = [0.0] * len(_LEVEL_MIDDLES)
        self._hits = [0.0] * len(_LEVEL_MIDDLES)
        self._unit = 1.0
        """What a new draft counts for. Raising it fades all earlier ones at once."""

    def fade(self) -> None:
        """Steps with no draft fade the record too, so a drafter is never given up on for good."""
        self._unit /= self._retained
        if self._unit > 1e9:
            self._tries = [count / self._unit for count in self._tries]
            self._hits = [count / self._unit for count in self._hits]
            self._unit = 1.0

    def record(self, confidence: float, hit: bool) -> None:
        self.fade()
        level = bisect_right(_LEVEL_EDGES, confidence)
        self._tries[level] += self._unit
        self._hits[level] += self._unit * hit
        if self._overall:
            self._overall.record(confidence, hit)

    def chance(self, confidence: float) -> float:
        level, weight = bisect_right(_LEVEL_EDGES, confidence), _PRIOR_TRIES * self._unit
        prior = self._overall.chance(confidence) if self._overall else confidence
        return (self._hits[level] + weight * prior) / (self._tries[level] + weight)

    def expected_surplus(self, probability: float, price: float) -> float:
        """The tokens that the next draft is expected to gain, if it is verified only when it pays.

        `probability` is the chance that the drafts before it are accepted. `price` is in tokens.
        """
        if self._overall:
            prior = self._overall.expected_surplus(probability, price)
        else:
            prior = max(0.0, probability * _PRIOR_CHANCE - price)
        # By `chance`, which decides what is verified: one lucky hit promises no surplus.
        surplus = sum(
            tries * max(0.0, probability * self.chance(confidence) - price)
            for confidence, tries in zip(_LEVEL_MIDDLES, self._tries, strict=True)
            if tries
        )
        weight = _PRIOR_TRIES * self._unit
        return (surplus + weight * prior) / (sum(self._tries) + weight)


class Allowance:
    """What a drafter has really gained or lost, in tokens, at each size of batch.

    Forecasts grow hopeful as measurements fade. This keeps the cost of their tries to 0.25%.
    """

    def __init__(self) -> None:
        self._tokens: dict[int, float] = {}

    def allows(self, rows: int) -> bool:
        return self._tokens.get(_size_class(rows), _ALLOWANCE) >= 0

    def record(self, rows: int, gained_tokens: float) -> None:
        """Follows every step, drafted or not. `rows` does not count drafts."""
        share = _ALLOWANCE_SHARE * rows
        tokens = self._tokens.get(_size_class(rows), _ALLOWANCE) + share + gained_tokens
        self._tokens[_size_class(rows)] = min(max(tokens, -_LONGEST_DEBT_STEPS * share), _ALLOWANCE)
