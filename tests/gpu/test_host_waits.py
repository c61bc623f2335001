"""Nothing in a step waits for the GPU, and the host plans the next step before it waits."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from instep_kernels.batch import Batch
from instep_workers.check.driver import GREEDY, SAMPLED
from instep_workers.check.models.families import FAMILIES
from instep_workers.check.models.pairs import PAIRS
from instep_workers.check.models.text import random_prompt, save_model
from tests.support.gpus import HostAccessError, blind_backend, no_kernels, start_on

PENALISED = replace(SAMPLED, max_tokens=5)


@pytest.fixture(autouse=True)
def launches():
    with no_kernels() as seen:
        yield seen


@pytest.mark.parametrize(
    ("family", "numerics"),
    [*((family, "exact") for family in FAMILIES), ("nemotron_h", "fast")],
)
def test_no_step_of_any_architecture_waits(tmp_path, launches, family, numerics):
    backend = blind_backend(numerics=numerics)
    driver, _ = start_on(backend, save_model(tmp_path, family), max_running=1, step_tokens=4)
    replays = backend.gpu.replays
    answer = driver.generate(random_prompt(4), replace(SAMPLED, max_tokens=4))
    assert (answer.error, answer.tokens) == (None, [5] * 4)
    assert launches and backend.gpu.replays > replays


@pytest.mark.parametrize("pair", ["eagle3-dense", "mtp-hybrid", "assistant-vision", "model-dense"])
def test_drafts_and_their_checks_run_as_graphs_that_never_wait(tmp_path, pair):
    target, draft = PAIRS[pair](tmp_path)
    backend = blind_backend()
    driver, _ = start_on(backend, target, draft=str(draft), draft_tokens=3, max_running=1)
    answer = driver.generate(random_prompt(4), replace(GREEDY, max_tokens=9))
    driver.submit(random_prompt(4, seed=1), replace(GREEDY, max_tokens=9))
    driver.step()
    backend.gpu.events.clear()
    replays = backend.gpu.replays
    driver.step()
    assert answer.error is None and answer.accepted >= 3
    assert driver.engine.load().drafter_failures_total == 0
    # Three guesses and one check, each with one copy to the host.
    assert backend.gpu.replays - replays == backend.gpu.events.count("fetch") == 4


def test_a_step_has_one_copy_and_starts_before_the_last_is_awaited(tmp_path):
    backend = blind_backend()
    driver, _ = start_on(backend, save_model(tmp_path, "llama"))
    backend.gpu.events.clear()
    answers = driver.generate_all([random_prompt(3), random_prompt(4, seed=1)], PENALISED)
    assert [answer.tokens for answer in answers] == [[5] * 5] * 2
    assert backend.gpu.events == ["step", "fetch", *["step", "wait", "fetch"] * 4, "wait"]


SYNCHRONISING = {
    "item": lambda x: x * x.sum().item(),
    "branch": lambda x: x if x.sum() > 0 else -x,
    "tolist": lambda x: x * len(x.tolist()),
    "cpu": lambda x: x.cpu(),
    "mask": lambda x: x[x[:, 0] > 0],
    "nonzero": lambda x: x.nonzero(),
    "constant": lambda x: x * torch.tensor([2.0], device=x.device),
    "upload": lambda x: x * torch.from_numpy(np.ones(1, np.float32)).to(x.device),
}


def run_twice(transfer):
    program = blind_backend().compile(lambda ops: [ops.communicate(ops.input(0, 4), 4, transfer)])
    one = np.zeros(1, np.int32)
    batch = Batch(
        tokens=one,
        positions=one,
        span_starts=np.array([0, 1], np.int32),
        inputs=(np.ones((1, 4), np.float32),),
    )
    return [program(batch)[0].shape for _ in range(2)]


@pytest.mark.parametrize("name", SYNCHRONISING)
def test_these_tests_would_find_a_wait(name):
    assert run_twice(lambda x: x * 2) == [(1, 4)] * 2
    with pytest.raises((HostAccessError, RuntimeError), match=r"(?i)meta|host|data-(in)?dependent"):
        run_twice(SYNCHRONISING[name])
