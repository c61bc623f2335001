"""How memory is shared between pages, running states and snapshots."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_kernels.cache_layers import KvLayer, StateLayer
from instep_workers.kv_cache.layout import kv_dtype_for, plan_layout
from instep_workers.kv_cache.sizing import size_cache
from instep_workers.kv_cache.storage import SNAPSHOTS_PER_STEP

GIB = 2**30
CONTEXT = 262144


def layout_of(*layers):
    return plan_layout(layers, kv_dtype_for(EngineConfig(model="any"), on_gpu=True))


NEMOTRON_NANO = layout_of(
    *(KvLayer(2, 128) for _ in range(6)),
    *(StateLayer(size) for _ in range(23) for size in (3 * 6144, 64 * 64 * 128)),
)
LLAMA_8B = layout_of(*(KvLayer(8, 128) for _ in range(32)))


def size_of(layout, free_bytes, context=CONTEXT, overlaps=False, **settings):
    config = EngineConfig(model="any", device="cuda", **settings)
    return size_cache(layout, config, context, free_bytes, dedicated=True, overlaps=overlaps)


def taken(layout, size):
    return size.pages * layout.page_bytes + size.slots * layout.slot_bytes


def test_running_states_get_the_memory_that_pages_would_leave_idle():
    size = size_of(NEMOTRON_NANO, 10 * GIB)
    assert 2 * size.max_running * NEMOTRON_NANO.slot_bytes > 6 * GIB
    assert size.tokens >= 4096 * size.max_running and size.max_context == CONTEXT
    assert 0.99 < (taken(NEMOTRON_NANO, size) + size.adapter_bytes) / (10 * GIB) <= 1
    assert size_of(NEMOTRON_NANO, 10 * GIB, cache_tokens=8192).max_running > size.max_running


def test_small_states_do_not_limit_the_batch_to_what_long_requests_would():
    layout = layout_of(*(KvLayer(8, 64) for _ in range(6)), StateLayer(40960))
    assert size_of(layout, GIB).max_running == 256


@pytest.mark.parametrize("layout", [NEMOTRON_NANO, LLAMA_8B])
def test_a_small_batch_bounds_the_cache(layout):
    size = size_of(layout, 60 * GIB, max_running=2, max_context=8192)
    assert (size.max_running, size.tokens) == (2, 4 * 8192)
    assert taken(layout, size) < 4.1 * GIB


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    free_mib=st.integers(100, 100_000),
    max_running=st.integers(1, 512),
    overlaps=st.booleans(),
    draft=st.sampled_from([None, "ngram"]),
    snapshot_memory=st.sampled_from([None, 0, GIB]),
    cache_tokens=st.sampled_from([None, 4096, 10**6]),
)
def test_every_running_sequence_has_its_slots_within_the_memory(free_mib, **settings):
    try:
        size = size_of(NEMOTRON_NANO, free_mib << 20, **settings)
    except ConfigError:
        assert free_mib < 9000, "the pages, snapshots and one sequence need less"
        return
    assert taken(NEMOTRON_NANO, size) <= free_mib << 20
    fixed = SNAPSHOTS_PER_STEP + size.max_drafts
    each = 3 if settings["overlaps"] else 2
    assert size.slots >= fixed + max(each * size.max_running, size.max_snapshots)


def test_adapters_share_a_gpu_with_the_cache_and_by_default_never_crowd_it_out():
    whole, usual = size_of(LLAMA_8B, 10 * GIB, lora_memory=0), size_of(LLAMA_8B, 10 * GIB)
    asked = size_of(LLAMA_8B, 10 * GIB, lora_memory=3 * GIB)
    assert [x.adapter_bytes for x in (whole, usual, asked)] == [0, GIB // 2, 3 * GIB]
    for size in (whole, usual, asked):
        assert 0.99 < (taken(LLAMA_8B, size) + size.adapter_bytes) / (10 * GIB) <= 1
    for limit in ("cache_tokens", "max_context"):
        size = size_of(LLAMA_8B, 10 * GIB, 2**20, **{limit: whole.tokens})
        assert (size.max_context, size.adapter_bytes) == (whole.tokens, 0)
    with pytest.raises(ConfigError, match="--lora-memory is 11264 MiB"):
        size_of(LLAMA_8B, 10 * GIB, lora_memory=11 * GIB)


def test_on_a_cpu_adapters_take_nothing_from_the_cache_unless_their_memory_is_set():
    def size(**settings):
        config = EngineConfig(model="any", host_workers=2, **settings)
        return size_cache(LLAMA_8B, config, CONTEXT, 16 * GIB)

    assert (size().adapter_bytes, size().tokens) == (GIB, size(lora_memory=0).tokens)
    assert size(lora_memory=4 * GIB).tokens < 0.51 * size().tokens


@pytest.mark.parametrize(
    ("settings", "on_cpu", "on_gpu"),
    [
        ({}, torch.int16, torch.float16),
        ({"quantize": "q8_0"}, torch.int16, torch.float16),
        ({"dtype": "float32"}, torch.float32, torch.float32),
        ({"kv_dtype": "float16"}, torch.float16, torch.float16),
    ],
)
def test_the_type_of_the_cache_follows_the_device(settings, on_cpu, on_gpu):
    config = EngineConfig(model="any", **settings)
    assert [kv_dtype_for(config, on_gpu=gpu) for gpu in (False, True)] == [on_cpu, on_gpu]


def test_a_gpu_refuses_int16():
    with pytest.raises(ConfigError, match="int16 is for CPUs"):
        kv_dtype_for(EngineConfig(model="any", kv_dtype="int16"), on_gpu=True)
