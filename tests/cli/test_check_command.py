"""`instep check` passes on a sound machine, and finds faults."""

import json
import math
import os
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from instep._cli import app
from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_kernels.comparisons import CASES, compare
from instep_kernels.cpu.backend import CpuBackend
from instep_workers.check import exactness, kernels, ranks, run, speed
from instep_workers.check.case import CheckError, Needs
from instep_workers.check.models.llama_8b import LLAMA_8B
from instep_workers.check.pool import Pool
from instep_workers.hardware import devices, host
from tests.support import check_cases

ROOT = Path(__file__).parents[2]
NARROW = LLAMA_8B | {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 512}
without_gpu = pytest.mark.skipif(devices.gpu_count() > 0, reason="this machine has a GPU")


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.chdir(tmp_path)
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


@pytest.fixture
def mock_cases(monkeypatch):
    monkeypatch.setattr(run, "survey", check_cases.survey)
    monkeypatch.setattr(run, "run_case", check_cases.run_case)


def test_the_kernels_pass():
    result = check("--only", "kernels", "--jobs", "1")
    assert result.exit_code == 0, result.output
    passed = re.findall(r"^ok +kernels/(\S+):", result.output, re.MULTILINE)
    assert {*CASES, "sampling/top-p"} <= set(passed)
    assert result.output.endswith(f"All {len(passed)} checks passed.\n")
    report = json.loads(Path("instep-check.json").read_text())
    assert report["passed"] and len(report["cases"]) == len(passed)
    assert report["machine"]["torch"] == torch.__version__


def test_it_goes_on_in_a_new_process_after_every_kind_of_failure(mock_cases):
    result = check("--only", "kernels", "--jobs", "1", "--report", "found.json")
    assert result.exit_code == 1
    for line in (
        "FAILED  kernels/fault: DeviceFaultError: The card failed\n",
        "FAILED  kernels/crash: its process ended (Killed)\n",
        "FAILED  kernels/bug: ZeroDivisionError: division by zero\n",
        "skipped kernels/absent: it needs a second card\n",
        "3 of 6 checks failed, and 1 could not run here: kernels/fault; ",
    ):
        assert line in result.output
    report = json.loads(Path("found.json").read_text())
    cases = {case["name"].removeprefix("kernels/"): case for case in report["cases"]}
    assert cases["first"]["text"] != cases["next"]["text"] == cases["last"]["text"]
    assert "check_cases.py" in cases["bug"]["traceback"] and not report["passed"]


def test_cases_can_be_listed_and_chosen(mock_cases):
    assert check("--list", "--only", "speed").output == "speed/timing\n"
    assert not Path("instep-check.json").exists()
    result = check("--case", "speed/*", "--case", "kernels/first")
    assert re.findall(r"^ok +(\S+):", result.output, re.M) == ["kernels/first", "speed/timing"]
    with pytest.raises(ConfigError, match=r"matches 'kernels/frist'\. Did you mean kernels/first"):
        run.run_check("cpu", None, ["kernels/frist"])


def test_only_a_report_that_was_asked_for_must_be_writable(mock_cases):
    Path("instep-check.json").mkdir()
    result = check("--case", "kernels/first")
    assert result.exit_code == 0 and "There is no report file" in result.output
    with pytest.raises(ConfigError, match="Cannot write missing/report"):
        run.run_check("cpu", report_path=Path("missing/report.json"))


def test_cases_run_side_by_side_unless_their_memory_forbids_it():
    with closing(Pool(60)) as pool:
        meeting = pool.run(check_cases.meet, {"a": Needs(2), "b": Needs(2)}, 2, 4)
        assert [outcome.status for outcome in meeting] == ["ok", "ok"]
        # The second is too large for the GPU, and gets its turn all the same.
        large = pool.run(check_cases.hold, {"a": Needs(3), "b": Needs(5)}, 2, 4)
        assert [outcome.status for outcome in large] == ["ok", "ok"]


def test_a_case_that_hangs_fails():
    with closing(Pool(0.2)) as pool:
        (outcome,) = pool.run(check_cases.hang, {"a": Needs()}, 1, math.inf)
    assert outcome.status == "failed" and "no answer in time" in outcome.text


def test_a_fault_in_the_last_bit_is_found():
    with pytest.raises(CheckError, match="its bits changed with the batch"):
        kernels.check_op(Nudged(by_batch), CASES["attention/window"])


def test_a_fault_in_one_tile_of_rows_is_found():
    case, sizes = CASES["matmul/bfloat16"], (1, 16, 24, 128, 129)
    assert "steps of 1 to 129 rows" in kernels.check_op(CpuBackend(1), case, sizes=sizes)
    faulty = Nudged(lambda rows, batch: rows * (1 + 2**-22 * (22 < len(batch.tokens) <= 128)))
    assert compare(case, faulty).passed
    with pytest.raises(CheckError, match="steps of 24, 128 rows gave other bits"):
        kernels.check_op(faulty, case, sizes=sizes)


@pytest.mark.parametrize("name", ["attention/window", "mamba2"])
def test_a_fault_at_high_addresses_is_found(name):
    def far_away(rows, batch):
        return rows * (1 + 2**-22 * bool(max(batch.pages.max(), batch.state_writes.max()) > 1000))

    assert "equal bits 8 GiB" in kernels.check_far_memory(CpuBackend(1), CASES[name])
    with pytest.raises(CheckError, match="its bits changed 8 GiB into the cache"):
        kernels.check_far_memory(Nudged(far_away), CASES[name])


def test_real_widths_pass_and_faults_in_them_are_found():
    assert "equal bits" in exactness.check_real_widths(CpuBackend(1), "Q4_K", NARROW, 64)
    with pytest.raises(CheckError, match="other bits"):
        exactness.check_real_widths(Nudged(by_batch), "BF16", NARROW, 64)


def test_collectives_pass_on_two_processes():
    assert ranks.check_collectives(CpuBackend(1)).startswith("2 ranks gathered in order")


@pytest.mark.parametrize(
    ("case", "name", "nudge", "finding"),
    [
        (exactness.check_family, "nemotron_h", by_batch, "other bits in a batch"),
        (exactness.check_vision, "idefics3", lambda rows, _: rows * 1.3, "from the reference's"),
        (exactness.check_drafter, "eagle3-dense", by_batch, "other bits in a batch"),
    ],
    ids=["text", "images", "drafter"],
)
def test_whole_answers_pass_and_faults_in_them_are_found(tmp_path, case, name, nudge, finding):
    assert "bits" in case(CpuBackend(1), name, tmp_path / "sound")
    with pytest.raises(CheckError, match=finding):
        case(Nudged(nudge), name, tmp_path / "faulty")


def test_speed_is_measured_on_the_layers_that_fit(monkeypatch):
    # Room for three layers, and then plenty for the cache.
    free = iter([6.4e6])
    monkeypatch.setattr(host, "free_memory", lambda: next(free, 2**30))
    lines = speed.measure_speed(CpuBackend(1), NARROW)
    assert lines.startswith("only 3 of 32 layers")
    rates = re.findall(r"([\d.]+) tokens/s", lines)
    assert len(rates) == 6 and all(float(rate) > 0 for rate in rates)
    assert "1 stream at 64 tokens, greedy" in lines and "8 streams at 2 tokens, top-p" in lines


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
