"""Every kernel against the reference, and against itself in other batches."""

from dataclasses import replace

import pytest

from instep_kernels.comparisons import CASES, LARGE_CASES, compare, dense
from instep_kernels.comparisons.case import Weights
from instep_kernels.comparisons.runner import CaseRunner
from instep_kernels.gpu.backend import GpuBackend
from instep_kernels.gpu.kernels import matmul
from instep_kernels.gpu.kernels.launch import redirected
from instep_kernels.reference.backend import ReferenceBackend
from instep_kernels.reference.ops import ReferenceOps


@pytest.mark.parametrize("name", CASES)
def test_exact_ops_match_the_reference_and_keep_their_bits(device, name):
    outcome = compare(CASES[name], GpuBackend(device, attention="triton"))
    assert outcome.passed, outcome


@pytest.mark.timeout(1800)
def test_real_shapes_match_the_reference_and_keep_their_bits(device):
    if device.type != "cuda":
        pytest.skip("takes hours under the interpreter; without a GPU these are only compiled")
    backend = GpuBackend(device, attention="triton")
    outcomes = {name: compare(case, backend) for name, case in LARGE_CASES.items()}
    assert {name: outcome for name, outcome in outcomes.items() if not outcome.passed} == {}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("matmul/bfloat16", {"map_values"}),
        ("matmul/float32", set()),
        ("matmul/Q4_0", {"map_values", "multiply_rows"}),
        (
            "attention/image",
            {"find_angles", "write_kv", "divide_work", "attend_pages"},
        ),
    ],
)
def test_fast_ops_match_the_reference(device, name, expected):
    started = set()

    def note(launch):
        started.add(launch.kernel.__name__)
        launch.start()

    case = replace(CASES[name], length=20, image=range(8, 12)) if CASES[name].image else CASES[name]
    with redirected(note):
        outcome = compare(case, GpuBackend(device, numerics="fast", attention="triton"))
    assert outcome.close, outcome
    assert started == expected


def test_segments_give_the_same_bits_in_one_program_as_in_several(device, monkeypatch):
    case, results, parts = dense.matmul("float16", (24,), 2048, 3, bias=True), [], []

    def note(launch):
        if launch.kernel is matmul.multiply_rows:
            parts.append(launch.grid[2])
        launch.start()

    for enough in (0, 1000):
        monkeypatch.setattr(matmul, "ENOUGH_PROGRAMS", enough)
        backend = GpuBackend(device)
        with redirected(note):
            results.append(
                CaseRunner(replace(case, coarse=False), backend, Weights(backend)).whole()[0]
            )
    assert parts == [1, 4]
    assert results[0].tobytes() == results[1].tobytes()


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("attention/window", {"window": 38}),
        ("attention/grouped", {"first_key": 1}),
    ],
)
def test_a_comparison_notices_one_key_too_many_or_too_few(name, change):
    class Wrong(ReferenceOps):
        def _stored(self, span, layer, positions):
            return super()._stored(span, CASES[name].layers[0], positions)

        def attend(self, queries, layer, scale, **options):
            return super().attend(queries, replace(layer, **change), scale).nan_to_num()

    backend = ReferenceBackend()
    assert compare(CASES[name], backend).close
    backend.compile = lambda forward, cache: lambda batch: forward(Wrong(batch, cache))
    assert not compare(CASES[name], backend).close


def test_a_comparison_notices_a_last_bit_that_follows_the_batch():
    class Unsteady(ReferenceOps):
        def rms_norm(self, x, *arguments):
            return super().rms_norm(x, *arguments) * (1 + 2**-23 * (len(x) == 1))

    backend = ReferenceBackend()
    assert compare(CASES["norms"], backend).passed
    backend.compile = lambda forward, cache: lambda batch: forward(Unsteady(batch, cache))
    outcome = compare(CASES["norms"], backend)
    assert outcome.close and not outcome.invariant
