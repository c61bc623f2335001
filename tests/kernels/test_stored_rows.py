"""The ops that drafting heads add: rows kept by position, and attention that leaves keys out."""

import numpy as np
import pytest
import torch

from instep_kernels.batch import Batch
from instep_kernels.cache_layers import CacheMemory, KvLayer, KvPlace, RowLayer
from instep_kernels.cpu.backend import CpuBackend
from instep_kernels.reference.backend import ReferenceBackend

WIDTH = 21


@pytest.fixture(params=[CpuBackend, ReferenceBackend])
def backend(request):
    return request.param()


def memory_for(layer, dtype):
    # Every float of a page that was never written is NaN.
    pages = torch.full((12, 64 + layer.page_bytes(dtype)), 255, dtype=torch.uint8)
    return CacheMemory(
        pages=pages,
        kv_dtype=dtype,
        kv_places={layer: KvPlace(group=0, offset=64)},
        states=torch.empty(0, 0, dtype=torch.uint8),
        state_offsets={},
    )


def run(program, rows, start, pages=tuple(range(11, 0, -1))):
    batch = Batch(
        tokens=np.zeros(len(rows), np.int32),
        positions=np.arange(start, start + len(rows), dtype=np.int32),
        span_starts=np.array([0, len(rows)], np.int32),
        pages=np.array(pages, np.int32),
        page_starts=np.array([0, len(pages)], np.int32),
        inputs=(rows.numpy(),),
    )
    return program(batch)[0].clone()


def shifting(backend, dtype):
    layer = RowLayer(WIDTH)

    def forward(ops):
        ops.store_rows(ops.input(0, WIDTH), layer)
        return [ops.previous_rows(layer)]

    return backend.compile(forward, memory_for(layer, dtype))


def test_a_step_without_outputs_stores_its_rows_and_skips_what_follows():
    layer = RowLayer(WIDTH)
    memory, backend, rows = memory_for(layer, torch.float32), CpuBackend(), random_rows(5)

    def forward(ops):
        ops.store_rows(ops.input(0, WIDTH), layer)
        # There is no second input, so this fails if it runs.
        return [ops.select_outputs(ops.input(1, WIDTH))]

    assert len(run(backend.compile(forward, memory), rows, 0)) == 0
    reader = backend.compile(lambda ops: [ops.previous_rows(layer)], memory)
    assert torch.equal(run(reader, rows, 1), rows)


def random_rows(count):
    return torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("cache", "kept"), [(torch.float32, torch.float32), (torch.float16, torch.bfloat16)]
)
@pytest.mark.parametrize("chunk", [1, 16, 40])
def test_each_token_gets_the_row_before_its_own(backend, cache, kept, chunk):
    rows = random_rows(40) * 1e6  # Past the range of float16.
    rows[3, :2] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8])  # Ties, for bfloat16.
    program = shifting(backend, cache)
    found = torch.cat([run(program, rows[i : i + chunk], i) for i in range(0, 40, chunk)])
    assert torch.equal(found, torch.cat([torch.zeros(1, WIDTH), rows[:-1].to(kept).float()]))


@pytest.mark.parametrize("pages", [(-1, 2), (1, 12), (1,)])
def test_a_page_table_that_does_not_hold_the_rows_is_refused(pages):
    with pytest.raises(ValueError, match="page"):
        run(shifting(CpuBackend(), torch.float32), random_rows(1), 16, pages)


@pytest.mark.parametrize(
    "settings", [{"first_key": 1}, {"sees_own": False}, {"sees_own": False, "window": 20}]
)
def test_attention_leaves_out_the_first_key_or_its_own(backend, settings):
    layer, rows = KvLayer(1, WIDTH, **settings), random_rows(150)

    def forward(ops):
        x = ops.input(0, WIDTH)
        ops.store_kv(x, x, layer)
        return [ops.attend(x, layer, 0.1)]

    program = backend.compile(forward, memory_for(layer, torch.float32))
    found = run(program, rows, 0)
    # Position 0 has no key to see, and no head asks about it.
    for at in range(1, len(rows)):
        first = max(layer.first_key, at + 1 - (layer.window or at + 1))
        seen = rows[first : at + layer.sees_own]
        torch.testing.assert_close(found[at], (seen @ rows[at] * 0.1).softmax(0) @ seen)
        if isinstance(backend, CpuBackend):  # The reference promises no bits.
            assert torch.equal(run(program, rows[at : at + 1], at)[0], found[at])
