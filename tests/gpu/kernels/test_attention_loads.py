"""Attention's loop, compiled for an H100 at the shape of Llama 3.1 8B, loads its keys ahead.

The compiling runs as a program of its own, since a process that interprets kernels cannot compile.
"""

import json
import os
import re
import subprocess
import sys

SHARED_MEMORY_OF_AN_SM = 228 * 1024
RESERVED_FOR_A_PROGRAM = 1024


def compile_attention():
    import triton

    from instep_kernels.comparisons import LARGE_CASES
    from instep_kernels.gpu.kernels.attention import attend_pages
    from instep_kernels.gpu.kernels.launch import redirected
    from instep_kernels.gpu.kernels.ops import TritonOps
    from tests.gpu.kernels.compile_ahead import Driver, describe, run_case

    triton.runtime.driver.set_active(Driver(90))
    launches = []
    with redirected(launches.append):
        run_case(LARGE_CASES["llama-8b/attention"], TritonOps)
    built = [
        each.kernel.warmup(*each.arguments, grid=each.grid, **each.options)
        for each in launches
        if each.kernel is attend_pages
    ]
    variants = len({each.hash for each in built})
    json.dump({**describe(built[0]), "variants": variants, "ir": built[0].asm["ttgir"]}, sys.stdout)


def loop_over_keys(ir):
    """The body of the innermost loop that multiplies."""
    lines = ir.splitlines()
    product = next(at for at, line in enumerate(lines) if "ttng.warp_group_dot " in line)
    start = max(at for at in range(product) if "scf.for" in lines[at])
    indent = re.match(" *", lines[start])[0]
    end = next(at for at in range(start, len(lines)) if lines[at].startswith(indent + "}"))
    assert product < end
    return "\n".join(lines[start:end])


def test_keys_are_loaded_ahead_by_one_kernel_for_every_step(pytestconfig):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.gpu.kernels.test_attention_loads"]
    found = json.loads(subprocess.check_output(command, env=environment, cwd=pytestconfig.rootpath))
    loop = loop_over_keys(found["ir"])
    # How many groups of copies may still be under way after each wait.
    pending = [int(count) for count in re.findall(r"async_wait .*num = (\d+)", loop)]
    assert pending and min(pending) >= 2
    assert "tt.load" not in loop
    assert found["variants"] == 1 and found["stack"] == 0
    assert 2 * (found["shared"] + RESERVED_FOR_A_PROGRAM) <= SHARED_MEMORY_OF_AN_SM


if __name__ == "__main__":
    compile_attention()
