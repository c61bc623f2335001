"""Moves activations between ranks, with gloo on CPUs and NCCL on GPUs.

The groups are made directly, not as torch's default one, so a process can hold several workers.
"""

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C import _distributed_c10d as dist

from instep_kernels.gpu.device import Gpu
from instep_workers.parallel.rendezvous import listen_on
from instep_workers.sharding.shard import Shard, TensorParallelGroup

# Every rank has just answered when they connect.
_CONNECT_TIMEOUT = timedelta(seconds=60)
_ABORT_SECONDS = 10


def serve_store(host: str) -> dist.TCPStore:
    """The store through which ranks learn one another's ports. It listens on `host` alone."""
    listener = listen_on(host)
    return dist.TCPStore(
        host,
        listener.getsockname()[1],
        is_master=True,
        timeout=_CONNECT_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=False,
    )


def reach_store(host: str, port: int) -> dist.TCPStore:
    return dist.TCPStore(
        host, port, timeout=_CONNECT_TIMEOUT, wait_for_workers=False, use_libuv=False
    )


class Communicator(TensorParallelGroup):
    """One rank's tensor-parallel collectives and pipeline transfers."""

    def __init__(
        self, store: dist.Store, shard: Shard, host: str, gpu: Gpu, timeout: float
    ) -> None:
        self._shard, self._gpu, self._device = shard, gpu, gpu.device
        self._aborting = threading.Lock()
        self._aborts: list[threading.Thread] = []
        self._timeout = timedelta(seconds=timeout)

        def group(name: str, rank: int, size: int) -> Any:
            if size == 1:
                return None
            own_store = dist.PrefixStore(name, store)
            if self._device.type == "cuda":
                return nccl_group(own_store, rank, size, host, self._timeout)
            return gloo_group(own_store, rank, size, host)

        self._tp_group = group(f"stage{shard.stage}", shard.tp_rank, shard.tp_size)
        self._pp_group = group(f"pipeline{shard.tp_rank}", shard.stage, shard.stages)

    def all_reduce(self, x: Tensor) -> Tensor:
        # Gathers, then adds in rank order. NCCL's and gloo's own all-reduce order their sums by the
        # message's size, which would break batch invariance.
        gathered = self._gather(x)
        total, *others = _arrays(gathered)
        for other in others:
            total += other
        return gathered[0]

    def all_gather(self, widths: Sequence[int], x: Tensor) -> Tensor:
        padded, joined = x.new_empty(len(x), max(widths)), x.new_empty(len(x), sum(widths))
        _arrays(padded)[:, : x.shape[1]] = _arrays(x)
        first = 0
        for own, width in zip(_arrays(self._gather(padded)), widths, strict=True):
            _arrays(joined)[:, first : first + width] = own[:, :width]
            first += width
        return joined

    def send_to_next_stage(self, x: Tensor) -> None:
        """The receiver is the rank with the same `tp_rank`."""
        self._wait(self._pp_group.send([x.contiguous()], self._shard.stage + 1, 0))

    def receive_from_previous_stage(self, rows: int, width: int) -> Tensor:
        x = torch.empty(rows, width, dtype=torch.float32, device=self._device)
        self._wait(self._pp_group.recv([x], self._shard.stage - 1, 0))
        return x

    def abort(self) -> None:
        """From any thread. Unlike gloo, NCCL would wait for a dead rank until its timeout."""
        with self._aborting:
            if self._aborts or self._device.type != "cuda":
                return
            for group in (self._tp_group, self._pp_group):
                if group is not None:
                    # It ends the transfers at once, but returns only when every graph that
                    # captured one has been destroyed.
                    self._aborts.append(threading.Thread(target=group.abort, daemon=True))
                    self._aborts[-1].start()

    def close(self) -> None:
        """Closes the connections, and so fails whatever another rank waits for from this one."""
        self.abort()
        self._gpu.destroy_graphs()
        for thread in self._aborts:
            thread.join(_ABORT_SECONDS)
        self._tp_group = self._pp_group = None

    def _wait(self, transfer: dist.Work) -> None:
        if self._device.type == "cuda":
            transfer.wait()  # Only the stream waits. With a timeout, the host would too.
        else:
            transfer.wait(self._timeout)

    def _gather(self, x: Tensor) -> Tensor:
        """[rank, row, column]"""
        shard = self._shard
        gathered = x.new_empty(shard.tp_size, *x.shape)
        if not x.numel():
            return gathered
        if x.is_cuda:
            self._wait(self._tp_group._allgather_base(gathered.flatten(0, 1), x.contiguous()))
            return gathered
        # Gloo's own gather passes through a worker thread, and copies twice.
        np.copyto(gathered[shard.tp_rank].numpy(), x.numpy())
        others = [tp_rank for tp_rank in range(shard.tp_size) if tp_rank != shard.tp_rank]
        transfers = [self._tp_group.recv([gathered[tp_rank]], tp_rank, 0) for tp_rank in others]
        transfers += [
            self._tp_group.send([gathered[shard.tp_rank]], tp_rank, 0) for tp_rank in others
        ]
        for transfer in transfers:
            self._wait(transfer)
        return gathered


def _arrays(x: Tensor) -> Any:
    """On a CPU torch would wake threads of its own, which then spin on the kernels' cores."""
    return x.numpy() if x.is_cpu else x


def gloo_group(store: dist.Store, rank: int, size: int, host: str) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    with _new_threads_yield():
        # By default it takes whatever address the machine's name resolves to.
        options._devices = [gloo.create_device(hostname=host)]
    options._timeout, options._threads = _CONNECT_TIMEOUT, 1
    return gloo(store, rank, size, options)


@contextmanager
def _new_threads_yield() -> Iterator[None]:
    """Gloo's socket thread spins on a lock that a sender holds. If waking let it take the sender's
    core, it would spin there for a whole time slice, on every collective."""
    changed = False
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if sys.platform == "linux" and changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def nccl_group(store: dist.Store, rank: int, size: int, host: str, timeout: timedelta) -> Any:
    import psutil  # A bare GPU host does not have it.

    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == host for address in addresses):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    # Registering a graph's buffers needs all ranks to capture at once, and one may fail to.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return dist.ProcessGroupNCCL(store, rank, size, options)
