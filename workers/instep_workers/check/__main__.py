"""`instep check` from a checkout, where neither instep nor its dependencies are installed:

PYTHONPATH=core:kernels:workers python -m instep_workers.check --device cuda
"""

import argparse
import sys
from pathlib import Path
from typing import get_args

from instep_core.config import Device
from instep_core.errors import InstepError
from instep_workers.check.case import Part
from instep_workers.check.run import DEFAULT_TIMEOUT, run_check

parser = argparse.ArgumentParser("python -m instep_workers.check", description="As `instep check`.")
parser.add_argument("--device", choices=get_args(Device), default="auto")
parser.add_argument("--only", choices=get_args(Part))
parser.add_argument("--case", dest="patterns", metavar="NAME", action="append", default=[])
parser.add_argument("--list", dest="list_cases", action="store_true")
parser.add_argument("--jobs", type=int)
parser.add_argument("--timeout", metavar="SECONDS", type=float, default=DEFAULT_TIMEOUT)
parser.add_argument("--report", dest="report_path", metavar="FILE", type=Path)
try:
    sys.exit(0 if run_check(**vars(parser.parse_args())) else 1)
except InstepError as error:
    sys.exit(f"instep: error: {error}")
except KeyboardInterrupt:
    sys.exit(130)
