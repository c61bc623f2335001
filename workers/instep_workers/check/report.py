"""Prints each case's outcome as it comes, and keeps the report file up to date."""

import json
import sys
import time
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import asdict
from pathlib import Path

from instep_core.errors import ConfigError
from instep_workers.check.case import Outcome

DEFAULT_REPORT = Path("instep-check.json")


class CheckReport:
    """The file is written after every case, so that a run which is cut short leaves one too."""

    def __init__(
        self, path: Path | None, machine: Mapping[str, object], names: Collection[str]
    ) -> None:
        self._path: Path | None = path or DEFAULT_REPORT
        self._machine, self._names = machine, names
        self._outcomes: dict[str, Outcome] = {}
        self._start = time.monotonic()
        self._write(required=path is not None)

    def add(self, outcome: Outcome) -> None:
        self._outcomes[outcome.name] = outcome
        label = "FAILED" if outcome.status == "failed" else outcome.status
        text = outcome.text.replace("\n", "\n" + " " * 10)
        print(f"{label:8}{outcome.name}: {text}", flush=True)
        self._write()

    def conclude(self) -> bool:
        """Whether no case failed."""
        counts = Counter(outcome.status for outcome in self._outcomes.values())
        failed = [name for name, outcome in self._outcomes.items() if outcome.status == "failed"]
        print(f"\nThat took {time.monotonic() - self._start:.0f} s.", end=" ")
        print(f"The report is in {self._path}." if self._path else "There is no report file.")
        skipped = f", and {counts['skipped']} could not run here" if counts["skipped"] else ""
        if failed:
            total = counts["ok"] + len(failed)
            print(f"{len(failed)} of {total} checks failed{skipped}: {'; '.join(failed)}")
        else:
            print(f"All {counts['ok']} checks passed{skipped}.")
        return not failed

    def _write(self, *, required: bool = False) -> None:
        if self._path is None:
            return
        outcomes = [self._outcomes[name] for name in self._names if name in self._outcomes]
        not_run = [name for name in self._names if name not in self._outcomes]
        report = {
            "passed": not not_run and all(outcome.status != "failed" for outcome in outcomes),
            "seconds": round(time.monotonic() - self._start, 1),
            "machine": self._machine,
            "cases": [asdict(outcome) for outcome in outcomes],
            "not_run": not_run,
        }
        try:
            self._path.write_text(json.dumps(report, indent=2) + "\n")
        except OSError as error:
            problem = f"Cannot write {self._path}: {error.strerror}. Name another with --report."
            if required:
                raise ConfigError(problem) from error
            # A container's working folder is often read-only, which is no reason not to check.
            print(problem, file=sys.stderr)
            self._path = None
