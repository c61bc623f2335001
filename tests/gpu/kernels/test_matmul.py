"""Every way of launching a matmul gives the same bits."""

from dataclasses import replace

import pytest
import torch

from instep_kernels.comparisons.case import Weights
from instep_kernels.gpu.backend import GpuBackend
from instep_kernels.gpu.kernels import matmul
from instep_kernels.gpu.kernels.deferred import Shards, Sum, tensor
from instep_kernels.gpu.kernels.experts import mix_experts
from instep_kernels.gpu.kernels.launch import redirected
from instep_kernels.gpu.kernels.norms import Normed
from instep_kernels.gpu.kernels.weights import pack
from instep_kernels.mixer_ops import ExpertWeights


@pytest.fixture
def backend(device):
    return GpuBackend(device, attention="triton")


@pytest.fixture
def noise(device):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device)


@pytest.fixture
def started():
    launches = []

    def note(launch):
        launches.append(launch)
        launch.start()

    with redirected(note):
        yield launches


def names(launches):
    return [launch.kernel.__name__ for launch in launches]


def product(x, weight):
    return tensor(matmul.project(x, [weight])[0])


def in_shards(x, count):
    return Shards(torch.stack(x.chunk(count, 1)))


@pytest.mark.parametrize(
    ("dtype", "inputs", "shards"), [(torch.bfloat16, 1024, 2), (torch.float16, 72, 1)], ids=str
)
def test_the_copy_engine_gives_the_bits_of_the_other_tiles(
    device, noise, started, monkeypatch, dtype, inputs, shards
):
    values, bias, x = noise(130, inputs).to(dtype), noise(130), noise(257, inputs).to(dtype)
    plain, described = (pack(values, bias, None, device, each) for each in ((8, 0), (9, 0)))
    expected, alone = product(x, plain), product(x[-1:], described)
    monkeypatch.setattr(matmul, "ENOUGH_PROGRAMS", 1)
    found = product(in_shards(x, shards), described)
    assert names(started) == ["multiply_rows", "multiply_rows", "multiply_described"]
    assert torch.equal(found, expected) and torch.equal(found[-1:], alone)


def test_a_gate_after_the_copy_engine_changes_no_bit(device, noise, started, monkeypatch):
    monkeypatch.setattr(matmul, "ENOUGH_PROGRAMS", 1)
    pair = [pack(noise(9, 64).half(), None, None, device, (9, 0)) for _ in range(2)]
    x = noise(257, 64).half()
    large, small = (
        tensor(matmul.gated(*matmul.project(rows, pair), "silu"), torch.bfloat16)
        for rows in (x, x[-3:])
    )
    assert names(started) == ["multiply_described", "multiply_described", "multiply_rows"]
    assert torch.equal(large[-3:], small)


@pytest.mark.parametrize(
    ("dtype", "inputs", "capability"),
    [(torch.bfloat16, 68, (9, 0)), (torch.float32, 64, (9, 0)), (torch.bfloat16, 64, (12, 0))],
    ids=["unaligned", "float32", "another-gpu"],
)
def test_what_the_copy_engine_does_not_serve_is_loaded_by_threads(dtype, inputs, capability):
    meta, launches = torch.device("meta"), []
    weight = pack(torch.empty(4096, inputs, dtype=dtype, device=meta), None, None, meta, capability)
    with redirected(launches.append):
        product(torch.empty(2048, inputs, dtype=dtype, device=meta), weight)
    assert names(launches) == ["multiply_rows"]


def test_the_number_of_outputs_does_not_choose_the_segments():
    """A rank's shard of the outputs must add up as the whole does."""
    meta, launches = torch.device("meta"), []
    x = torch.empty(1, 4096, device=meta)
    with redirected(launches.append):
        for outputs in (16, 4096, 14336, 128_256):
            product(x, pack(x.new_empty(outputs, 4096), None, None, meta, None))
    options = [launch.options for launch in launches]
    assert {(each["PARTS"] * each["SEGMENTS"], each["STEPS"]) for each in options} == {(4, 32)}
    assert {each["PARTS"] for each in options} == {1, 4}


@pytest.mark.parametrize("enough", [0, 1000], ids=["whole", "split"])
@pytest.mark.parametrize("kind", ["float16", "Q4_K"])
def test_a_gate_within_the_matmul_changes_no_bit(
    backend, noise, started, monkeypatch, kind, enough
):
    monkeypatch.setattr(matmul, "ENOUGH_PROGRAMS", enough)
    weights = Weights(backend)
    pair = [weights.matrix(kind, 70, 1024, bias=True) for _ in range(2)]
    x = noise(18, 1024).to(pair[0].operand)
    fused = tensor(matmul.gated(*matmul.project(x, pair), "silu"), torch.bfloat16)
    assert names(started) == ["multiply_rows"]
    # The same counters serve again.
    apart = tensor(matmul.gated(*map(tensor, matmul.project(x, pair)), "silu"), torch.bfloat16)
    assert names(started[1:]) == ["multiply_rows", "map_values"]
    assert torch.equal(fused, apart)


def test_only_a_first_half_gates_a_second_within_the_matmul(backend, noise):
    weights = Weights(backend)
    pair, x = [weights.matrix("float32", 8, 32) for _ in range(2)], noise(2, 32)
    first, second = matmul.project(x, pair)
    expected = matmul.gated(product(x, pair[1]), product(x, pair[0]), "relu2")
    assert torch.equal(tensor(matmul.gated(second, first, "relu2")), tensor(expected))


@pytest.mark.parametrize(
    ("kind", "count", "in_place"), [("bfloat16", 4, True), ("Q4_0", 2, True), ("Q4_0", 4, False)]
)
def test_a_matmul_reads_gathered_shards_where_they_lie(
    backend, noise, started, kind, count, in_place
):
    weight, x = Weights(backend).matrix(kind, 20, 256), noise(3, 256).bfloat16()
    assert torch.equal(product(in_shards(x, count), weight), product(x, weight))
    assert bool(started[0].options["SHARD"]) == in_place


def test_a_residual_sum_reads_gathered_shards_where_they_lie(noise, started):
    x, branch, outcomes = noise(3, 60), noise(3, 60), []
    for plus in (branch, in_shards(branch, 3)):
        total = Sum(x, plus)
        outcomes.append(torch.cat([tensor(Normed(total, None, None, 1e-6, None)), tensor(total)]))
    assert names(started) == ["normalize", "normalize"] and not plus.results
    assert torch.equal(*outcomes)
    assert torch.equal(tensor(Sum(x, plus)), x + branch)


def test_a_layers_experts_share_one_allocation(backend, noise):
    weights = Weights(backend)
    gate, up, down = (
        [weights.matrix(kind, outputs, inputs, bias=True) for _ in range(2)]
        for kind, outputs, inputs in (("Q5_0", 33, 32), ("float16", 33, 32), ("float32", 32, 33))
    )
    apart = ExpertWeights(activation="silu", gate=gate, up=up, down=down)
    x, routes = noise(2, 32), torch.tensor([[0.0, 1], [1, 1]], device=backend.device)
    expected = mix_experts(x, routes, apart, None)
    pooled = backend.pool_experts(apart)
    members = [*pooled.gate, *pooled.up, *pooled.down]
    assert len({each.data.untyped_storage().data_ptr() for each in members}) == 1
    assert torch.equal(mix_experts(x, routes, pooled, None), expected)
    assert not backend.pool_experts(replace(apart, gate=())).gate
