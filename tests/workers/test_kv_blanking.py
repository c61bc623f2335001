"""A block is a pure function of its name: it carries nothing that its pages held before."""

import numpy as np
import pytest
import torch

from instep_kernels.cache_layers import INT16, Q8_0, CacheMemory, KvLayer, Share
from instep_kernels.reference.kv_pages import write_kv
from instep_kernels.scan_layout import ScanShape
from instep_workers.kv_cache.layout import plan_layout
from instep_workers.kv_transfer.blanking import Blanker
from instep_workers.kv_transfer.blocks import STATE
from instep_workers.kv_transfer.memory import BlockMemory, LocalMemory
from instep_workers.kv_transfer.strips import placed_arrays, plan_blocks
from instep_workers.kv_transfer.tasks import Rows
from tests.support.engines import saved_blocks


@pytest.mark.parametrize("kv_dtype", ["float16", "int16", "q8_0"])
def test_on_the_cpu(model, kv_dtype):
    assert saved_blocks(model, 0, kv_dtype=kv_dtype) == saved_blocks(model, 0x3C, kv_dtype=kv_dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, INT16, Q8_0], ids=str)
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
    memory.gather(Rows(0, ((1,),), end=5), payload)
    assert np.array_equal(payload, pages[0, : len(payload)].numpy())


@pytest.mark.parametrize(("end", "rows"), [(16, 0), (17, 1), (31, 15)])
def test_a_gpus_snapshot_keeps_only_the_rows_of_its_open_chunk(end, rows):
    layer = ScanShape(heads=2, size=8, key_heads=1, depth=4).state_layer()
    layout = plan_layout([layer, KvLayer(1, 16)], torch.float16)
    placed = placed_arrays([layer, *layout.kv_places], layout, "triton")
    block_format, _ = plan_blocks([[0]], [placed], layout.windows, None)
    payload = np.ones(block_format.state_bytes, np.uint8)
    Blanker(block_format).blank(payload, STATE, end)
    expected = [np.ones(3 * 2 * 8 * 4)]
    expected += [np.arange(15).repeat(4 * width) < rows for width in (4, 16, 2, 2)]
    assert np.array_equal(payload, np.concatenate(expected))
