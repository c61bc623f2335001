"""What random inputs of a small size do not reach."""

import mmap
from dataclasses import replace

import numpy as np
import pytest
import torch

from instep_kernels.batch import NO_SLOT, Batch
from instep_kernels.cache_layers import Q8_0, CacheMemory, KvLayer, KvPlace, StateLayer
from instep_kernels.comparisons import CASES
from instep_kernels.comparisons.case import Weights, random_blocks
from instep_kernels.gpu.backend import GpuBackend
from instep_kernels.gpu.kernels import weights as packing
from instep_kernels.gpu.kernels.launch import redirected
from instep_kernels.mixer_ops import ExpertWeights, Routing
from instep_kernels.quantization.blocks import BLOCK_KINDS, FP8_KIND, Blocks
from instep_kernels.quantization.codes import SCHEMES, quantize_q8, read_blocks, to_floats
from instep_kernels.reference.backend import ReferenceBackend
from instep_kernels.reference.weights import dequantize, round_weights


@pytest.fixture
def backend(device):
    return GpuBackend(device, attention="triton")


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def ints(*values):
    return np.array(values, np.int32)


def run(backend, compute, *inputs, cache=None, rows=None, **fields):
    """One span."""
    rows = rows or len(inputs[0])
    counted = np.arange(rows, dtype=np.int32)
    batch = Batch(
        tokens=counted,
        positions=counted,
        span_starts=ints(0, rows),
        inputs=tuple(x.contiguous().numpy() for x in inputs),
    )

    def forward(ops):
        return compute(ops, *(ops.input(i, x.shape[1]) for i, x in enumerate(inputs)))

    return [each.cpu() for each in backend.compile(forward, cache)(replace(batch, **fields))]


def cache_for(layers, pages, dtype=torch.float32):
    return CacheMemory(
        pages=pages,
        kv_dtype=dtype,
        kv_places=dict.fromkeys(layers, KvPlace(0, 0)),
        states=pages,
        state_offsets=dict.fromkeys(layers, 0),
    )


def attend(backend, layer, *inputs, dtype=torch.float32):
    def compute(ops, queries, keys, values):
        if layer.latent:
            ops.store_latent(keys, layer)
        else:
            ops.store_kv(keys, values, layer)
        return [ops.attend(queries, layer, 0.5)]

    cache = cache_for([layer], backend.reserve(3, layer.page_bytes(dtype)).fill_(255), dtype)
    return run(backend, compute, *inputs, cache=cache, pages=ints(2, 1), page_starts=ints(0, 2))[0]


@pytest.mark.parametrize("kind", BLOCK_KINDS)
def test_blocks_unpack_to_the_values_of_their_format(backend, kind, monkeypatch):
    monkeypatch.setattr(packing, "WEIGHTS_AT_ONCE", 2048)
    blocks = random_blocks(kind, 5, 1024, np.random.default_rng(0))
    expected = dequantize(blocks)
    table, scheme = backend.matrix(blocks), SCHEMES[kind]
    assert torch.equal(run(backend, lambda ops: [ops.embed(table)], rows=5)[0], expected)
    parts = read_blocks(scheme, torch.tensor(blocks.rows))
    assert torch.equal(to_floats(scheme, parts) * blocks.scale, expected)
    assert table.data.nbytes <= 1.2 * blocks.rows.nbytes


def test_every_finite_fp8_code_unpacks_exactly(backend):
    codes = torch.arange(256, dtype=torch.uint8).view(2, 128) % 255
    codes[0, 127] = 0
    scales = torch.tensor([[0.3], [-7e-5]])
    rows = torch.cat([scales.view(torch.uint8), codes], 1).numpy()
    table = backend.matrix(Blocks(FP8_KIND, 128, rows))
    (found,) = run(backend, lambda ops: [ops.embed(table)], rows=2)
    assert torch.equal(found, codes.view(torch.float8_e4m3fn).float() * scales)


def test_quantising_rounds_as_the_reference_does():
    weight = noise(9, 72)
    weight[0], weight[1, :3] = 0, torch.tensor([127, 0.5, -2.5])
    rounded = to_floats(SCHEMES["Q8_0"], quantize_q8(weight))
    assert torch.equal(rounded[:, :72], round_weights(weight))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_matmul_rounds_its_rows_to_the_nearest_and_does_not_overflow(backend, dtype):
    x, identity = noise(3, 16), backend.matrix(torch.eye(16, dtype=dtype))
    x[0, :2] = torch.tensor([1e6, -1e6])
    (found,) = run(backend, lambda ops, x: [ops.linear(x, identity)], x)
    largest = torch.finfo(dtype).max
    assert torch.equal(found, x.clamp(-largest, largest).to(dtype).float())


def test_weights_give_the_same_bits_together_as_apart(backend):
    weights = Weights(backend)
    kinds = ("bfloat16", 70), ("bfloat16", 9), ("Q4_0", 16), ("float32", 5)
    kinds += ("NVFP4", 5), ("NVFP4", 7), ("I4Z_32-permuted", 5), ("I4Z_32-permuted", 7)
    matrices = [weights.matrix(kind, outputs, 64) for kind, outputs in kinds]
    found = run(
        backend,
        lambda ops, x: [*ops.project(x, *matrices), *(ops.linear(x, each) for each in matrices)],
        noise(3, 64),
    )
    assert all(map(torch.equal, found[: len(kinds)], found[len(kinds) :]))


def test_fusing_saves_launches_and_changes_no_bit(backend):
    layer, weights = KvLayer(2, 16), Weights(backend)
    norm, frequencies = weights.vector(32), weights.vector(8)
    matrix = weights.matrix("bfloat16", 32, 32)

    def outcome(settle):
        def compute(ops, a, b):
            residual = settle(ops, ops.add(a, b))
            keys = ops.linear(settle(ops, ops.rms_norm(residual, norm, 1e-6)), matrix)
            angles = ops.rotary_angles(frequencies, 1)
            queries = settle(ops, ops.rotate(a, angles, 16))
            ops.store_kv(settle(ops, ops.rotate(keys, angles, 16)), keys, layer)
            attended = settle(ops, ops.attend(queries, layer, 0.25))
            return [residual, keys, ops.linear(attended, matrix)]

        def note(launch):
            started.append(launch.kernel.__name__)
            launch.start()

        started, pages = [], backend.reserve(2, layer.page_bytes(torch.float16)).fill_(0)
        fields = {"pages": ints(1), "page_starts": ints(0, 1)}
        cache = cache_for([layer], pages, torch.float16)
        with redirected(note):
            found = run(backend, compute, *noise(2, 3, 32), cache=cache, **fields)
        return [*found, pages], started

    fused, few = outcome(lambda ops, x: x)
    apart, many = outcome(lambda ops, x: ops.columns(x, 0, 32))
    assert few[:4] == ["normalize", "multiply_rows", "find_angles", "write_kv"]
    assert few[-2:] == ["attend_pages", "multiply_rows"] and "rotate_heads" not in few
    assert len(many) == len(few) + 6
    assert all(map(torch.equal, fused, apart))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("spoiled", [1, 2], ids=["key", "value"])
def test_a_broken_row_reaches_only_the_queries_that_see_it(backend, spoiled, value):
    layer, inputs = KvLayer(1, 16, window=4), noise(3, 20, 16)
    clean = attend(backend, layer, *inputs)
    inputs[spoiled, 9, 3] = value
    found = attend(backend, layer, *inputs)
    others = [row for row in range(20) if not 9 <= row < 13]
    assert torch.equal(found[others], clean[others])
    assert not torch.equal(found[9], clean[9])


@pytest.mark.parametrize(
    ("latent", "dtype", "spoiled", "column"),
    [(0, Q8_0, 1, 3), (0, Q8_0, 2, 35), (32, Q8_0, 1, 3), (32, torch.float16, 1, 3)],
    ids=str,
)
def test_neither_codes_nor_a_latent_hide_a_nan_or_spread_it(
    backend, latent, dtype, spoiled, column
):
    layer, inputs = KvLayer(1, 40, window=4, latent=latent), noise(3, 20, 40)
    clean = attend(backend, layer, *inputs, dtype=dtype)
    inputs[spoiled, 9, column] = torch.nan
    found = attend(backend, layer, *inputs, dtype=dtype)
    others = [row for row in range(20) if not 9 <= row < 13]
    assert torch.equal(found[others], clean[others])
    assert found[9:13].isnan().all()


def test_a_q8_0_page_has_the_bytes_of_the_references(backend):
    layer, inputs, pages = KvLayer(2, 72), noise(2, 20, 144), []
    inputs *= torch.logspace(-9, 6, 20)[:, None]
    inputs[0, 7, :32] = 0

    def compute(ops, keys, values):
        ops.store_kv(keys, values, layer)
        return [keys]

    for each in (backend, ReferenceBackend()):
        cache = cache_for([layer], each.reserve(3, layer.page_bytes(Q8_0)).fill_(255), Q8_0)
        run(each, compute, *inputs, cache=cache, pages=ints(2, 1), page_starts=ints(0, 2))
        pages.append(cache.pages.cpu())
    assert torch.equal(*pages) and (pages[0][1:] != 255).any()


def test_a_float16_cache_saturates(backend):
    inputs = noise(3, 2, 16)
    inputs[2, 0, 0] = -1e6
    assert attend(backend, KvLayer(1, 16), *inputs, dtype=torch.float16)[0, 0] == -65504


@pytest.mark.parametrize("settings", [{"first_key": 1}, {"sees_own": False, "window": 7}], ids=str)
def test_drafters_layers_hide_their_keys(backend, settings):
    layer, inputs = KvLayer(1, 16, **settings), noise(3, 20, 16)
    found, expected = (attend(each, layer, *inputs) for each in (backend, ReferenceBackend()))
    torch.testing.assert_close(found[1:], expected[1:])
    assert not found[0].any()


def test_attention_finds_its_span_among_hundreds(backend):
    """A lone row's result is its own value."""
    layer, rows = KvLayer(1, 16), 300
    values, counted = noise(rows, 16), np.arange(rows + 1, dtype=np.int32)
    cache = cache_for([layer], backend.reserve(rows, layer.page_bytes(torch.float32)).fill_(255))

    def compute(ops, x):
        ops.store_kv(x, x, layer)
        return [ops.attend(x, layer, 1.0)]

    fields = {"span_starts": counted, "page_starts": counted, "pages": counted[:-1]}
    (found,) = run(backend, compute, values, cache=cache, positions=0 * counted[1:], **fields)
    assert torch.equal(found, values)


@pytest.mark.parametrize(
    "name",
    [
        "attention/grouped",
        "stored-rows/bfloat16",
        "convolution/silu",
        "mamba2",
        "gated-delta/grouped",
    ],
)
def test_pages_and_slots_beyond_two_billion_values_are_reached(backend, name):
    case, stride, far = CASES[name], 1 << 20, 8200
    if backend.device.type == "cuda":
        memory = backend.reserve(far + 2, stride)
    else:
        # Only what is touched takes memory.
        mapped = mmap.mmap(-1, (far + 2) * stride, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        memory = torch.frombuffer(mapped, dtype=torch.uint8).view(-1, stride)
    cache, forward = cache_for(case.layers, memory, case.kv_dtype), case.forward(Weights(backend))
    inputs = [noise(2, width, seed=seed) for seed, width in enumerate(case.widths)]

    def second_row(place):
        for row, read in enumerate((NO_SLOT, place)):
            (found,) = run(
                backend,
                lambda ops, *_: forward(ops),
                *(x[row, None] for x in inputs),
                cache=cache,
                positions=ints(row),
                pages=ints(place),
                page_starts=ints(0, 1),
                state_reads=ints(read),
                state_writes=ints(place + row),
            )
        return found

    memory[:2], memory[far:] = 0, 0
    assert torch.equal(second_row(far), second_row(0))
    assert torch.equal(memory[far:], memory[:2]) and memory[far].any()


def test_ties_go_to_the_lowest_id(backend):
    logits = torch.tensor([[0.0, 1, 0, 1, 0, 1, 0, 1]])
    routings = Routing(chosen=3), Routing(chosen=3, groups=4, chosen_groups=2)
    found = run(backend, lambda ops, x: [ops.route(x, each) for each in routings], logits)
    assert [routes[0, :3].tolist() for routes in found] == [[1, 3, 5], [1, 3, 0]]


@pytest.mark.parametrize("settings", [{}, {"scoring": "sigmoid", "groups": 3}], ids=str)
def test_a_row_of_nans_picks_real_experts_and_stays_nan(backend, settings):
    routing = Routing(chosen=2, renormalize=True, **settings)
    (routes,) = run(backend, lambda ops, x: [ops.route(x, routing)], torch.full((1, 6), torch.nan))
    ids, shares = routes[0].chunk(2)
    assert len(set(ids.tolist()) & set(range(6))) == 2 and shares.isnan().all()


def test_experts_of_mixed_formats_with_biases_are_dense_mlps(backend):
    weights = Weights(backend)
    gate, up, down = (
        [weights.matrix(kind, 32, 32, bias=True) for _ in range(2)]
        for kind in ("float16", "Q5_1", "bfloat16")
    )
    layer = ExpertWeights(activation="silu", gate=gate, up=up, down=down)

    def compute(ops, x, routes):
        inner = [ops.gate(*ops.project(x, gate[i], up[i]), "silu") for i in range(2)]
        return [ops.experts(x, routes, layer), *map(ops.linear, inner, down)]

    ids = torch.arange(5.0)[:, None] % 2
    routed, *dense = run(backend, compute, noise(5, 32), torch.cat([ids, torch.ones(5, 1)], 1))
    assert torch.equal(routed, torch.where(ids == 0, *dense))


def test_a_step_with_no_outputs_gives_no_rows(backend):
    head = backend.matrix(noise(8, 16).bfloat16())

    def compute(ops, x):
        return [ops.linear(ops.rms_norm(ops.select_outputs(x), None, 1e-6), head)]

    assert run(backend, compute, noise(3, 16))[0].shape == (0, 8)


@pytest.mark.parametrize(
    ("compute", "complaint"),
    [
        (lambda ops, x, w: ops.linear(x, w.matrix("float32", 4, 25)), "do not fit"),
        (lambda ops, x, w: ops.add(x, ops.columns(x, 0, 3)), "Cannot pair"),
        (lambda ops, x, w: ops.rms_norm(x, w.vector(7), 1e-6), "Cannot normalise"),
        (lambda ops, x, w: ops.rotate(x, x, 12), "Cannot rotate"),
        (lambda ops, x, w: ops.store_kv(x, x, KvLayer(1, 16)), "Cannot store"),
        (lambda ops, x, w: ops.attend(x, KvLayer(1, 16), 1.0), "cannot attend"),
        (lambda ops, x, w: ops.route(x, Routing(chosen=25)), "Cannot select"),
        (lambda ops, x, w: ops.route(x, Routing(chosen=1, groups=5)), "equal groups"),
        (lambda ops, x, w: ops.deinterleave(x, 5), "not pairs"),
        (lambda ops, x, w: CASES["convolution/silu"].build(w)(ops, x), "values of state"),
    ],
)
def test_shapes_that_would_lead_a_kernel_astray_are_refused(backend, compute, complaint):
    cache = cache_for([StateLayer(1)], backend.reserve(1, 64))
    with pytest.raises(ValueError, match=complaint):
        run(backend, lambda ops, x: [compute(ops, x, Weights(backend))], noise(2, 24), cache=cache)
