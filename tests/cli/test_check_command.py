"""`instep check` passes on a sound machine, and finds faults."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from instep._cli import app
from instep_core.config import EngineConfig
from instep_core.errors import ConfigError, DeviceFaultError
from instep_kernels.cpu.backend import CpuBackend
from instep_workers.check import exactness, kernels, speed
from instep_workers.check.report import CheckError, CheckReport
from instep_workers.hardware import devices, host

ROOT = Path(__file__).parents[2]
without_gpu = pytest.mark.skipif(devices.gpu_count() > 0, reason="this machine has a GPU")


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setenv("TQDM_DISABLE", "1")
    # The reference's small ops crawl when torch's threads wait for a busy core.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


class Nudged(CpuBackend):
    def __init__(self, nudge):
        super().__init__(1)
        self._nudge = nudge

    def compile(self, forward, cache=None):
        program = super().compile(forward, cache)
        return lambda batch: [self._nudge(rows, batch) for rows in program(batch)]


def by_batch(rows, batch):
    return rows * (1 + 2**-22 * (len(batch.spans) > 1))


def check(*arguments):
    return CliRunner().invoke(app, ["check", "--device", "cpu", *arguments])


def test_the_kernels_pass():
    result = check("--only", "kernels")
    assert result.exit_code == 0, result.output
    passed = re.findall(r"^ok +(\S+)", result.output, re.MULTILINE)
    assert {"attention/window:", "experts/fused:", "sampling"} <= set(passed)
    assert result.output.endswith(f"All {len(passed)} checks passed.\n")


def test_a_fault_in_the_last_bit_fails_the_command(monkeypatch):
    monkeypatch.setattr(kernels, "CASES", {"attention/window": kernels.CASES["attention/window"]})
    monkeypatch.setattr(kernels, "SAMPLE_REQUESTS", {})
    monkeypatch.setattr(devices, "open_backend", lambda *_: Nudged(by_batch))
    result = check("--only", "kernels")
    assert result.exit_code == 1
    assert "FAILED  attention/window: its bits changed with the batch" in result.output


@pytest.mark.parametrize(
    ("run", "name", "nudge", "finding"),
    [
        (exactness.check_family, "nemotron_h", by_batch, "other bits in a batch"),
        (exactness.check_vision, "idefics3", lambda rows, _: rows * 1.3, "from the reference's"),
        (exactness.check_drafter, "eagle3-dense", by_batch, "other bits in a batch"),
    ],
    ids=["text", "images", "drafter"],
)
def test_whole_answers_pass_and_faults_in_them_are_found(tmp_path, run, name, nudge, finding):
    assert "bits" in run(CpuBackend(1), name, tmp_path / "sound")
    with pytest.raises(CheckError, match=finding):
        run(Nudged(nudge), name, tmp_path / "faulty")


def test_speed_is_measured_on_the_layers_that_fit(monkeypatch):
    narrow = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 512}
    # Room for four layers, and then plenty for the cache.
    free = iter([6.4e6])
    monkeypatch.setattr(host, "free_memory", lambda: next(free, 2**30))
    line = speed.measure_speed(CpuBackend(1), speed.LLAMA_8B | narrow)
    assert line.startswith("with only 3 of 32 layers")
    rates = re.findall(r"([\d.]+) tokens/s", line)
    assert len(rates) == 3 and all(float(rate) > 0 for rate in rates) and "GB/s" in line


def test_a_device_fault_ends_the_check(capsys):
    def fault():
        raise DeviceFaultError("The card failed")

    with pytest.raises(DeviceFaultError):
        CheckReport().check("a kernel", fault)
    assert capsys.readouterr().out == "FAILED  a kernel: DeviceFaultError: The card failed\n"


@without_gpu
def test_from_a_checkout_cuda_without_a_gpu_is_one_line():
    # Without site-packages, instep is not installed.
    result = subprocess.run(
        [sys.executable, "-S", "-m", "instep_workers.check", "--device", "cuda"],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": "core:kernels:workers"},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(
        r"instep: error: --device cuda needs an NVIDIA GPU, but .*\n", result.stderr
    )


@without_gpu
def test_auto_takes_the_cpu_where_no_attention_can_be_forced():
    assert devices.resolve_device("auto") == "cpu"
    with pytest.raises(ConfigError, match="--attention flash-attn needs a GPU"):
        devices.open_backend(EngineConfig(model="", attention="flash-attn"), 1)
