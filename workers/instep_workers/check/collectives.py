"""One rank's part in the trial of a communicator: gather, capture, replay, hand on and abort."""

import threading

import torch
from torch._C import _distributed_c10d as dist

from instep_kernels.gpu.device import CudaGpu, Gpu
from instep_workers.check.case import require
from instep_workers.parallel.communicator import Communicator, reach_store
from instep_workers.parallel.rendezvous import LOOPBACK
from instep_workers.sharding.shard import Shard

_TIMEOUT_SECONDS = 120.0
_ABORT_AFTER_SECONDS = 0.5
_WIDTH = 512


def try_collectives(port: int, rank: int, size: int, on_gpu: bool) -> None:
    gpu = CudaGpu(torch.device("cuda", 0)) if on_gpu else Gpu()
    store = reach_store(LOOPBACK, port)

    def connect(name: str, shard: Shard) -> Communicator:
        own_store = dist.PrefixStore(name, store)
        return Communicator(
            own_store, shard, LOOPBACK, gpu, _TIMEOUT_SECONDS, lone_groups=size == 1
        )

    with gpu.working():
        # A process has both kinds of group at once in a layout such as 4 x 2.
        pipeline = connect("pipeline", Shard(stage=rank, stages=size))
        tensor = connect("tensor", Shard(tp_rank=rank, tp_size=size))
        tensor.try_links()
        pipeline.try_links()
        for rows, dtype in ((1, torch.float32), (512, torch.bfloat16)):
            _replay(tensor, gpu, rank, size, torch.zeros(rows, _WIDTH, dtype=dtype))
        gpu.release()
        _meet(store, "replayed", rank, size)
        if on_gpu and rank == 0:
            _abort_a_wait(tensor, gpu)
        _meet(store, "aborted", rank, size)
        tensor.close()
        pipeline.close()


def _replay(communicator: Communicator, gpu: Gpu, rank: int, size: int, x: torch.Tensor) -> None:
    """A replay must move what the buffer holds now, and not what it held at the capture."""
    x = x.to(gpu.device)
    gathered = communicator.all_gather(x)

    def work() -> None:
        gathered.copy_(communicator.all_gather(x))

    replay = gpu.recorder()(work)
    for turn in (1, 2):
        x.fill_(turn + 2 * rank)
        replay()
        expected = turn + 2 * torch.arange(size).view(-1, 1, 1)
        require((gathered.cpu() == expected).all(), f"a replayed gather of {len(x)} rows was wrong")


def _abort_a_wait(communicator: Communicator, gpu: Gpu) -> None:
    """No other rank joins this gather. If the abort does not end it, the case runs out of time."""
    communicator.all_gather(torch.zeros(1, _WIDTH, device=gpu.device))
    timer = threading.Timer(_ABORT_AFTER_SECONDS, communicator.abort)
    timer.start()
    torch.cuda.current_stream(gpu.device).synchronize()
    timer.join()


def _meet(store: dist.Store, name: str, rank: int, size: int) -> None:
    store.set(f"{name}/{rank}", "")
    store.wait([f"{name}/{other}" for other in range(size)])
