"""The parts of `instep check` that only a GPU reaches."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from instep_kernels.comparisons import CASES, LARGE_CASES
from instep_kernels.gpu.attention.library import UnusableError
from instep_kernels.gpu.attention.table import LibraryEntry
from instep_kernels.gpu.backend import GpuBackend
from instep_workers.check import catalogue, exactness, in_child, kernel_speed, kernels, packages
from instep_workers.check.case import CheckError, SkipError
from instep_workers.check.collectives import try_collectives
from instep_workers.hardware import devices
from instep_workers.parallel.communicator import serve_store
from tests.support.gpus import BlindGpu, blind_backend, no_kernels


@pytest.fixture
def run_case(monkeypatch):
    """Runs one of a GPU's cases as its child process would, on a stand-in."""

    def run(name, gpu=None, capability=None):
        def open_backend(config, threads):
            backend = blind_backend(gpu) if gpu else GpuBackend(torch.device("cpu"))
            backend.gpu.capability = capability
            return backend

        monkeypatch.setenv("TQDM_DISABLE", "1")
        monkeypatch.setattr(in_child, "_be_quiet", lambda: None)
        monkeypatch.setattr(devices, "open_backend", open_backend)
        return in_child.run_case("cuda", torch.get_num_threads(), name)

    return run


def test_a_gpu_gets_wide_cases_and_only_timings_run_alone():
    cases = catalogue.cases_for(gpu=True)
    for name in LARGE_CASES:
        assert cases[f"kernels/{name}"].numerics == "exact"
        assert cases[f"kernels/fast/{name}"].numerics == "fast"
    assert {"ranks/nccl", "kernels/high-addresses/attention", "speed/llama-8b/Q4_K"} < set(cases)
    assert all(case.needs.alone == name.startswith("speed/") for name, case in cases.items())


def test_a_broken_package_fails_and_an_unused_one_is_skipped(run_case, monkeypatch):
    class Broken:
        """It has no kernel to call."""

        def __init__(self, capability):
            if capability < (9, 0):
                raise UnusableError("it needs Hopper")

        def objection(self, spec):
            return "its heads are small" if spec.head_size < 128 else None

    monkeypatch.setattr(packages, "TABLE", {"paged": LibraryEntry("flash-attn", Broken, ())})
    name = "kernels/packages/flash-attn/paged/head-of-"
    with pytest.raises(CheckError, match="its start-up check raised"):
        run_case(f"{name}128", capability=(9, 0))
    with pytest.raises(SkipError, match="it is not used, since it needs Hopper"):
        run_case(f"{name}128", capability=(8, 0))
    with pytest.raises(SkipError, match="15/5 heads of 64, since its heads are small"):
        run_case(f"{name}64", capability=(9, 0))


def test_a_case_too_large_for_the_gpu_is_skipped(run_case):
    with pytest.raises(SkipError, match=r"it needs 9 GiB of the GPU, and 1\.0 are free"):
        run_case("kernels/high-addresses/mamba2", BlindGpu())


@pytest.mark.parametrize(("replays", "failed"), [(0, 0), (7, 1)])
def test_graphs_must_have_been_captured_and_replayed(run_case, replays, failed):
    gpu = BlindGpu()
    gpu.replays = 7
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(exactness, "_check_model", lambda *_: "equal bits")
        assert run_case("exactness/llama", gpu) == "equal bits; 7 steps were replays"
        gpu.replays, gpu.failed_captures = replays, failed
        with pytest.raises(CheckError):
            run_case("exactness/llama", gpu)


@pytest.mark.parametrize(
    "name", ["attention/float32", "stored-rows/bfloat16", "convolution/plain", "mamba2"]
)
def test_kernels_reach_pages_and_slots_beyond_32_bits(device, name):
    kernels.check_far_memory(GpuBackend(device), replace(CASES[name], length=6))


def test_a_timing_counts_the_launches_that_it_makes():
    calls, steps = 3, kernel_speed._UNTIMED + kernel_speed._TIMED
    backend = GpuBackend(torch.device("cpu"))
    with no_kernels() as launches:
        assert "1 rows: bfloat16" in kernel_speed.time_matmuls(backend, 256, [1], calls)
    started = Counter(launch.kernel.__name__ for launch in launches)
    assert started.most_common(1)[0][1] == 3 * calls * steps
    with no_kernels() as launches:
        assert "SDPA" in kernel_speed.time_attention(backend, [(1, 40), (20, 20)], calls)
    started = Counter(launch.kernel.__name__ for launch in launches)
    assert started["attend_pages"] == 2 * calls * steps
    assert "GB/s" in kernel_speed.time_copy(backend, 1024)


def test_one_rank_alone_goes_through_the_collectives(device):
    store = serve_store("127.0.0.1")
    try_collectives(store.port, 0, 1, device.type == "cuda")
    assert store.check(["aborted/0"])
