"""All that a run has measured, as a JSON file."""

from dataclasses import dataclass, field
from pathlib import Path

import orjson
from pydantic import TypeAdapter, ValidationError

from benchmarks.machine import Machine
from benchmarks.rounds import Sample
from instep._bench.errors import BenchmarkError


@dataclass(frozen=True, slots=True)
class Record:
    model: str
    machine: Machine
    samples: list[Sample] = field(default_factory=list)


def save(content: object, path: Path | None) -> None:
    """Whole or not at all, since a run may be stopped at any moment."""
    if path is not None:
        partial = path.with_name(f"{path.name}.partial")
        partial.write_bytes(orjson.dumps(content, option=orjson.OPT_INDENT_2))
        partial.replace(path)


def load(path: Path) -> Record:
    try:
        return TypeAdapter(Record).validate_json(path.read_bytes())
    except ValidationError:
        raise BenchmarkError(f"{path} was not written by `python -m benchmarks --json`.") from None
