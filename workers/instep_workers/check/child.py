"""A child process that runs the calls it is sent. This is also its main module."""

import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from instep_core.errors import InstepError

_EXIT_SECONDS = 10.0


class ChildLostError(InstepError):
    """The process ended, or gave no answer in time."""


class Child:
    """It ends when this process does, even if that is killed. Calls and results are pickled."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self.connection, theirs = Pipe()
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": path, **(environment or {})},
                # Ctrl-C is for the parent to answer.
                start_new_session=True,
            )

    def start(self, call: Callable[[], object]) -> None:
        with suppress(OSError):  # It has ended, as `result` will say.
            self.connection.send(call)

    def result(self, seconds: float) -> Any:
        """Returns or raises what the call did. A traceback comes as the error's last note."""
        if not self.connection.poll(seconds):
            raise ChildLostError("its process gave no answer in time (see --timeout)")
        try:
            value, error = self.connection.recv()
        except (EOFError, OSError):
            status = self._process.wait()
            cause = signal.strsignal(-status) if status < 0 else f"status {status}"
            raise ChildLostError(f"its process ended ({cause})") from None
        if error:
            raise error
        return value

    def close(self) -> None:
        """Kills it, since one that hangs on a GPU answers nothing else, and waits for its end."""
        assert self._process.stdin is not None
        self._process.kill()
        self._process.stdin.close()
        self.connection.close()
        with suppress(subprocess.TimeoutExpired):  # The driver holds it. Other cases may still run.
            self._process.wait(_EXIT_SECONDS)


def _leave_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def _serve(connection: Connection) -> None:
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    while True:
        try:
            call = connection.recv()
        except EOFError:
            return
        try:
            connection.send((call(), None))
        except Exception as error:
            # The parent could not unpickle a library's own error without importing the library.
            ours = type(error).__module__.startswith("instep_")
            sent = error if ours else RuntimeError(f"{type(error).__name__}: {error}")
            sent.add_note(traceback.format_exc())
            connection.send((None, sent))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
