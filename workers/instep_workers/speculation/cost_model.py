"""The cost model of speculative decoding: step times and acceptance rates, measured online."""

_SMOOTHING = 0.1
# The acceptance rate assumed until it is measured, and how many drafts that is worth.
_PRIOR_CHANCE = 0.7
_PRIOR_TRIES = 4


class CostCurve:
    """Seconds by number of rows, smoothed for each power of two."""

    def __init__(self) -> None:
        self._points: dict[int, tuple[float, float]] = {}

    def record(self, rows: int, seconds: float) -> None:
        mean_rows, mean = self._points.get(rows.bit_length(), (rows, seconds))
        # Delays only ever add time, so a quick sample says more than a slow one.
        weight = _SMOOTHING if seconds * mean_rows > 0.7 * mean * rows else 0.5
        self._points[rows.bit_length()] = (
            mean_rows + weight * (rows - mean_rows),
            mean + weight * (min(seconds, 2 * mean) - mean),
        )

    def fade(self) -> None:
        """Lowers what is not being measured, so that one slow spell cannot rule it out for good."""
        self._points = {key: (rows, 0.998 * mean) for key, (rows, mean) in self._points.items()}

    def estimate(self, rows: int) -> tuple[float, float]:
        """The time for `rows`, and for one row more. Both are zero before any measurement."""
        if not self._points:
            return 0.0, 0.0
        points = sorted(self._points.values())
        above = next((i for i, point in enumerate(points) if point[0] > rows + 0.5), len(points))
        near_rows, near = points[max(above - 1, 0)]
        if 0 < above < len(points):
            far_rows, far = points[above]
            slope = (far - near) / max(far_rows - near_rows, 1)
        else:
            # Unmeasured: reading the weights takes about as long as computing six rows.
            slope = near / (near_rows + 6)
        slope = min(max(slope, 0.03 * near / near_rows), near / near_rows)
        return max(near + slope * (rows - near_rows), slope), slope


class Acceptance:
    """A drafter's acceptance rate at each level of confidence, as a moving average."""

    _LEVELS = 8

    def __init__(self, memory: float, overall: "Acceptance | None" = None) -> None:
        self._overall = overall
        self._retained = 1 - 1 / memory
        self._tries = [0.0] * self._LEVELS
        self._hits = [0.0] * self._LEVELS

    def _level(self, confidence: float) -> int:
        return min(int(confidence * self._LEVELS), self._LEVELS - 1)

    def fade(self) -> None:
        """Steps with no draft fade the record too, so a drafter is never given up on for good."""
        self._tries = [count * self._retained for count in self._tries]
        self._hits = [count * self._retained for count in self._hits]

    def record(self, confidence: float, hit: bool) -> None:
        self.fade()
        self._tries[self._level(confidence)] += 1
        self._hits[self._level(confidence)] += hit
        if self._overall:
            self._overall.record(confidence, hit)

    def chance(self, confidence: float) -> float:
        level = self._level(confidence)
        prior = self._overall.chance(confidence) if self._overall else confidence
        return (self._hits[level] + _PRIOR_TRIES * prior) / (self._tries[level] + _PRIOR_TRIES)

    def expected_surplus(self, probability: float, price: float) -> float:
        """The tokens that the next draft is expected to gain, if it is verified only when it pays.

        `probability` is the chance that the drafts before it are accepted. `price` is in tokens.
        """
        if self._overall:
            prior = self._overall.expected_surplus(probability, price)
        else:
            prior = max(0.0, probability * _PRIOR_CHANCE - price)
        surplus = sum(
            max(0.0, probability * hits - price * tries)
            for hits, tries in zip(self._hits, self._tries, strict=True)
        )
        return (surplus + _PRIOR_TRIES * prior) / (sum(self._tries) + _PRIOR_TRIES)
