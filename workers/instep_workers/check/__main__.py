"""`instep check` from a checkout, where neither instep nor its dependencies are installed:

PYTHONPATH=core:kernels:workers python -m instep_workers.check --device cuda
"""

import argparse
import sys
from typing import get_args

from instep_core.config import Device
from instep_core.errors import InstepError
from instep_workers.check.run import Part, run_check

parser = argparse.ArgumentParser("python -m instep_workers.check", description="As `instep check`.")
parser.add_argument("--device", choices=get_args(Device), default="auto")
parser.add_argument("--only", choices=get_args(Part))
arguments = parser.parse_args()
try:
    sys.exit(0 if run_check(arguments.device, arguments.only) else 1)
except InstepError as error:
    sys.exit(f"instep: error: {error}")
