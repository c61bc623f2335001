"""Puts an engine together: model, drafter, cache and back end."""

import logging
import os
from dataclasses import replace
from functools import partial

from instep_core.config import EngineConfig
from instep_core.messages import WorkerInfo
from instep_kernels.ops import Backend
from instep_workers import host
from instep_workers.admission import Limits
from instep_workers.cache.layout import kv_dtype_for, plan_layout
from instep_workers.cache.reserve import reserve_cache
from instep_workers.cache.sizing import CacheSize, size_cache
from instep_workers.engine import Engine
from instep_workers.fingerprint import fingerprint
from instep_workers.image_encoder import ImageEncoder
from instep_workers.loading.load import LoadedModel, load_model
from instep_workers.runner import ModelRunner
from instep_workers.speculation.drafter import DraftSource, TargetCache
from instep_workers.speculation.sources import load_draft_source
from instep_workers.speculation.speculator import Speculator

_log = logging.getLogger(__name__)


def start_engine(config: EngineConfig, backend: Backend | None = None) -> tuple[Engine, WorkerInfo]:
    threads = config.threads or max(1, host.usable_cores() // config.host_workers)
    if backend is None:
        # Imported here, so that other back ends work where the extension is not built.
        from instep_kernels.cpu.backend import CpuBackend

        backend = CpuBackend(threads)
    loaded = load_model(config, backend)
    engine, size = build_engine(loaded, backend, config, load_draft_source(config, loaded, backend))
    info = WorkerInfo(
        pid=os.getpid(),
        # The drafter is no part of it: it cannot change an answer.
        fingerprint=fingerprint(
            {"model": loaded.identity, "cache": kv_dtype_for(config), "device": backend.kind}
        ),
        vocab_size=engine.limits.vocab_size,
        max_context=size.max_context,
        cache_tokens=size.tokens,
        threads=threads,
        kernels=backend.name,
    )
    return engine, info


def build_engine(
    loaded: LoadedModel, backend: Backend, config: EngineConfig, draft: DraftSource | None = None
) -> tuple[Engine, CacheSize]:
    """An engine with an empty cache of its own. Several can share one model."""
    model = loaded.model
    layers = [*loaded.cache_layers, *(draft.cache_layers if draft else ())]
    layout = plan_layout(layers, kv_dtype_for(config))
    free_bytes = host.free_memory()
    drafter_bytes = draft.own_token_bytes if draft else 0
    own_bytes = free_bytes * layout.token_bytes // (layout.token_bytes + drafter_bytes)
    size = size_cache(layout, config, model.max_context, own_bytes)
    if size.max_context < (config.max_context or model.max_context):
        _log.warning("The context is limited to %d tokens by the cache's size", size.max_context)
    memory, storage = reserve_cache(backend, layout, size)

    speculator = None
    if draft:
        resolved = replace(config, cache_tokens=size.tokens, max_context=size.max_context)
        beside = TargetCache(memory=memory, config=resolved, free_bytes=free_bytes - own_bytes)
        speculator = Speculator(
            draft.start(beside), fixed_depth=config.draft_tokens, drafts_per_step=size.max_drafts
        )
    program = backend.compile(
        partial(model.forward, follow=draft.follow if draft else None), memory
    )
    encoder = ImageEncoder(model.vision, config.encoder_cache_memory) if model.vision else None
    limits = Limits(
        vocab_size=model.vocab_size,
        max_context=size.max_context,
        step_tokens=config.step_tokens,
        max_running=size.max_running,
    )
    return Engine(ModelRunner(backend, program, encoder), storage, limits, speculator), size
