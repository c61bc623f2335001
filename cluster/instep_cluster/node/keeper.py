"""The process that keeps a Ray node: `python -m instep_cluster.node.keeper FOLDER`.

It reads a NodeConfig from standard input, and answers in lines of JSON: where the node is, and why
it could not start or go on. It ends when its input closes, which happens however its parent ends.
Then it kills every process under it and removes the folder.

This is the only module that uses Ray's private API, since no public call will do: `ray.init` and
`ray start` both run Ray's API server even with the dashboard and usage statistics off, and that
server asks cloud metadata addresses which cloud it is on.
"""

import contextlib
import ctypes
import json
import logging
import os
import shutil
import signal
import sys
import threading
import time
from functools import partial
from typing import Any, NoReturn

import psutil

from instep_cluster.config import LOOPBACK, NEVER_MS, NodeConfig, group_resource
from instep_cluster.node.addresses import RedisUrl, wait_for_head
from instep_cluster.process.machine import object_store_bytes, ray_folder
from instep_cluster.process.threads import in_background
from instep_core.errors import ConfigError, InstepError

HOME_SLOTS = 100_000
WATCH_SECONDS = 1.0
REGISTER_SECONDS = 3.0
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
    # The store holds prompts and their pages, which must not be left in files.
    "automatic_object_spilling_enabled": False,
    # There are no tasks, so an idle Python process would never be used.
    "num_workers_soft_limit": 0,
    # A server would drop the calls of a caller that is paused for 20 s, which then takes every
    # actor for dead. Lost nodes are found by the head's health checks.
    "grpc_keepalive_timeout_ms": NEVER_MS,
}

TOKEN_ADVICE = (
    "Set RAY_AUTH_TOKEN (or RAY_AUTH_TOKEN_PATH) to the same token on every node, "
    "with RAY_AUTH_MODE=token."
)


def start_node(folder: str, config: NodeConfig) -> Any:
    from ray._private.accelerators import get_all_accelerator_resource_names
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray.exceptions import AuthenticationError

    class NodeWithoutApiServer(Node):
        def start_api_server(self, **_: Any) -> None:
            pass

        def start_ray_processes(self) -> None:
            super().start_ray_processes()  # type: ignore[no-untyped-call]
            wait_until_registered(self)

    try:
        ensure_token_if_auth_enabled(create_token_if_missing=False)
    except AuthenticationError:
        raise ConfigError(f"Ray's token is missing. {TOKEN_ADVICE}") from None

    # Ray looks for each kind of accelerator that has no count, and asks a metadata server
    # about any TPU it finds.
    resources = dict.fromkeys(get_all_accelerator_resource_names() - {"GPU"}, 0.0)
    if config.home:
        resources[config.home] = HOME_SLOTS
    if config.group:
        resources[group_resource(config.group)] = config.cpus
    params = RayParams(
        num_cpus=config.cpus,
        num_gpus=config.gpus,
        resources=resources,
        object_store_memory=object_store_bytes(),
        temp_dir=folder,
        # By default these lie below the session's name, which another head may have made long.
        plasma_store_socket_name=f"{folder}/plasma",
        raylet_socket_name=f"{folder}/raylet",
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]  # See forward_logs.
        no_monitor=True,
        **(_join_params(config.head, config) if config.head else _head_params(config)),
    )
    try:
        return NodeWithoutApiServer(params, head=not config.head, shutdown_at_exit=False)
    except AuthenticationError:
        raise ConfigError(
            f"The Ray cluster at {config.head} did not accept this node's token. {TOKEN_ADVICE}"
        ) from None


def forward_logs(node: Any) -> None:
    """Sends the actors' output to their drivers. As Ray's own process, this would take 45 MiB."""
    from ray._private import log_monitor, ray_constants
    from ray._private.utils import publish_error_to_driver
    from ray._raylet import GcsClient  # type: ignore[attr-defined]

    # When the keeper dies, its last line of output is reported as the cause. So keep this quiet.
    logging.getLogger(log_monitor.__name__).disabled = True
    head = GcsClient(address=node.gcs_address)
    try:
        folder = node.get_logs_dir_path()
        monitor = log_monitor.LogMonitor(node.node_ip_address, folder, head, psutil.pid_exists)
        monitor.run()  # type: ignore[no-untyped-call]
    except Exception as error:
        message = f"Logs from {node.node_ip_address} are no longer forwarded: {error!r}"
        publish_error_to_driver(ray_constants.LOG_MONITOR_DIED_ERROR, message, head)


def wait_until_registered(node: Any) -> None:
    """Ray's own wait follows, and explains any failure, but it looks only once a second."""
    from ray import NodeID
    from ray.exceptions import RpcError

    deadline, ids = time.monotonic() + REGISTER_SECONDS, [NodeID.from_hex(node.node_id)]
    with contextlib.suppress(RpcError, TimeoutError):
        while time.monotonic() < deadline and not node.get_gcs_client().check_alive(ids, 1)[0]:
            time.sleep(0.02)


def _join_params(head: str, config: NodeConfig) -> dict[str, Any]:
    own_ip = wait_for_head(head, config.join_timeout)
    return {"gcs_address": head, "node_ip_address": config.ip or own_ip}


def _head_params(config: NodeConfig) -> dict[str, Any]:
    settings = {
        "node_ip_address": config.ip or LOOPBACK,
        "gcs_server_port": config.port,
        "session_name": "session",
        "_system_config": SYSTEM_CONFIG,
    }
    if config.redis:
        redis = RedisUrl.parse(config.redis)
        redis.check(config.join_timeout)
        settings |= {
            "redis_address": redis.address,
            "external_addresses": [redis.address],
            "redis_username": redis.username,
            "redis_password": redis.password,
        }
    return settings


def watch(node: Any) -> NoReturn:
    """Raises once the node is no part of the cluster. A head that is only away changes nothing."""
    from ray import NodeID
    from ray.exceptions import AuthenticationError, RpcError

    while True:
        time.sleep(WATCH_SECONDS)
        for name, _ in node.dead_processes():
            if name in ("raylet", "gcs_server"):
                raise InstepError(f"Ray's {name} on this machine ended.")
        if node.head:
            continue
        try:
            (known,) = node.get_gcs_client().check_alive([NodeID.from_hex(node.node_id)], 5)
        except AuthenticationError:
            # Ray answers so to a member of any other cluster, and by itself takes a minute to end.
            raise InstepError(
                "Ray's head was replaced by one that does not know this node."
            ) from None
        except (RpcError, TimeoutError):
            continue
        if not known:
            raise InstepError("Ray's head has given this node up, after losing touch with it.")


def kill_descendants() -> None:
    # Again and again, since a process may start another just before it dies.
    while processes := psutil.Process().children(recursive=True):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=1)


def leave(node: Any) -> None:
    """A raylet that is asked to end tells the head, which then need not wait for its silence."""
    for raylet in node.all_processes.get("raylet", ()):
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(raylet.process.pid)
            process.terminate()
            process.wait(2)


def exit_with_parent(main_thread: int) -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    signal.pthread_kill(main_thread, signal.SIGTERM)


def main(folder: str) -> NoReturn:
    if sys.platform == "linux":
        # Orphans become our children, so they can be found, and leave no zombies in a container.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # Whatever Ray's processes print must not pass for an answer, nor keep the pipe open.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    config = NodeConfig(**json.loads(sys.stdin.readline()))
    node = None
    try:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        threading.Thread(target=exit_with_parent, args=[threading.get_ident()], daemon=True).start()
        try:
            node = start_node(ray_folder(folder), config)
            print(json.dumps({"address": node.address, "ip": node.node_ip_address}), file=answers)
            in_background(partial(forward_logs, node))
            # On a thread, since a call to an absent head would hold up the signal's handler.
            in_background(partial(watch, node)).result()
        except Exception as error:
            print(json.dumps(_error_status(error)), file=answers)
        # The parent leaves Ray first: a driver whose node has gone may be ended without a word.
        threading.Event().wait()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if node and config.head:
            leave(node)
        kill_descendants()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)


def _error_status(error: Exception) -> dict[str, object]:
    ours = isinstance(error, InstepError)
    message = str(error) if ours else f"Ray failed: {' '.join(str(error).split())}"
    return {"error": message, "settings": isinstance(error, ConfigError)}


if __name__ == "__main__":
    main(sys.argv[1])
