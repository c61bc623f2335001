"""Sets NCCL up. Its variables are read once in a process, when the first group connects."""

import os
from datetime import timedelta
from typing import Any

from torch._C import _distributed_c10d as dist

from instep_workers.parallel.rendezvous import LOOPBACK


def nccl_group(store: dist.Store, rank: int, size: int, host: str, timeout: timedelta) -> Any:
    if interface := _interface_of(host):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    # Registering a graph's buffers needs all ranks to capture at once, and one may fail to.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    # Through NVLink SHARP, a gather can come back in the order of the GPUs and not of the ranks
    # (NVIDIA/nccl#1906). Ray gives ranks their GPUs in any order, so this overrides the user.
    os.environ["NCCL_NVLS_ENABLE"] = "0"
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return dist.ProcessGroupNCCL(store, rank, size, options)


def _interface_of(host: str) -> str | None:
    if host == LOOPBACK:
        return "lo"
    import psutil  # A bare GPU host does not have it.

    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if host in (a.address for a in own)), None)
