"""Makes JSON of what a process prints outside its log.

A container's runtime joins stdout and stderr, so one plain line on either breaks a log's reader.
"""

import contextlib
import io
import json
import logging
import sys
import threading
from collections.abc import Iterator
from typing import TextIO

from instep_core.runtime.logs import LineFormatter


def json_line(process: str, source: str, level: int, text: str) -> str:
    record = logging.LogRecord(source, level, "", 0, text, None, None)
    return LineFormatter("json", process).format(record) + "\n"


@contextlib.contextmanager
def printing_json(process: str) -> Iterator[None]:
    """Wraps each line of stdout and stderr in JSON, including those that Ray relays."""
    with (
        contextlib.closing(_JsonLines(sys.stdout, process, "stdout")) as stdout,
        contextlib.closing(_JsonLines(sys.stderr, process, "stderr")) as stderr,
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        yield


class _JsonLines(io.StringIO):
    def __init__(self, target: TextIO, process: str, source: str) -> None:
        super().__init__()
        self._target = target
        self._process = process
        self._source = source
        # `print` writes a line in pieces, and threads take turns between them.
        self._unfinished: dict[int, str] = {}

    def write(self, text: str) -> int:
        thread = threading.get_ident()
        *lines, rest = (self._unfinished.pop(thread, "") + text).split("\n")
        if rest:
            self._unfinished[thread] = rest
        for line in lines:
            self._send(line)
        return len(text)

    def fileno(self) -> int:
        return self._target.fileno()

    def close(self) -> None:
        """It stays usable, since a library may have kept it for its own log."""
        while self._unfinished:
            self._send(self._unfinished.popitem()[1])

    def _send(self, line: str) -> None:
        if _is_logged(line):
            self._target.write(line + "\n")
        elif line.strip():
            self._target.write(json_line(self._process, self._source, logging.INFO, line))
        self._target.flush()


def _is_logged(line: str) -> bool:
    try:
        return line.startswith('{"time": ') and "level" in json.loads(line)
    except ValueError:
        return False
