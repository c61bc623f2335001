"""How every process of a server writes its log."""

import json
import logging
import sys
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Literal

LogFormat = Literal["text", "json"]

current_request_id: ContextVar[str] = ContextVar("request_id", default="")
"""Added as a field to every line that is logged while it is set."""

_PACKAGES = ("instep", "instep_cluster", "instep_router", "instep_workers", "instep_core")
# Uvicorn and Ray add the last two.
_STANDARD = {
    *vars(logging.makeLogRecord({})),
    *("message", "asctime", "color_message", "_ray_timestamp_ns"),
}


def set_up_logging(log_format: LogFormat, process: str) -> None:
    """Sends the log to stderr. `process` names this one in each line, such as `worker-0`.

    Whatever a call passes as `extra`, such as `request_id`, becomes a field of its line.
    """
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(LineFormatter(log_format, process))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(logging.INFO)


class LineFormatter(logging.Formatter):
    def __init__(self, log_format: LogFormat, process: str) -> None:
        super().__init__()
        self._json = log_format == "json"
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        time, level = moment.replace("+00:00", "Z"), record.levelname.lower()
        given = {"request_id": current_request_id.get()} | vars(record)
        fields = {k: v for k, v in given.items() if k not in _STANDARD and v not in (None, "")}
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._json:
            line = {"time": time, "level": level, "process": self._process, "logger": record.name}
            line |= {"message": record.getMessage(), **fields}
            return json.dumps(line | ({"exception": trace} if trace else {}), default=str)
        pairs = "".join(f" {name}={_word(value)}" for name, value in fields.items())
        text = f"{time} {level} {self._process}: {record.getMessage()}{pairs}\n{trace}"
        # Indented, so that no text in a message can pass for a line of its own.
        return "\n  ".join(text.splitlines())


def _word(value: object) -> str:
    text = str(value)
    return text if text.isprintable() and not {" ", '"'} & set(text) else json.dumps(text)
