"""The counters of KV blocks that come from host memory, disk and other workers."""

from collections.abc import Callable, Sequence
from typing import get_args

from prometheus_client import Counter

from instep_core.kv_messages import BlockFailure, BlockSource, SourceLoad

# Each is a field of `SourceLoad`.
_TOTALS = {
    "loaded_tokens_total": "Tokens whose pages were loaded instead of computed.",
    "loaded_bytes_total": "Bytes of the blocks that were loaded.",
    "load_seconds_total": "Time spent loading blocks.",
    "saved_bytes_total": "Bytes of the blocks that were saved to a tier, or sent to a peer.",
    "save_seconds_total": "Time spent saving or sending blocks.",
    "declined_tokens_total": "Tokens that could be loaded, but were quicker to compute.",
}


class TierMetrics:
    """Counters with a series for each source of blocks."""

    def __init__(self, counter: Callable[..., Counter]) -> None:
        """`counter` makes one from its name, its meaning and its labels."""
        self._totals = {
            field: counter(f"kv_{field}", meaning, "source") for field, meaning in _TOTALS.items()
        }
        self._failures = counter(
            "kv_block_failures_total", "Blocks that were not loaded or saved.", "source", "reason"
        )
        for source in get_args(BlockSource):
            for total in self._totals.values():
                total.labels(source)
            for reason in get_args(BlockFailure):
                self._failures.labels(source, reason)

    def observe(self, before: Sequence[SourceLoad], now: Sequence[SourceLoad]) -> None:
        """Adds what one worker's totals gained."""
        earlier = {load.source: load for load in before}
        for new in now:
            old = earlier.get(new.source) or SourceLoad(source=new.source)
            if new == old:
                continue
            for field, total in self._totals.items():
                if (gain := getattr(new, field) - getattr(old, field)) > 0:
                    total.labels(new.source).inc(gain)
            failed = dict(old.failures_total)
            for reason, count in new.failures_total:
                if (gain := count - failed.get(reason, 0)) > 0:
                    self._failures.labels(new.source, reason).inc(gain)
