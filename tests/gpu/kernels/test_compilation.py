"""Every kernel compiles for real GPUs at real models' shapes. None is needed for that."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from instep_kernels import gpu

# In bytes for a program. What is compiled for 8.0 serves 8.6 too, which has less than an A100.
SHARED_MEMORY = {80: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}
# Every GPU gets every kernel. These cases get every variant too; all on all would take too long.
WHOLE_CASES = {
    80: "8b/(qkv|Q4_K|attention)|gemma4|gpt2|v3/attention",
    89: "8b/F8",
    90: "",
    100: "8b/(qkv|Q4_K|attention)",
    120: "8b/(down|Q6_K|attention)|gemma4/(sliding|full$)",
}
SPILLED_BYTES = 1024
HOPPER_ONLY = {"multiply_described"}
PRODUCTS = (
    "multiply_rows",
    "multiply_heads",
    "multiply_described",
    "multiply_visits",
    "attend_pages",
)


def compile_for_all(folder):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    program = Path(__file__).with_name("compile_ahead.py")
    children = []
    try:
        for capability in SHARED_MEMORY:
            with (folder / str(capability)).open("w") as report:
                command = [sys.executable, program, str(capability), WHOLE_CASES[capability]]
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
        if kernel["copy_engine"] != (name == "multiply_described"):
            yield f"{name} is wrong about using the copy engine"
        if kernel["rough_angles"]:
            yield f"{name} has a sine that is wrong for large angles"
        if (
            name in PRODUCTS
            and kernel["half"]
            and not (kernel["products"] and kernel["prefetches"])
        ):
            yield f"{name} does not feed tensor cores ahead of time"
    # A step's size picks the tile, which must not pick the way of adding.
    tiles = [each for each in kernels if each["kernel"] in PRODUCTS and each["products"]]
    ways = {str((each["products"], each["packing"])) for each in tiles}
    if len(ways) > 1:
        yield f"its tiles multiply in different ways: {sorted(ways)}"
    if sum(each["kernel"] == "attend_pages" for each in kernels) > 1:
        yield "it has several attention kernels"


@pytest.mark.timeout(1800)
def test_every_kernel_compiles_within_a_gpus_limits(tmp_path):
    """One test, so that no second process of a parallel run compiles them again."""
    faults = []
    for capability, report in compile_for_all(tmp_path).items():
        launched = {each["kernel"] for kernels in report["compiled"].values() for each in kernels}
        assert set(report["declared"]) > set(PRODUCTS)
        assert set(report["declared"]) - launched == (set() if capability == 90 else HOPPER_ONLY)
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
