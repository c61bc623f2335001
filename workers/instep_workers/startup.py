"""Puts an engine together: model, cache and back end."""

import logging
import os

import torch

from instep_core.config import EngineConfig
from instep_core.messages import WorkerInfo
from instep_kernels.cache_layers import CacheMemory
from instep_kernels.ops import Backend
from instep_workers import host
from instep_workers.cache.layout import CacheLayout, plan_layout
from instep_workers.cache.pool import Pool
from instep_workers.cache.storage import Storage
from instep_workers.engine import Engine, Limits
from instep_workers.fingerprint import fingerprint
from instep_workers.loading.load import LoadedModel, load_model
from instep_workers.runner import ModelRunner
from instep_workers.sizing import CacheSize, size_cache

_log = logging.getLogger(__name__)


def start_engine(config: EngineConfig, backend: Backend | None = None) -> tuple[Engine, WorkerInfo]:
    threads = config.threads or max(1, host.usable_cores() // config.host_workers)
    if backend is None:
        # Imported here, so that other back ends work where the extension is not built.
        from instep_kernels.cpu.backend import CpuBackend

        backend = CpuBackend(threads)
    loaded = load_model(config, backend)
    engine, size = build_engine(loaded, backend, config)
    info = WorkerInfo(
        pid=os.getpid(),
        fingerprint=fingerprint(
            {"model": loaded.identity, "cache": _kv_dtype(config), "device": backend.kind}
        ),
        vocab_size=engine.limits.vocab_size,
        max_context=size.max_context,
        cache_tokens=size.tokens,
        threads=threads,
        kernels=backend.name,
    )
    return engine, info


def build_engine(
    loaded: LoadedModel, backend: Backend, config: EngineConfig
) -> tuple[Engine, CacheSize]:
    """An engine with an empty cache of its own. Several can share one model."""
    model = loaded.model
    layout = plan_layout(loaded.cache_layers, _kv_dtype(config))
    size = size_cache(layout, config, model.max_context, host.free_memory())
    if size.max_context < (config.max_context or model.max_context):
        _log.warning("The context is limited to %d tokens by the cache's size", size.max_context)
    memory, storage = _reserve(backend, layout, size)
    limits = Limits(
        vocab_size=model.vocab_size,
        max_context=size.max_context,
        step_tokens=config.step_tokens,
        max_running=size.max_running,
    )
    runner = ModelRunner(backend, backend.compile(model.forward, memory))
    return Engine(runner, storage, limits), size


def _kv_dtype(config: EngineConfig) -> torch.dtype:
    # Float16 keeps three more bits than bfloat16, and keys and values stay within its range.
    return torch.float32 if config.dtype == "float32" else torch.float16


def _reserve(backend: Backend, layout: CacheLayout, size: CacheSize) -> tuple[CacheMemory, Storage]:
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
        max_snapshots=size.max_snapshots,
    )
    return memory, storage
