"""What a quantised weight costs in the machine code for an H100.

The count is of a matmul's whole inner loop, loads and tensor-core instructions included, for each
weight that a thread unpacks. The compiling runs as a program of its own, since a process that
interprets kernels cannot compile.
"""

import json
import os
import re
import subprocess
import sys

import pytest

# A case, a step's rows, and the most instructions for a weight.
LIMITS = [
    *(("llama-8b/Q4_K", rows, 6) for rows in (1, 64, 2048)),
    ("qwen3-moe/Q4_K", 1, 6),
    ("llama-8b/Q4_0", 1, 6),
    ("llama-8b/Q8_0", 1, 6),
    ("llama-8b/Q5_0", 1, 7),
    ("llama-8b/Q6_K", 1, 8),
    *(
        (f"llama-8b/{kind}", 1, 8)
        for kind in ("Q2_K", "Q3_K", "IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4")
    ),
    *((f"llama-8b/{kind}", 1, 6) for kind in ("I4_32", "I4Z_128", "I8_128")),
]


def inner_loop(sass):
    """The shortest stretch from a label to a branch back to it that uses the tensor cores."""
    code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)}
    branches = [
        (int(target[1], 16), at)
        for at, text in code.items()
        if (target := re.search(r"BRA.*0x([0-9a-f]+)", text))
    ]
    loops = ([code[at] for at in code if first <= at <= last] for first, last in branches)
    return min((loop for loop in loops if any("HGMMA" in text for text in loop)), key=len)


def measure(name, rows):
    from instep_kernels.comparisons import LARGE_CASES
    from instep_kernels.gpu.kernels.launch import redirected
    from instep_kernels.gpu.kernels.ops import TritonOps
    from tests.gpu.kernels.compile_ahead import build, describe, dump, run_case

    launches = []
    with redirected(launches.append):
        run_case(LARGE_CASES[name], TritonOps, [rows])
    launch = next(each for each in launches if "FORMAT" in each.options)
    compiled = build(launch)
    loop = inner_loop(dump(compiled, "-sass"))
    # Each tensor-core instruction takes 16 inputs of the tile's outputs.
    inputs = 16 * sum("HGMMA" in text for text in loop)
    weights = inputs * launch.options["OUTPUTS"] / (32 * launch.options["num_warps"])
    return {
        "instructions": len(loop) / weights,
        "spilled": describe(compiled)["stack"],
        "opcodes": sorted({re.match(r"(?:@\S+ )?(\S+)", text)[1] for text in loop}),
    }


@pytest.fixture(scope="module")
def measured(pytestconfig):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.gpu.kernels.test_unpacking_cost"]
    found = json.loads(subprocess.check_output(command, env=environment, cwd=pytestconfig.rootpath))
    return dict(zip(LIMITS, found, strict=True))


@pytest.mark.parametrize(("name", "rows", "most"), LIMITS)
def test_a_weight_is_unpacked_in_registers_by_a_few_instructions(measured, name, rows, most):
    found = measured[name, rows, most]
    assert 2.5 < found["instructions"] <= most
    assert found["spilled"] == 0
    assert not [each for each in found["opcodes"] if each.startswith("STS")]
    # Codes are subnormal numbers, which must not be flushed to zero.
    assert [each for each in found["opcodes"] if each.startswith("FFMA")] == ["FFMA"]


if __name__ == "__main__":
    import triton

    from tests.gpu.kernels.compile_ahead import Driver

    triton.runtime.driver.set_active(Driver(90))
    json.dump([measure(name, rows) for name, rows, _ in LIMITS], sys.stdout)
