"""How a worker comes to split its model between the CPU and a GPU."""

from dataclasses import replace

import pytest

from instep_core.errors import ConfigError
from instep_workers.check.driver import GREEDY
from instep_workers.check.models.pairs import PAIRS
from instep_workers.check.models.text import random_prompt, save_model
from instep_workers.planning import planner
from tests.support.gpus import BlindGpu, blind_backend, no_kernels, start_on

MIB = 2**20


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Six layers of about 3 MiB."""
    folder = tmp_path_factory.mktemp("llama")
    return save_model(folder, "llama", num_hidden_layers=6, intermediate_size=4096)


@pytest.fixture(autouse=True)
def _small_allowance(monkeypatch):
    monkeypatch.setattr(planner, "_CUDA_BYTES", MIB)


def start(model, total=1024, free=None, **settings):
    gpu = BlindGpu(free=(free or total) * MIB, total=total * MIB)
    with no_kernels():
        return start_on(blind_backend(gpu), model, **{"step_tokens": 1, **settings})


def test_the_split_is_in_the_engine_id_and_the_flag_is_not(llama):
    ids = {n: start(llama, gpu_layers=n)[1].engine_id for n in (None, "auto", 6, 99, 2, 3)}
    assert ids[None] == ids["auto"] == ids[6] == ids[99]
    assert len({ids[None], ids[2], ids[3]}) == 3


def test_a_model_too_large_is_split_by_the_total_memory_and_that_is_logged(llama, caplog):
    _, info = start(llama, total=16)
    [record] = [record for record in caplog.records if "does not fit" in record.message]
    count = record.args[1]
    assert record.levelname == "WARNING" and f"(--gpu-layers {count})" in record.message
    assert 0 < count < 6 and info.kernels.startswith("cpu/") and "cuda/" in info.kernels
    assert start(llama, gpu_layers=count)[1].engine_id == info.engine_id
    assert start(llama, total=16, free=15)[1].engine_id == info.engine_id
    assert start(llama, total=20)[1].engine_id != info.engine_id
    # Another process's memory is no reason for other answers.
    with pytest.raises(ConfigError, match=f"With --gpu-layers {count}, .* lower --gpu-layers"):
        start(llama, total=16, free=3)


def test_a_model_that_fits_in_no_split_is_refused(llama):
    with pytest.raises(ConfigError, match=r"^The weights of .* need .* on each GPU"):
        start(llama, total=3)


@pytest.mark.parametrize("pair", ["eagle3-dense", "mtp-hybrid"])
def test_the_gpus_side_replays_graphs_and_is_fed_no_token(tmp_path, pair):
    target, draft = PAIRS[pair](tmp_path)
    driver, _ = start(target, gpu_layers=1, draft=str(draft), draft_tokens=2, step_tokens=8)
    runner = driver.engine.runner
    gpu = runner._backend.gpu
    captures, replays = gpu.captures, gpu.replays
    with no_kernels():
        answer = driver.generate(random_prompt(4), replace(GREEDY, max_tokens=5))
    assert answer.accepted and not runner.feeds_sampled
    assert gpu.replays - replays > driver.engine.load().steps_total
    assert gpu.captures == captures
