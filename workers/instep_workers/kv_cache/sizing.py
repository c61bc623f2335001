"""Shares memory between pages, recurrent slots, snapshots and adapters."""

from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from instep_core.config import DEFAULT_MAX_RUNNING, MAX_DRAFT_TOKENS, EngineConfig
from instep_core.errors import ConfigError
from instep_kernels.cache_layers import PAGE_TOKENS
from instep_workers.kv_cache.layout import CacheLayout
from instep_workers.kv_cache.storage import SNAPSHOTS_PER_STEP, pages_for, peak_pages

# The rest is left to activations, the router, Ray and whatever else the machine runs.
_SHARE_OF_FREE_MEMORY = 0.5
_MIB = 2**20
# On a CPU, adapters are part of that rest. A GPU has none, so the cache gives their share up.
_ADAPTER_SHARE, _DEDICATED_ADAPTER_SHARE, _MOST_ADAPTER_BYTES = 1 / 8, 1 / 20, 4 * 2**30
# The length of request at which a hybrid model runs out of pages and of states together.
_USUAL_TOKENS = 4096
_SNAPSHOTS_PER_SEQUENCE = 32
# Without --max-context, a cache is large enough if it holds a request of this many tokens.
USEFUL_CONTEXT = 4096


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheSize:
    """How many pages and slots a cache has, and the limits that follow from them."""

    pages: int
    tokens: int
    max_context: int
    max_running: int
    max_drafts: int
    """In one step, over all sequences. Zero without a named drafter."""
    slots: int = 0
    max_snapshots: int = 0
    cache_bytes: int = 0
    """Of this rank's pages, a drafter's own included. `state_bytes` is of its slots."""
    state_bytes: int = 0
    adapter_bytes: int = 0
    """What LoRA adapters may take beside the cache."""

    def drafts_per_step(self, step_tokens: int) -> int:
        """The default drafter has no slots set aside, and borrows a few that no sequence holds."""
        spare = min(self.slots // 8, MAX_DRAFT_TOKENS) if self.slots else step_tokens
        return self.max_drafts or spare


def context_limit(config: EngineConfig, model_context: int) -> int:
    if config.max_context and config.max_context > model_context:
        raise ConfigError(
            f"--max-context is {config.max_context}, but the model's context is {model_context} "
            "tokens. Lower it, or leave it out."
        )
    return config.max_context or model_context


def least_context(config: EngineConfig, model_context: int) -> int:
    """The context that a cache must hold for the model to count as fitting."""
    context = context_limit(config, model_context)
    return min(config.max_context or USEFUL_CONTEXT, config.cache_tokens or context, context)


def size_cache(
    layout: CacheLayout,
    config: EngineConfig,
    model_context: int,
    free_bytes: int,
    dedicated: bool = False,
    overlaps: bool = False,
) -> CacheSize:
    """`dedicated` memory, as on a GPU, is all for this cache. `overlaps` is the back end's."""
    context = context_limit(config, model_context)
    free_bytes //= 1 if dedicated else config.host_workers
    if not dedicated and config.memory_share is not None:
        free_bytes = min(free_bytes, config.memory_share // config.ranks)

    def beside(adapter_bytes: int) -> CacheSize:
        size = _size_within(
            layout, config, context, free_bytes - adapter_bytes, dedicated, overlaps
        )
        return replace(size, adapter_bytes=adapter_bytes)

    if config.lora_memory and config.lora_memory > free_bytes:
        raise ConfigError(
            f"--lora-memory is {config.lora_memory // _MIB} MiB, but {free_bytes // _MIB} MiB are "
            "free for each worker's adapters and cache. Lower it."
        )
    if config.lora_memory is not None:
        return beside(config.lora_memory)
    share = _DEDICATED_ADAPTER_SHARE if dedicated else _ADAPTER_SHARE
    usual = min(int(max(free_bytes, 0) * share), _MOST_ADAPTER_BYTES)
    if not dedicated:
        return replace(beside(0), adapter_bytes=config.usual_lora_memory or usual)
    # A share that nobody asked for never decides whether a model fits, or how it is split.
    with suppress(ConfigError):
        if (size := beside(usual)).max_context >= least_context(config, model_context):
            return size
    return beside(0)


def _size_within(
    layout: CacheLayout,
    config: EngineConfig,
    context: int,
    free_bytes: int,
    dedicated: bool,
    overlaps: bool,
) -> CacheSize:
    share = 1.0 if dedicated else _SHARE_OF_FREE_MEMORY
    budget = int(free_bytes * share)

    max_running, max_snapshots, slots = config.max_running, 0, 0
    max_drafts = config.largest_step if config.named_draft else 0
    if layout.slot_bytes:
        if (asked := config.snapshot_memory) is not None:
            # What the operator asks for comes first, and the rest is shared as usual.
            budget = int(max(free_bytes - asked, 0) * share)
        beside_pages = free_bytes - (asked or 0) - (config.cache_tokens or 0) * layout.token_bytes
        affordable = max(min(budget, beside_pages), 0) // layout.slot_bytes
        # The state before each draft is saved, to go back to if that draft is rejected.
        max_drafts = min(
            max_drafts, max_running * MAX_DRAFT_TOKENS, max(MAX_DRAFT_TOKENS, affordable // 8)
        )
        if asked is None:
            max_snapshots = min(affordable // 4, max_running * _SNAPSHOTS_PER_SEQUENCE)
            # Snapshots also lie in the slots that no sequence is using, and are evicted from them.
            set_aside = min(affordable // 8, max_snapshots)
        else:
            max_snapshots, set_aside = asked // layout.slot_bytes, 0
        fixed = SNAPSHOTS_PER_STEP + max_drafts
        room = budget - (fixed + set_aside) * layout.slot_bytes
        # A step reads one slot and writes another, and a step that overlaps it writes a third. A
        # pipeline has a decoding sequence in one step at a time.
        each = 3 if overlaps and config.pipeline_parallel == 1 else 2
        # Short requests need few pages, so running states get a quarter of the memory in any case.
        in_a_quarter = affordable // 4 // each
        balanced = _sequences_in(room, each, layout, config, context, budget)
        max_running = max(1, min(max_running, max(balanced, in_a_quarter)))
        shared = each * max(max_running - in_a_quarter, 0) if asked is None else 0
        slots = each * max_running + fixed + max(max_snapshots - shared, set_aside)
        budget += asked or 0
    slot_bytes = slots * layout.slot_bytes

    groups = max(len(layout.windows), 1)
    tokens = config.cache_tokens
    if tokens is None:
        affordable = (budget - slot_bytes) // (groups * layout.page_bytes) - 1
        # A small batch gets as much again as it can fill, for prefixes.
        running = config.max_running
        useful = min(2 * running, max(running, DEFAULT_MAX_RUNNING)) * context
        tokens = max(min(affordable * PAGE_TOKENS, useful), PAGE_TOKENS)
    # One more page for each group, so that a sequence that fills the cache can copy its last one.
    pages = groups * (pages_for(tokens) + 1)
    needed = pages * layout.page_bytes + slot_bytes
    if needed > free_bytes:
        raise ConfigError(
            f"A cache of {tokens} tokens needs {needed // _MIB} MiB, but {free_bytes // _MIB} MiB "
            f"are free for each worker. Lower --cache-tokens"
            f"{', --lora-memory' if config.lora_memory else ''}"
            f"{', --snapshot-memory' if slots else ''}{'' if dedicated else ' or --workers'}, "
            "or use --quantize."
        )

    longest = bisect_right(
        range(1, context + 1),
        pages - groups,
        key=lambda length: peak_pages(layout.windows, length, config.largest_step),
    )
    return CacheSize(
        pages=pages,
        tokens=tokens,
        max_context=min(longest, config.cache_tokens or longest),
        max_running=max_running,
        max_drafts=max_drafts,
        slots=slots,
        max_snapshots=max_snapshots,
    )


def _sequences_in(
    room: int, slots: int, layout: CacheLayout, config: EngineConfig, context: int, budget: int
) -> int:
    """How many can run at once, each with its state `slots` and with pages to go with them."""
    states, token_bytes = slots * layout.slot_bytes, layout.token_bytes
    if config.cache_tokens is not None:
        return (room - (config.cache_tokens + 2 * PAGE_TOKENS) * token_bytes) // states
    # States must not crowd out the longest request.
    longest = min((context + 2 * PAGE_TOKENS) * token_bytes, budget // 2)
    usual = min(context, _USUAL_TOKENS) * token_bytes
    return min(room // (states + usual), (room - longest) // states)


def common_size(sizes: Sequence[CacheSize]) -> CacheSize:
    """What every rank has room for. They all number their pages and slots alike."""
    recurrent = [size for size in sizes if size.slots]
    return CacheSize(
        pages=min(size.pages for size in sizes),
        tokens=min(size.tokens for size in sizes),
        max_context=min(size.max_context for size in sizes),
        max_running=min(size.max_running for size in sizes),
        max_drafts=min(size.max_drafts for size in sizes),
        slots=min((size.slots for size in recurrent), default=0),
        max_snapshots=min((size.max_snapshots for size in recurrent), default=0),
        adapter_bytes=min(size.adapter_bytes for size in sizes),
    )
