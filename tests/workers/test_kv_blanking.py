"""A block is a pure function of its name: it carries nothing that its pages held before."""

import numpy as np
import pytest
import torch

from instep_kernels.cache_layers import Q8_0, CacheMemory, KvLayer, Share
from instep_kernels.reference.kv_pages import write_kv
from instep_workers.kv_cache.layout import plan_layout
from instep_workers.kv_transfer.memory import BlockMemory, LocalMemory
from instep_workers.kv_transfer.strips import placed_arrays, plan_blocks
from instep_workers.kv_transfer.tasks import Rows
from tests.support.engines import saved_blocks


@pytest.mark.parametrize("kv_dtype", ["auto", "q8_0"])
def test_on_the_cpu(model, kv_dtype):
    assert saved_blocks(model, 0, kv_dtype=kv_dtype) == saved_blocks(model, 0x3C, kv_dtype=kv_dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, Q8_0], ids=str)
@pytest.mark.parametrize(
    "layer",
    [KvLayer(3, 40, share=Share.all(3)), KvLayer(2, 64), KvLayer(1, 72, latent=64)],
    ids=["padded heads", "whole heads", "latent"],
)
def test_as_a_gpu_arranges_a_page(layer, dtype):
    layout = plan_layout([layer], dtype)
    placed = placed_arrays([layer], layout, "reference")
    block_format, strips = plan_blocks([[0]], [placed], layout.windows, None)
    pages = torch.zeros(2, layout.page_bytes, dtype=torch.uint8)
    pages[1] = 0x3C
    cache = CacheMemory(
        pages=pages, kv_dtype=dtype, kv_places=layout.kv_places, states=pages[:0], state_offsets={}
    )
    x = torch.linspace(-1, 1, 5 * layer.sides * layer.heads * layer.head_size)
    for page in (0, 1):
        places = torch.full((5,), page), torch.arange(5)
        write_kv(cache, layer, places, x.view(5, layer.sides, layer.heads, -1))
    payload = np.empty(layer.page_bytes(dtype), np.uint8)
    memory = BlockMemory(block_format, [LocalMemory(cache, None)], strips)
    memory.gather(Rows(0, ((1,),), unused=11), payload)
    assert np.array_equal(payload, pages[0, : len(payload)].numpy())
