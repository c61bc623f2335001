"""Ranks that overlap their steps and run out of memory, under the interpreter and gloo."""

import os
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest
import torch

from instep_core.config import EngineConfig
from instep_core.errors import DeviceFullError
from instep_kernels.gpu.backend import GpuBackend
from instep_kernels.gpu.kernels.launch import redirected
from instep_workers.check.driver import SAMPLED
from instep_workers.check.models.text import save_model
from instep_workers.kv_cache.layout import kv_dtype_for, plan_layout
from instep_workers.kv_cache.profile_run import ProfileRun
from instep_workers.loading.load import load_model
from instep_workers.parallel.communicator import Communicator
from instep_workers.parallel.lockstep import GpuLockstep
from instep_workers.sharding.ranks import Ranks
from instep_workers.sharding.shard import Shard
from tests.support.gpus import blind_backend, no_kernels
from tests.support.ranks import PIPELINE, TENSOR, Groups

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="NCCL needs a GPU for each rank")

_SMALL = {"cache_tokens": 64, "max_context": 16, "step_tokens": 4, "max_running": 2}
_TINY = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 32,
}
_PROMPTS, _SAMPLING = ([7, 8], [9, 10]), replace(SAMPLED, max_tokens=2, top_p=1.0, logprobs=0)


class TightBackend(GpuBackend):
    """Its first steps run out of memory, each after so many launches. Start-up runs no kernel."""

    def __init__(self, leader_pid, leader_fails=(), follower_fails=()):
        super().__init__(torch.device("cpu"))
        self.fails = list(leader_fails if os.getpid() == leader_pid else follower_fails)

    def compile(self, forward, cache=None):
        def tight(ops):
            serving = bool(ops.step.tokens.any())
            left = self.fails.pop(0) if serving and self.fails else None

            def start(launch):
                nonlocal left
                if left == 0:
                    raise torch.OutOfMemoryError("CUDA out of memory")
                left = left and left - 1
                if serving:
                    launch.start()

            with redirected(start):
                return forward(ops)

        return super().compile(tight, cache)


@pytest.fixture(scope="module")
def answer(tmp_path_factory):
    model = save_model(tmp_path_factory.mktemp("llama"), "llama", **_TINY)

    def answer(layout, **fails):
        """The bits, the preemptions, and how many steps were running after each commit."""
        backend = partial(TightBackend, os.getpid(), **fails)
        driver, running = groups.engine(model, backend=backend, **_SMALL, **layout), []
        jobs = [driver.submit(prompt, _SAMPLING) for prompt in _PROMPTS]
        while driver.engine.busy:
            driver.step()
            running.append(len(driver.engine.in_flight))
        preemptions = driver.engine.load().preemptions_total
        assert groups.close_engines() == []
        return [driver.answers[job].bits for job in jobs], preemptions, running

    with closing(Groups()) as groups:
        yield answer


@pytest.fixture(scope="module")
def expected(answer):
    return answer({})[0]


def test_tensor_parallel_steps_overlap(answer, expected):
    assert answer(TENSOR) == (expected, 0, [1, 0])


@pytest.mark.parametrize(
    ("layout", "fails"),
    [
        # A step, the one started behind it, and the first again, which both ranks fail.
        (TENSOR, {"follower_fails": [13, None, 0], "leader_fails": [None, None, 9]}),
        (PIPELINE, {"follower_fails": [3, 0]}),
    ],
    ids=["tensor", "pipeline"],
)
def test_a_rank_that_runs_out_of_memory_preempts(answer, expected, layout, fails):
    assert answer(layout, **fails)[:2] == (expected, 1)


class DeafCommunicator(Communicator):
    """Lists its transfers, and makes none."""

    def __init__(self, shard, gpu):
        super().__init__(None, Shard(), "", gpu, 1.0)
        self._shard, self.transfers = shard, []

    def _gather(self, gathered, x):
        self.transfers.append((gathered.dtype, gathered.numel()))


def full_after(launches):
    left = iter(range(launches))

    def start(_):
        if next(left, None) is None:
            raise torch.OutOfMemoryError("CUDA out of memory")

    return redirected(start)


@pytest.mark.parametrize("family", ["qwen3_moe", "nemotron_h", "qwen3_5", "gemma4"])
def test_a_step_that_fails_anywhere_makes_the_transfers_of_a_whole_one(tmp_path, family):
    config = EngineConfig(model=str(save_model(tmp_path, family)), **TENSOR)
    backend, ranks, shard = blind_backend(), Ranks(), Shard.of(config, 1)
    communicator = DeafCommunicator(shard, backend.gpu)
    ranks.shard = replace(shard, tp_group=communicator)
    with no_kernels():
        loaded = load_model(config, backend, ranks)
        layout = plan_layout(loaded.cache_layers, kv_dtype_for(config))
        run = ProfileRun(forward=loaded.model.forward, layout=layout, rows=600, outputs=3)
        program = backend.compile(run.forward, run.scratch_cache(backend))
        watched = GpuLockstep(backend, communicator, shard).watch(program, run)
    # Padded to a graph's shape, and too large for one.
    for batch in (run.batch(1, 20), run.batch(1, 600)):
        communicator.transfers = whole = []
        with no_kernels() as launches:
            watched(batch)
        for fails_at in (0, len(launches) // 2, len(launches) - 1):
            communicator.transfers = []
            with full_after(fails_at), pytest.raises(DeviceFullError):
                watched(batch)
            assert communicator.transfers == whole != []
