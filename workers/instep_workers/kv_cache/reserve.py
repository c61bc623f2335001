"""Allocates a KV cache's device memory and its pools."""

from instep_kernels.cache_layers import CacheMemory
from instep_kernels.ops import Backend
from instep_workers.kv_cache.layout import CacheLayout
from instep_workers.kv_cache.pool import Pool
from instep_workers.kv_cache.sizing import CacheSize
from instep_workers.kv_cache.storage import Storage


def reserve_cache(
    backend: Backend, layout: CacheLayout, size: CacheSize
) -> tuple[CacheMemory, Storage]:
    pages = backend.reserve(size.pages, layout.page_bytes)
    memory = CacheMemory(
        pages=pages,
        kv_dtype=layout.kv_dtype,
        kv_places=layout.kv_places,
        states=backend.reserve(size.slots, layout.slot_bytes),
        state_offsets=layout.state_offsets,
    )
    storage = Storage(
        windows=layout.windows,
        pages=Pool(size.pages),
        copy_page=lambda source, destination: backend.copy_row(pages, source, destination),
        slots=Pool(size.slots) if size.slots else None,
        slot_bytes=layout.slot_bytes,
        max_snapshots=size.max_snapshots,
    )
    return memory, storage
