"""Makes a progress bar readable after Ray has carried it, line by line, to the terminal."""

import io
import logging
import re
import time
from collections.abc import Callable
from typing import TextIO

SECONDS_BETWEEN_LINES = 2.0

_DRAWING = re.compile(r"(?<=%)\|[^|]*\|")


class BarAsLines(io.StringIO):
    """Writes a bar's figures as a line now and then, and at its end. Other text passes."""

    def __init__(self, target: TextIO, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__()
        self._target = target
        self._clock = clock
        self._next_line = clock()
        self._in_bar = False
        self._unshown = ""

    def write(self, text: str) -> int:
        if text.startswith("\r"):
            self._in_bar, self._unshown = True, _DRAWING.sub(",", text.strip())
            if self._clock() >= self._next_line:
                self._show()
        elif text:
            self._show()
            self._target.write(text.removeprefix("\n") if self._in_bar else text)
            self._in_bar = False
        self._target.flush()
        return len(text)

    def _show(self) -> None:
        if self._unshown:
            self._target.write(self._unshown + "\n")
            self._unshown, self._next_line = "", self._clock() + SECONDS_BETWEEN_LINES


class LinesAsLog(io.StringIO):
    """In the log, a line names its process and keeps to the log's format."""

    def __init__(self, logger: logging.Logger) -> None:
        super().__init__()
        self._logger = logger

    def write(self, text: str) -> int:
        for line in filter(str.strip, text.splitlines()):
            self._logger.info("%s", line)
        return len(text)
