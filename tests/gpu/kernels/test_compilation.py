"""Every kernel compiles for real GPUs at real models' shapes. None is needed for that."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from instep_kernels import gpu

# In bytes for a program. What is compiled for 8.0 serves 8.6 and 8.9 too, which have the least.
SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}
SPILLED_BYTES = 1024
PRODUCTS = ("multiply_rows", "multiply_visits", "attend_pages")


def compile_for_all(folder):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    program = Path(__file__).with_name("compile_ahead.py")
    children = []
    try:
        for capability in SHARED_MEMORY:
            with (folder / str(capability)).open("w") as report:
                command = [sys.executable, program, str(capability)]
                children.append(subprocess.Popen(command, stdout=report, env=environment))
        assert [child.wait() for child in children] == [0] * len(children)
    finally:
        for child in children:
            child.kill()
    return {each: json.loads((folder / str(each)).read_text()) for each in SHARED_MEMORY}


def faults_of(capability, case, kernels):
    for kernel in kernels:
        name = kernel["kernel"]
        if kernel["shared"] > SHARED_MEMORY[capability]:
            yield f"{name} takes {kernel['shared']} bytes of shared memory"
        if kernel["stack"] > SPILLED_BYTES:
            yield f"{name} spills {kernel['stack']} bytes"
        if kernel["rough_angles"]:
            yield f"{name} has a sine that is wrong for large angles"
        if (
            name in PRODUCTS
            and kernel["half"]
            and not (kernel["products"] and kernel["prefetches"])
        ):
            yield f"{name} does not feed tensor cores ahead of time"
    # A step's size picks the tile, which must not pick the way of adding.
    ways = {str((each["products"], each["packing"])) for each in kernels if each["products"]}
    if len(ways) > 1:
        yield f"its tiles multiply in different ways: {sorted(ways)}"
    if (
        not case.startswith("fast")
        and sum(each["kernel"] == "attend_pages" for each in kernels) > 1
    ):
        yield "it has several attention kernels"


@pytest.mark.timeout(1800)
def test_every_kernel_compiles_within_a_gpus_limits(tmp_path):
    """One test, so that no second process of a parallel run compiles them again."""
    faults = []
    for capability, report in compile_for_all(tmp_path).items():
        launched = {each["kernel"] for kernels in report["compiled"].values() for each in kernels}
        assert launched == set(report["declared"]) > set(PRODUCTS)
        for case, kernels in report["compiled"].items():
            faults += [f"sm_{capability} {case}: {f}" for f in faults_of(capability, case, kernels)]
    assert faults == []


def test_no_kernel_is_started_but_through_launch():
    """The test above sees only those."""
    starters = [
        path.name
        for path in Path(gpu.__file__).parent.rglob("*.py")
        if re.search(r"\w\[[^\]\n]*\]\((?!\))", re.sub(r'"""[\s\S]*?"""', "", path.read_text()))
    ]
    assert starters == ["launch.py"]
