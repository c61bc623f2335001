"""A Ray instance of this process's own, which nothing else can find or join."""

import contextlib
import logging
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from types import TracebackType
from typing import Self

from instep_core.errors import InstepError

# A Unix socket's path holds 103 bytes on macOS, and Ray puts its sockets 50 bytes below this.
LONGEST_TEMP_ROOT = 50


class LocalRay:
    """Starts the node on entry, and on exit waits until all of its processes are gone.

    Ray reads its environment as it is imported, so enter this first.
    """

    def __init__(self, slots: int) -> None:
        self._slots = slots

    def __enter__(self) -> Self:
        _isolate_environment()
        root = tempfile.gettempdir()
        short = len(os.fsencode(root)) <= LONGEST_TEMP_ROOT
        self._folder = tempfile.mkdtemp(prefix="instep-", dir=root if short else "/tmp")
        self._errors = tempfile.TemporaryFile()
        self._keeper = subprocess.Popen(
            [sys.executable, "-P", "-m", "instep_cluster.node", self._folder, str(self._slots)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
            # Out of reach of a signal to our process group, which must drain and not kill.
            start_new_session=True,
        )
        return self

    def connect(self) -> None:
        """Waits for the node and makes this process its driver.

        Call it off the main thread, where Ray cannot replace the SIGTERM handler.
        """
        # Ray's native handler would print a stack trace at every SIGTERM.
        os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"
        import ray

        assert self._keeper.stdout is not None
        address = self._keeper.stdout.readline().strip()
        if not address:
            raise InstepError(f"Ray did not start: {self._last_error()}")
        # Ray puts the driver's folder first on every actor's import path. That may be a model's
        # folder, whose code must never run.
        with contextlib.chdir(self._folder):
            ray.init(address, logging_level=logging.ERROR)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            import ray

            ray.shutdown()
        finally:
            self._keeper.communicate()
            self._errors.close()
            # The keeper has done this, unless it was killed.
            shutil.rmtree(self._folder, ignore_errors=True)

    def _last_error(self) -> str:
        status = self._keeper.wait()
        self._errors.seek(0)
        lines = self._errors.read().decode(errors="replace").strip().splitlines()
        return lines[-1] if lines else f"its node ended with status {status}."


def _isolate_environment() -> None:
    """Settings meant for another Ray (its address, token, ports or Redis) must not reach ours."""
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        del os.environ[name]
    os.environ.update(
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        # Despite the name, this keeps Ray on loopback on every platform.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_DEDUP_LOGS="0",
        RAY_COLOR_PREFIX="0",
    )
