"""The process that keeps a private Ray node: `python -m instep_cluster.node FOLDER SLOTS`.

It prints the node's address and waits for its standard input to close, which happens however its
parent ends. Then it kills every process under it and removes the folder.

This is the only module that uses Ray's private API. `ray.init` and `ray start` both run Ray's API
server even with the dashboard and usage statistics off, and that server asks cloud metadata
addresses which cloud it is on.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import sys
import threading
from typing import Any

import psutil

LOOPBACK = "127.0.0.1"
# Messages travel inside calls. Only those past 100 kB pass through the store, and briefly.
OBJECT_STORE_BYTES = 128 * 2**20
PR_SET_CHILD_SUBREAPER = 36

SYSTEM_CONFIG: dict[str, Any] = {
    # Ray's default of 15 would give the cores to any other program first.
    "worker_niceness": 0,
    # A worker fills free memory with its cache on purpose; Ray would kill it for that.
    "memory_monitor_refresh_ms": 0,
    # Nobody reads Ray's own metrics and task events, and each costs time on every call.
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
    "event_stats": False,
    # There are no tasks, so an idle Python process would never be used.
    "num_workers_soft_limit": 0,
}


def start_node(folder: str, slots: int) -> str:
    """Starts Ray with room for `slots` actors, and returns its address."""
    from ray._private.accelerators import get_all_accelerator_resource_names
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._private.resource_isolation_config import ResourceIsolationConfig

    class NodeWithoutApiServer(Node):
        def start_api_server(self, **_: Any) -> None:
            pass

    # Ray looks for each kind of accelerator that has no count, and asks a metadata server
    # about any TPU it finds.
    no_accelerators = dict.fromkeys(get_all_accelerator_resource_names() - {"GPU"}, 0.0)
    params = RayParams(
        node_ip_address=LOOPBACK,
        num_cpus=slots,
        num_gpus=0,
        resources=no_accelerators,
        object_store_memory=OBJECT_STORE_BYTES,
        temp_dir=folder,
        session_name="session",
        include_dashboard=False,
        no_monitor=True,
        resource_isolation_config=ResourceIsolationConfig(),
        _system_config=SYSTEM_CONFIG,
    )
    return str(NodeWithoutApiServer(params, head=True, shutdown_at_exit=False).address)


def kill_descendants() -> None:
    # Again and again, since a process may start another just before it dies.
    while processes := psutil.Process().children(recursive=True):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=1)


def exit_with_parent(main_thread: int) -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    signal.pthread_kill(main_thread, signal.SIGTERM)


def main(folder: str, slots: int) -> None:
    if sys.platform == "linux":
        # Orphans become our children, so they can be found, and leave no zombies in a container.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        threading.Thread(target=exit_with_parent, args=[threading.get_ident()], daemon=True).start()
        print(start_node(folder, slots), flush=True)
        threading.Event().wait()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        kill_descendants()
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
