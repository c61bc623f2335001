"""Chooses the cases and runs them. This process leaves the GPU to its children."""

import difflib
import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import cast

from instep_core.config import Device
from instep_core.errors import ConfigError, InstepError
from instep_workers.check.case import GIB, Needs, Part
from instep_workers.check.child import ChildLostError
from instep_workers.check.in_child import Survey, run_case, survey
from instep_workers.check.pool import Pool
from instep_workers.check.report import CheckReport
from instep_workers.hardware import devices, host

DEFAULT_TIMEOUT = 900.0
# Allowances for one process: torch and a case's arrays on the host, and CUDA's context on the GPU.
_HOST_BYTES = {"cpu": GIB, "cuda": 4 * GIB}
_GPU_BYTES = 5 * GIB // 4
# On a CPU a case gets two threads, so that it also tries how threads divide the work.
_CORES = {"cpu": 2, "cuda": 1}


def run_check(
    device: Device,
    only: Part | None = None,
    patterns: Sequence[str] = (),
    *,
    list_cases: bool = False,
    jobs: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    report_path: Path | None = None,
) -> bool:
    """Whether every check passed."""
    if (jobs is not None and jobs < 1) or not 0 < timeout <= 86_400:
        raise ConfigError("--jobs must be at least 1, and --timeout above 0 and at most 86400.")
    device, cores = devices.resolve_device(device), host.usable_cores()
    with closing(Pool(timeout)) as pool:
        try:
            found = cast(Survey, pool.call(partial(survey, device)))
        except (ChildLostError, RuntimeError) as error:
            raise InstepError(f"The check could not open the device: {error}") from error
        cases = choose(found.cases, only, patterns)
        if list_cases:
            print("\n".join(cases))
            return True
        shared = {name: needs for name, needs in cases.items() if not needs.alone}
        alone = {name: needs for name, needs in cases.items() if needs.alone}
        jobs = max(min(jobs or _jobs_that_fit(device, cores, found), len(shared)), 1)
        report = CheckReport(report_path, {**found.machine, "cores": cores, "jobs": jobs}, cases)
        print(f"Checking {found.machine['device']}: {len(cases)} cases, {jobs} at once", flush=True)
        for some, at_once in ((shared, jobs), (alone, 1)):
            run = partial(run_case, device, max(cores // at_once, 1))
            room = found.gpu_bytes - at_once * _GPU_BYTES if device == "cuda" else math.inf
            for outcome in pool.run(run, some, at_once, room):
                report.add(outcome)
    return report.conclude()


def choose(
    cases: Mapping[str, Needs], only: Part | None, patterns: Sequence[str]
) -> dict[str, Needs]:
    """Those of the part that match any of the patterns, which may have a shell's wildcards."""
    names = [name for name in cases if only in (None, name.partition("/")[0])]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            close = difflib.get_close_matches(pattern, names)
            hint = f" Did you mean {' or '.join(close)}?" if close else ""
            where = f"of --only {only}" if only else "of this device"
            raise ConfigError(f"No case {where} matches {pattern!r}.{hint} --list names them all.")
    return {
        name: cases[name]
        for name in names
        if any(fnmatchcase(name, pattern) for pattern in patterns or ["*"])
    }


def _jobs_that_fit(device: str, cores: int, found: Survey) -> int:
    jobs = min(cores // _CORES[device], host.free_memory() // _HOST_BYTES[device])
    # Half of the GPU stays for the large cases.
    return min(jobs, found.gpu_bytes // 2 // _GPU_BYTES) if device == "cuda" else jobs
