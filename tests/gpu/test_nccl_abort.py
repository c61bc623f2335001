"""NCCL's abort returns only when the graphs that captured its transfers are gone."""

import threading

import torch

from instep_core.config import EngineConfig
from instep_kernels.gpu.device import Gpu
from instep_workers.parallel import communicator
from instep_workers.sharding.shard import Shard


class GpuWithGraphs(Gpu):
    device = torch.device("cuda", 0)

    def __init__(self):
        self.destroyed = threading.Event()

    def destroy_graphs(self):
        self.destroyed.set()


def test_both_groups_abort_at_once_and_closing_lets_them_end(monkeypatch):
    gpu, begun, ended = GpuWithGraphs(), threading.Semaphore(0), []

    class Group:
        def abort(self):
            begun.release()
            ended.append(gpu.destroyed.wait(30))

    monkeypatch.setattr(communicator, "nccl_group", lambda *_: Group())
    shard = Shard.of(EngineConfig(model="", tensor_parallel=2, pipeline_parallel=2), 0)
    ranks = communicator.Communicator(torch.distributed.HashStore(), shard, "127.0.0.1", gpu, 60)
    ranks.abort()
    assert begun.acquire(timeout=30) and begun.acquire(timeout=30)
    # Another thread may still be replaying a graph.
    assert ended == [] and not gpu.destroyed.is_set()
    ranks.close()
    assert ended == [True, True]
