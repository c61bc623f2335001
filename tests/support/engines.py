"""Engines on the CPU, over weights that are loaded once."""

from dataclasses import replace
from functools import cache

from instep_core.config import EngineConfig
from instep_kernels.cpu.backend import CpuBackend
from instep_workers.check.driver import GREEDY as GREEDY
from instep_workers.check.driver import SAMPLED as SAMPLED
from instep_workers.check.driver import Driver as Driver
from instep_workers.check.driver import score_bits as score_bits
from instep_workers.check.models.text import SMALL_VOCAB as SMALL_VOCAB
from instep_workers.check.models.text import random_prompt as random_prompt
from instep_workers.kv_stores.host import HostStore
from instep_workers.kv_transfer.exchange import Exchange, block_scope
from instep_workers.loading.load import load_model
from instep_workers.speculation.sources import load_draft_source
from instep_workers.startup.build import build_engine


@cache
def _loaded(model, dtype, quantize, threads, isa):
    backend = CpuBackend(threads, isa)
    return load_model(EngineConfig(model=model, dtype=dtype, quantize=quantize), backend), backend


@cache
def _draft_source(draft, draft_layers, *target):
    model, dtype, quantize, *_ = target
    config = EngineConfig(
        model=model, dtype=dtype, quantize=quantize, draft=draft, draft_layers=draft_layers
    )
    return load_draft_source(config, *_loaded(*target))


def fresh_engine(
    model,
    *,
    isa=None,
    threads=1,
    cache_tokens=4096,
    draft=None,
    stores=None,
    peers=None,
    **settings,
):
    """An engine with an empty cache. Weights are loaded once for each set-up.

    With `stores`, even none, or with `peers`, its pages travel.
    """
    draft = draft and str(draft)
    config = EngineConfig(model=str(model), cache_tokens=cache_tokens, draft=draft, **settings)
    target = config.model, config.dtype, config.quantize, threads, isa
    source = _draft_source(draft, config.draft_layers, *target)
    engine, _, blocks = build_engine(*_loaded(*target), config, source)
    if stores is not None or peers:
        scope = block_scope(repr((target[:3], config.kv_dtype)), blocks)
        always = settings.get("kv_load") != "auto"
        engine.attach(Exchange(engine, blocks, scope, stores or (), peers, always_load=always))
    return Driver(engine)


def saved_blocks(model, stale_byte, **settings):
    """What a prompt leaves in a tier, from pages and slots that were full of `stale_byte`."""
    host = HostStore(2**28)
    driver = fresh_engine(model, stores=[host], cache_tokens=256, **settings)
    [(rank, _)] = driver.exchange._threads._memory._ranks
    for tensor in rank._tensors:
        tensor[:64] = stale_byte
    driver.generate(random_prompt(21, vocab=64), replace(SAMPLED, max_tokens=1))
    assert host.used_bytes
    return {key: hash(host.load(key).tobytes()) for key in host._index.oldest_first()}


def forget_models():
    _loaded.cache_clear()
    _draft_source.cache_clear()
