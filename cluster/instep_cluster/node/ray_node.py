"""This process's Ray node, kept by a child process so that nothing of it outlives this one."""

import atexit
import contextlib
import json
import logging
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from dataclasses import asdict
from types import TracebackType
from typing import NoReturn, Self

from instep_cluster.config import NEVER_MS, NodeConfig
from instep_cluster.process.machine import full_disks, ray_folder, temp_root
from instep_cluster.process.threads import in_background, off_loop
from instep_core.errors import ConfigError, InstepError

LEAVE_SECONDS = 5.0
# Moving a Redis's volume off a lost machine alone takes Kubernetes over ten minutes.
HEAD_AWAY_SECONDS = 86_400


class RayNode:
    """A context manager that starts a Ray node, and on exit waits until its processes are gone.

    Ray reads its environment as it is imported, so enter this first.
    """

    address: str
    """The head's, once started."""
    ip: str

    def __init__(self, config: NodeConfig, *, private: bool = False) -> None:
        """Nothing else can find or join a private node."""
        self._config = config
        self._private = private
        self._driving = False

    def __enter__(self) -> Self:
        _set_environment(self._private)
        try:
            self._folder = tempfile.mkdtemp(prefix="instep-", dir=temp_root())
            self._errors = tempfile.TemporaryFile()
        except OSError as error:
            raise InstepError(
                full_disks() or f"Cannot make a folder in {temp_root()}: {error.strerror}."
            ) from None
        self._keeper = subprocess.Popen(
            [sys.executable, "-P", "-m", "instep_cluster.node.keeper", self._folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            # With no buffer there is no lock, which a waiting reader would hold at the exit.
            bufsize=0,
            # Out of reach of a signal to our process group, which must drain and not kill.
            start_new_session=True,
        )
        assert self._keeper.stdin is not None
        self._keeper.stdin.write(json.dumps(asdict(self._config)).encode() + b"\n")
        return self

    async def started(self) -> None:
        status_line = await off_loop(self._read)
        self.address, self.ip = status_line["address"], status_line["ip"]

    async def lost(self) -> NoReturn:
        """Raises what ended the node's membership of the cluster."""
        while True:
            await off_loop(self._read)

    async def connect(self, namespace: str) -> None:
        """Makes this process a driver. Off the main thread, Ray leaves SIGTERM's handler alone."""
        self._driving = True
        await off_loop(lambda: self._connect(namespace))

    def _connect(self, namespace: str) -> None:
        # Ray's native handler would print a stack trace at every SIGTERM.
        os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"
        import ray

        # Ray puts the driver's folder first on every actor's import path. That may be a model's
        # folder, whose code must never run.
        with contextlib.chdir(self._folder):
            try:
                ray.init(
                    self.address,
                    namespace=namespace,
                    logging_level=logging.ERROR,
                    # These pick our own node among any on this machine.
                    _node_ip_address=self.ip,
                    _temp_dir=ray_folder(self._folder),
                )
            except ConnectionError as error:
                raise InstepError(f"Ray's head at {self.address} stopped answering.") from error

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if self._driving:
                import ray

                atexit.unregister(ray.shutdown)
                with contextlib.suppress(TimeoutError):
                    in_background(ray.shutdown).result(LEAVE_SECONDS)
        finally:
            assert self._keeper.stdin is not None
            assert self._keeper.stdout is not None
            self._keeper.stdin.close()
            self._keeper.wait()
            self._keeper.stdout.close()
            self._errors.close()
            # The keeper has done this, unless it was killed.
            shutil.rmtree(self._folder, ignore_errors=True)

    def _read(self) -> dict[str, str]:
        assert self._keeper.stdout is not None
        if not (line := self._keeper.stdout.readline()):
            ending = f"Ray's node on this machine ended: {self._last_error()}"
            raise InstepError(f"{ending} {full_disks()}".strip())
        status_line: dict[str, str] = json.loads(line)
        if "error" in status_line:
            kind = ConfigError if status_line["settings"] else InstepError
            raise kind(f"{status_line['error']} {full_disks()}".strip())
        return status_line

    def _last_error(self) -> str:
        status = self._keeper.wait()
        self._errors.seek(0)
        lines = self._errors.read().decode(errors="replace").strip().splitlines()
        return lines[-1] if lines else f"its status was {status}."


def _set_environment(private: bool) -> None:
    if private:
        # Settings meant for another Ray (its address, token, ports or Redis) must not reach ours.
        for name in [name for name in os.environ if name.startswith("RAY_")]:
            del os.environ[name]
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
        # On one machine a process that dies closes its sockets, so a silent one is only paused,
        # as by Ctrl-Z. Ray would end its actors, or stop telling it about them.
        os.environ.update(
            RAY_grpc_client_keepalive_timeout_ms=str(NEVER_MS),
            RAY_subscriber_timeout_ms=str(NEVER_MS),
        )
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    # Streams need no head, so its absence should not end them within Ray's default minute. The
    # head's own settings would come too late: a process reads this before it asks for them.
    os.environ.setdefault("RAY_gcs_rpc_server_reconnect_timeout_s", str(HEAD_AWAY_SECONDS))
    os.environ.update(
        # Despite the name, this stops Ray from replacing loopback with an address of its choice.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_DEDUP_LOGS="0",
        # Each line of our log names its process, and a prefix would break JSON.
        RAY_DISABLE_WORKER_LOG_PREFIX="1",
    )
