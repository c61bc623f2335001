"""Groups a model's layers so that one pool of equal pages serves all of them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_kernels.cache_layers import (
    INT16,
    PAGE_TOKENS,
    Q8_0,
    CacheLayer,
    KvLayer,
    KvPlace,
    PagedLayer,
    RowLayer,
    StateLayer,
)

_SYSTEM_PAGE = 4096
_CACHE_LINE = 64
_KV_DTYPES = {"float32": torch.float32, "float16": torch.float16, "int16": INT16, "q8_0": Q8_0}


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheLayout:
    """Where each layer's data lies within a page, or within a recurrent slot."""

    windows: tuple[int | None, ...]
    """One for each group. A group's layers have the same window and share a page table."""
    page_bytes: int
    kv_dtype: torch.dtype
    kv_places: dict[PagedLayer, KvPlace]
    slot_bytes: int
    """Zero for a model with no recurrent state."""
    state_offsets: dict[StateLayer, int]

    @property
    def token_bytes(self) -> int:
        return max(len(self.windows), 1) * self.page_bytes // PAGE_TOKENS


def kv_dtype_for(config: EngineConfig, *, on_gpu: bool) -> torch.dtype:
    """`on_gpu` is whether any of the model's layers are."""
    if on_gpu and config.kv_dtype == "int16":
        raise ConfigError(
            "--kv-dtype int16 is for CPUs, and this model runs on a GPU. "
            "Leave it out, or use float16, which is as large."
        )
    if config.kv_dtype != "auto":
        return _KV_DTYPES[config.kv_dtype]
    if config.dtype == "float32":
        return torch.float32
    # Float16 keeps three more bits than bfloat16, and keys and values stay within its range.
    return torch.float16 if on_gpu else INT16


def plan_layout(layers: Sequence[CacheLayer], kv_dtype: torch.dtype) -> CacheLayout:
    by_window = _by_window(layers, [x.window for x in layers if isinstance(x, KvLayer)])
    sizes = [[layer.page_bytes(kv_dtype) for layer in kind] for kind in by_window.values()]
    # The smallest kind of layer fills one page, and larger kinds are cut into several groups.
    capacity = max([min(map(sum, sizes), default=0), *map(max, sizes)])
    windows: list[int | None] = []
    kv_places: dict[PagedLayer, KvPlace] = {}
    for window, kind in by_window.items():
        used = capacity
        for layer in kind:
            if used + layer.page_bytes(kv_dtype) > capacity:
                windows.append(window)
                used = 0
            kv_places[layer] = KvPlace(len(windows) - 1, used)
            used += layer.page_bytes(kv_dtype)
    return _layout(layers, kv_dtype, windows, kv_places, capacity)


def spread_layout(
    layers: Sequence[CacheLayer], kv_dtype: torch.dtype, windows: Sequence[int | None]
) -> CacheLayout:
    """One rank's layers, spread evenly over the groups that the whole model has."""
    used = [0] * len(windows)
    kv_places: dict[PagedLayer, KvPlace] = {}
    for window, kind in _by_window(layers, windows).items():
        groups = [group for group in range(len(windows)) if windows[group] == window]
        for layer in kind:
            group = min(groups, key=used.__getitem__)
            kv_places[layer] = KvPlace(group, used[group])
            used[group] += layer.page_bytes(kv_dtype)
    return _layout(layers, kv_dtype, windows, kv_places, max(used, default=0))


def split_layout(
    layers: Sequence[CacheLayer], on_host: Sequence[CacheLayer], kv_dtype: torch.dtype
) -> CacheLayout:
    """For the GPU's `layers` of a split model. The groups suit those, since its memory is the
    scarcer, and the layers `on_host` can be spread over them."""
    windows = plan_layout(layers, kv_dtype).windows
    others = dict.fromkeys(layer.window for layer in on_host if isinstance(layer, KvLayer))
    return spread_layout(layers, kv_dtype, [*windows, *(w for w in others if w not in windows)])


def _by_window(
    layers: Sequence[CacheLayer], windows: Sequence[int | None]
) -> dict[int | None, list[PagedLayer]]:
    by_window: dict[int | None, list[PagedLayer]] = defaultdict(list)
    for layer in layers:
        if isinstance(layer, KvLayer):
            by_window[layer.window].append(layer)
    for layer in layers:
        if isinstance(layer, RowLayer):
            # Only a step's previous row is read, but a kind of its own would make every page small.
            by_window[max(windows, key=lambda size: size or math.inf, default=None)].append(layer)
    return by_window


def _layout(
    layers: Sequence[CacheLayer],
    kv_dtype: torch.dtype,
    windows: Sequence[int | None],
    kv_places: dict[PagedLayer, KvPlace],
    capacity: int,
) -> CacheLayout:
    state_offsets: dict[StateLayer, int] = {}
    slot_bytes = 0
    for layer in layers:
        if isinstance(layer, StateLayer):
            state_offsets[layer] = slot_bytes
            slot_bytes += -(-layer.slot_bytes // _CACHE_LINE) * _CACHE_LINE
    return CacheLayout(
        windows=tuple(windows),
        # An odd number of system pages, or one layer's keys would all compete for the same few
        # sets of the processor's cache.
        page_bytes=(-(-capacity // _SYSTEM_PAGE) | 1) * _SYSTEM_PAGE,
        kv_dtype=kv_dtype,
        kv_places=kv_places,
        slot_bytes=slot_bytes,
        state_offsets=state_offsets,
    )
