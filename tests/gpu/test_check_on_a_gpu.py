"""The parts of `instep check` that only a GPU reaches."""

import pytest
import torch

from instep_kernels.comparisons import CASES
from instep_kernels.gpu.backend import GpuBackend
from instep_kernels.gpu.device import Gpu
from instep_workers.check import kernels, packages
from instep_workers.check.report import CheckError
from instep_workers.check.run import run_check
from instep_workers.hardware import devices


@pytest.mark.filterwarnings("ignore")  # flash-attn's compiler has dozens.
def test_wide_cases_fast_kernels_and_packages_are_checked(monkeypatch, capsys):
    """The real packages refuse the stand-in's tensors, as a broken installation would."""

    def open_backend(config, threads):
        backend = GpuBackend(torch.device("cpu"), numerics=config.numerics)
        backend.gpu.capability = (10, 0)
        return backend

    monkeypatch.setenv("TQDM_DISABLE", "1")
    monkeypatch.setattr(devices, "open_backend", open_backend)
    monkeypatch.setattr(kernels, "CASES", {})
    monkeypatch.setattr(kernels, "SAMPLE_REQUESTS", {})
    monkeypatch.setattr(kernels, "LARGE_CASES", {"wide": CASES["selection"]})
    assert not run_check("cuda", "kernels")
    printed = capsys.readouterr().out
    for line in (
        "ok      wide: ",
        "ok      wide (fast): ",
        "FAILED  flash-attn (paged) for layers with 32/8 heads of 128: its start-up check raised",
        "xformers (encoder) is not used, since its float32 kernel ends",
    ):
        assert line in printed


@pytest.mark.parametrize(("replays", "failed"), [(0, 0), (7, 1)])
def test_graphs_must_have_been_captured_and_replayed(replays, failed):
    gpu = Gpu()
    gpu.replays = 7
    assert packages.check_graphs(gpu).startswith("7 ")
    gpu.replays, gpu.failed_captures = replays, failed
    with pytest.raises(CheckError):
        packages.check_graphs(gpu)
