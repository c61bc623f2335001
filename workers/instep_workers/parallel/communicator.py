"""Moves activations between ranks, with gloo on CPUs and NCCL on GPUs.

The groups are made directly, not as torch's default one, so a process can hold several workers.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._C import _distributed_c10d as dist

from instep_core.errors import DeviceFaultError
from instep_kernels.gpu.device import Gpu
from instep_workers.parallel.nccl import nccl_group
from instep_workers.parallel.rendezvous import listen_on
from instep_workers.sharding.shard import Shard, TensorParallelGroup

# Every rank has just answered when they connect.
_CONNECT_TIMEOUT = timedelta(seconds=60)
_ABORT_SECONDS = 10
# NCCL chooses its algorithm by a message's size: these are like a decode step's and a prompt's.
_TRIAL_ROWS = (1, 1024)
_TRIAL_WIDTH = 1024


class Gather(NamedTuple):
    """What each rank gives to one all-gather."""

    dtype: torch.dtype
    elements: int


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
        self,
        store: dist.Store,
        shard: Shard,
        host: str,
        gpu: Gpu,
        timeout: float,
        *,
        lone_groups: bool = False,
    ) -> None:
        """With `lone_groups` even a group of one rank is made, so that one GPU can try NCCL."""
        self._shard, self._gpu, self._device = shard, gpu, gpu.device
        self._log: list[Gather] | None = None
        self._aborting = threading.Lock()
        self._aborts: list[threading.Thread] = []
        self._timeout = timedelta(seconds=timeout)

        def group(name: str, rank: int, size: int) -> Any:
            if size == 1 and not lone_groups:
                return None
            own_store = dist.PrefixStore(name, store)
            if self._device.type == "cuda":
                return nccl_group(own_store, rank, size, host, self._timeout)
            return gloo_group(own_store, rank, size, host)

        self._tp_group = group(f"stage{shard.stage}", shard.tp_rank, shard.tp_size)
        self._pp_group = group(f"pipeline{shard.tp_rank}", shard.stage, shard.stages)

    def try_links(self) -> None:
        """Sends known values over every link, and raises if others arrive. All ranks call it.

        NCCL allocates a link's buffers at its first use, which must precede the cache's sizing.
        """
        shard = self._shard

        def marked(rows: int, mark: int) -> Tensor:
            return torch.from_numpy(np.full((rows, _TRIAL_WIDTH), mark, np.float32))

        def expect(x: Tensor, mark: int, what: str) -> None:
            if not (x.cpu().numpy() == mark).all():
                raise DeviceFaultError(
                    f"A trial transfer of {x.nbytes} bytes gave other values in place of {what}. "
                    "Run `instep check --only ranks`, and look for NCCL_ variables that are set."
                )

        # Ranks finish connecting at different times, which a step's timeout does not allow for.
        step_timeout, self._timeout = self._timeout, _CONNECT_TIMEOUT
        with self._gpu.working():
            for rows in _TRIAL_ROWS:
                if self._tp_group is not None:
                    gathered = self.all_gather(marked(rows, shard.tp_rank + 1).to(self._device))
                    for rank, theirs in enumerate(gathered):
                        expect(theirs, rank + 1, f"tensor-parallel rank {rank}'s")
                if not shard.first:
                    received = self.receive_from_previous_stage(rows, _TRIAL_WIDTH)
                    expect(received, shard.stage, "the previous stage's")
                if not shard.last:
                    self.send_to_next_stage(marked(rows, shard.stage + 1).to(self._device))
        self._timeout = step_timeout

    def all_gather(self, x: Tensor) -> Tensor:
        gathered = x.new_empty(self._shard.tp_size, *x.shape)
        if x.numel():
            self._gather(gathered, x)
            if self._log is not None and not self._gpu.capturing:
                self._log.append(Gather(x.dtype, x.numel()))
        return gathered

    def gather_in_place(self, gathered: Tensor) -> None:
        """Allocates nothing: this rank's part is in its place in [rank, row, column] already."""
        self._gather(gathered, gathered[self._shard.tp_rank])

    def all_agree(self, yes: bool) -> bool:
        """Whether every rank of the stage says yes. The host waits for the answer."""
        own = torch.full((1, 1), int(yes), dtype=torch.int32, device=self._device)
        return bool(self.all_gather(own).cpu().numpy().all())

    @contextmanager
    def logging(self) -> Iterator[list[Gather]]:
        """Lists the calls of `all_gather` that start a transfer."""
        self._log = []
        try:
            yield self._log
        finally:
            self._log = None

    def send_to_next_stage(self, x: Tensor) -> None:
        """The receiver is the rank with the same `tp_rank`."""
        self._wait(self._pp_group.send([x.contiguous()], self._shard.stage + 1, 0))

    def receive_from_previous_stage(
        self, rows: int, width: int, into: Tensor | None = None
    ) -> Tensor:
        x = (
            torch.empty(rows, width, dtype=torch.float32, device=self._device)
            if into is None
            else into
        )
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

    def _gather(self, gathered: Tensor, x: Tensor) -> None:
        """Fills [rank, row, column]. Every transfer within a stage passes through here."""
        if not x.is_cpu:
            self._wait(self._tp_group._allgather_base(gathered.flatten(0, 1), x.contiguous()))
            return
        # Gloo's own gather passes through a worker thread, and copies twice. Torch's copy would
        # wake threads of its own, which then spin on the kernels' cores.
        shard = self._shard
        own = gathered[shard.tp_rank]
        np.copyto(own.view(torch.uint8).numpy(), x.view(torch.uint8).numpy())
        others = [tp_rank for tp_rank in range(shard.tp_size) if tp_rank != shard.tp_rank]
        transfers = [self._tp_group.recv([gathered[tp_rank]], tp_rank, 0) for tp_rank in others]
        transfers += [self._tp_group.send([own], tp_rank, 0) for tp_rank in others]
        for transfer in transfers:
            self._wait(transfer)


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
