"""Ranks that overlap their steps and run out of memory, under the interpreter and gloo."""

import gc
import os
import weakref
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest
import torch

from instep_core.checkpoint.model_outline import model_outline
from instep_core.config import EngineConfig
from instep_core.errors import DeviceFullError
from instep_kernels.gpu import program as gpu_program
from instep_kernels.gpu.backend import GpuBackend
from instep_kernels.gpu.kernels.launch import redirected
from instep_workers.check.driver import SAMPLED
from instep_workers.check.models.text import save_model
from instep_workers.kv_cache.layout import kv_dtype_for, plan_layout
from instep_workers.kv_cache.profile_run import ProfileRun, profiled_outputs
from instep_workers.loading.load import load_model
from instep_workers.models.registry import check_supported
from instep_workers.parallel.communicator import Communicator
from instep_workers.parallel.lockstep import GpuLockstep
from instep_workers.planning.gpus import GPUS
from instep_workers.planning.planner import Planner
from instep_workers.sharding.ranks import Ranks
from instep_workers.sharding.shard import Shard
from instep_workers.startup.memory_profile import cache_room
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


def refuse_capture(work):
    raise torch.OutOfMemoryError("CUDA out of memory")


class TightBackend(GpuBackend):
    """Its first steps run out of memory, each after so many launches. Start-up runs no kernel."""

    def __init__(self, leader_pid, leader_fails=(), follower_fails=(), follower_captures=True):
        super().__init__(torch.device("cpu"))
        self.fails = list(leader_fails if os.getpid() == leader_pid else follower_fails)
        if not follower_captures and os.getpid() != leader_pid:
            self.gpu.recorder = lambda: refuse_capture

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
        # A step, the one started behind it, and the first again, which both ranks fail. The
        # leader would end the worker if it had kept the graphs that the follower has not.
        (
            TENSOR,
            {
                "follower_fails": [13, None, 0],
                "leader_fails": [None, None, 9],
                "follower_captures": False,
            },
        ),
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

    def all_agree(self, yes):
        return yes


def full_after(launches):
    left = iter(range(launches))

    def start(_):
        if next(left, None) is None:
            raise torch.OutOfMemoryError("CUDA out of memory")

    return redirected(start)


def deaf_rank(config, **sizes):
    """A second rank's back end, communicator and lockstep, and its model's profile run."""
    backend, ranks, shard = blind_backend(), Ranks(), Shard.of(config, 1)
    communicator = DeafCommunicator(shard, backend.gpu)
    ranks.shard = replace(shard, tp_group=communicator)
    with no_kernels():
        loaded = load_model(config, backend, ranks)
    layout = plan_layout(loaded.cache_layers, kv_dtype_for(config, on_gpu=True))
    run = ProfileRun(forward=loaded.model.forward, layout=layout, **sizes)
    return backend, communicator, GpuLockstep(backend, communicator, shard), run


def watched_rank(model):
    config = EngineConfig(model=str(model), **TENSOR)
    backend, communicator, lockstep, run = deaf_rank(config, rows=600, outputs=3)
    with no_kernels():
        lockstep.rehearse(run)
        program = backend.compile(run.forward, run.scratch_cache(backend))
        watched = lockstep.watch(program, run)
        program.capture_common(run.batch(1, 1), rows=1, outputs=1, pages=1)
    return backend.gpu, communicator, watched, run


@pytest.mark.parametrize("family", ["qwen3_moe", "nemotron_h", "qwen3_5", "gemma4"])
def test_a_step_that_fails_anywhere_makes_the_transfers_of_a_whole_one(tmp_path, family):
    _, communicator, watched, run = watched_rank(save_model(tmp_path, family))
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


def test_ranks_keep_the_graphs_of_start_up_and_capture_no_others(tmp_path):
    gpu, _, watched, run = watched_rank(save_model(tmp_path, "llama", **_TINY))
    one = run.batch(1, 1)
    pages = one.pages.repeat(gpu_program.FIRST_BUFFER_BYTES // 4)
    too_long = replace(one, pages=pages, page_starts=one.page_starts * len(pages))
    with no_kernels():
        for batch in [one, *[run.batch(1, 20)] * 3, too_long, one]:
            watched(batch)
    assert (gpu.captures, gpu.replays) == (1, 2)


def test_a_rank_that_fails_in_a_replayed_step_sends_nothing_more(tmp_path):
    _, communicator, watched, run = watched_rank(save_model(tmp_path, "llama", **_TINY))
    communicator.transfers = []
    with full_after(0), pytest.raises(RuntimeError, match="the other ranks replay"):
        watched(run.batch(1, 1))
    assert communicator.transfers == []


def test_the_spare_buffer_is_not_given_to_the_cache_and_a_plan_counts_it(tmp_path):
    model = save_model(tmp_path, "llama", **_TINY | {"vocab_size": 4096})
    config = EngineConfig(model=str(model), step_tokens=2, gpu_memory_fraction=1, **TENSOR)
    backend, _, lockstep, run = deaf_rank(config, rows=2, outputs=profiled_outputs(config))
    reserve, reserved = backend.reserve, weakref.WeakValueDictionary()

    def tracked(*shape):
        tensor = reserve(*shape)
        reserved[id(tensor)] = tensor
        return tensor

    def memory():
        gc.collect()
        return 2**30 - sum(tensor.nbytes for tensor in reserved.values()), 2**30

    backend.reserve, backend.gpu.memory = tracked, memory
    with no_kernels():
        room = cache_room(backend, config, [run], None, lockstep)
    with model_outline(config.model, None, check_supported) as files:
        plan = Planner(files, config, GPUS["h100"]).plan(2)
    assert 2**30 - room == plan.spare_bytes == 2 * 4096 * 4
