"""Cases for `instep check` that end in every way, and whose processes need no torch."""

import os
import signal
import threading
import time
from pathlib import Path

from instep_core.errors import DeviceFaultError
from instep_workers.check.case import Needs, SkipError
from instep_workers.check.in_child import Survey

_NAMES = ("first", "fault", "crash", "bug", "next", "absent", "last")


def survey(device):
    cases = {"speed/timing": Needs(alone=True)} | {f"kernels/{name}": Needs() for name in _NAMES}
    return Survey({"device": device}, 0, cases)


def run_case(device, threads, name):
    match name.partition("/")[2]:
        case "fault":
            raise DeviceFaultError("The card failed")
        case "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        case "bug":
            return str(1 / 0)
        case "absent":
            raise SkipError("it needs a second card")
    return f"in process {os.getpid()}"


def meet(name):
    """Ends only if cases a and b run at once."""
    Path(name).touch()
    while not (Path("a").exists() and Path("b").exists()):
        time.sleep(0.01)
    return "met"


def hold(name):
    """Fails if another case does the same meanwhile."""
    Path("held").mkdir()
    time.sleep(0.2)
    Path("held").rmdir()
    return "held"


def hang(name):
    threading.Event().wait()
