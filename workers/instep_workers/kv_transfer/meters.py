"""Counts a worker's traffic with each source of blocks, and learns how fast that source is."""

from collections import Counter
from dataclasses import dataclass, field

from instep_core.kv_messages import BlockFailure, BlockSource, SourceLoad

# The weight that earlier loads keep after each new one.
_MEMORY = 0.7
# A source that is passed over looks this much faster, so that in the end it is measured again.
_SECOND_CHANCE = 0.9


@dataclass(slots=True)
class Meter:
    """The totals of one source."""

    loaded_tokens: int = 0
    loaded_bytes: int = 0
    load_seconds: float = 0.0
    saved_bytes: int = 0
    save_seconds: float = 0.0
    declined_tokens: int = 0
    failures: Counter[BlockFailure] = field(default_factory=Counter)
    _recent_bytes: float = 0.0
    _recent_seconds: float = 0.0

    def record_load(self, size: int, seconds: float) -> None:
        self.loaded_bytes += size
        self.load_seconds += seconds
        self._recent_bytes = self._recent_bytes * _MEMORY + max(size, 1)
        self._recent_seconds = self._recent_seconds * _MEMORY + seconds

    def decline(self, tokens: int) -> None:
        self.declined_tokens += tokens
        # Raises the estimated rate, so that the source is tried again in the end. The bytes grow
        # too, since those of a source that hung are zero, which no factor would raise.
        self._recent_bytes += tokens
        self._recent_seconds *= _SECOND_CHANCE

    def seconds_for(self, size: int) -> float:
        """The expected time to load `size` bytes. Zero until a load has been measured."""
        return size * self._recent_seconds / self._recent_bytes if self._recent_bytes else 0.0

    def report(self, source: BlockSource, used: int = 0, capacity: int = 0) -> SourceLoad:
        return SourceLoad(
            source=source,
            loaded_tokens_total=self.loaded_tokens,
            loaded_bytes_total=self.loaded_bytes,
            load_seconds_total=self.load_seconds,
            saved_bytes_total=self.saved_bytes,
            save_seconds_total=self.save_seconds,
            declined_tokens_total=self.declined_tokens,
            failures_total=tuple(self.failures.items()),
            used_bytes=used,
            capacity_bytes=capacity,
        )
