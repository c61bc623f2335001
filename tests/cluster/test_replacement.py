import pytest

from instep_cluster.supervision.fleet import replacement_config
from instep_core.config import EngineConfig
from instep_core.messages import WorkerInfo
from instep_kernels.cache_layers import KvLayer
from instep_workers.kv_cache.layout import kv_dtype_for, plan_layout
from instep_workers.kv_cache.sizing import size_cache

GIB = 2**30


@pytest.mark.parametrize("cache_tokens", [None, 1_000_000])
def test_a_replacement_gets_the_same_cache_once_the_others_are_full(cache_tokens):
    config = EngineConfig(model="any", host_workers=2, cache_tokens=cache_tokens)
    layout = plan_layout([KvLayer(8, 128)], kv_dtype_for(config, on_gpu=True))
    size = size_cache(layout, config, 8192, 10 * GIB)
    first = WorkerInfo(
        pid=1,
        engine_id="",
        vocab_size=1,
        max_context=size.max_context,
        cache_tokens=size.tokens,
        threads=3,
        kernels="",
        adapter_memory=size.adapter_bytes,
    )
    later = replacement_config(config, first)
    assert later.threads == 3
    assert size_cache(layout, later, 8192, 10 * GIB - size.pages * layout.page_bytes) == size
