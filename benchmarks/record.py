"""All that a run has measured, as a JSON file."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import orjson
from pydantic import TypeAdapter, ValidationError

from benchmarks.machine import Machine, measure_machine, processor_name
from benchmarks.roofline import Shape
from benchmarks.rounds import Sample
from benchmarks.servers import Server
from instep._bench.errors import BenchmarkError


@dataclass(frozen=True, slots=True)
class Record:
    model: str
    machine: Machine
    samples: list[Sample] = field(default_factory=list)
    weights: dict[str, str] = field(default_factory=dict)
    """What each server has served."""
    shape: Shape | None = None
    perplexities: dict[str, dict[str, float | str]] = field(default_factory=dict)
    """By server and settings. A text says why there is no figure."""


def open_record(
    model: str,
    servers: Sequence[Server],
    threads: int,
    path: Path | None,
    *,
    resume: bool,
    shape: Shape | None = None,
) -> Record:
    """Refuses to lose the samples in `path`, or to mix them with those of another set-up."""
    record = load(path) if path and path.exists() and path.stat().st_size else None
    if record is None or not record.samples:
        record = Record(model, measure_machine(threads))
    elif not resume:
        raise BenchmarkError(f"{path} holds results already. Add --resume, or name another file.")
    record = replace(record, shape=record.shape or shape)
    facts = [
        ("the model", record.model, model),
        ("the processor", record.machine.processor, processor_name()),
        ("the threads", record.machine.threads, threads),
        ("the model's shape", record.shape, shape or record.shape),
        *(
            (f"{s.name}'s weights", record.weights.setdefault(s.name, s.weights), s.weights)
            for s in servers
        ),
    ]
    for name, stored, asked in facts:
        if stored != asked:
            raise BenchmarkError(f"{path} holds a run with {stored} for {name}; expected {asked}.")
    return record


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
        raise BenchmarkError(
            f"{path} is damaged, or was not written by `python -m benchmarks --json`."
        ) from None
