"""The pools of pages and recurrent slots, and arithmetic on pages."""

from collections.abc import Callable
from dataclasses import dataclass

from instep_kernels.cache_layers import PAGE_TOKENS, first_visible
from instep_workers.kv_cache.pool import Pool

SNAPSHOTS_PER_STEP = 8


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def first_live_page(length: int, window: int | None) -> int:
    """The first page that a sequence still reads or writes once `length` items are computed."""
    return first_visible(length, window) // PAGE_TOKENS


def peak_pages(windows: tuple[int | None, ...], length: int, step_tokens: int) -> int:
    """The most pages that one sequence holds on its way to `length` items."""
    whole = pages_for(length)
    return sum(
        whole if window is None else min(whole, pages_for(window + step_tokens) + 1)
        for window in windows
    )


@dataclass(frozen=True, slots=True, kw_only=True)
class Storage:
    """The pools that position tables and the prefix cache allocate from."""

    windows: tuple[int | None, ...]
    """One for each cache group."""
    pages: Pool
    copy_page: Callable[[int, int], None]
    """Takes the source, then the destination."""
    slots: Pool | None = None
    """Recurrent state, if the model has any."""
    slot_bytes: int = 0
    max_snapshots: int = 0
