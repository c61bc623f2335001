"""Arm's kernels, under an emulator, give the tokens and log-probabilities of this machine's.

AMX's machine code is emulated here too, since that needs the same build for this machine.
"""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.qemu, pytest.mark.timeout(1200)]

HERE = Path(__file__).parent
FOR_ARM = [
    "-DCMAKE_SYSTEM_NAME=Linux",
    "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
    "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
    "-DCMAKE_EXE_LINKER_FLAGS=-static",
]


def run(*command):
    # CMake may be the one installed beside this Python.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "PATH": path})
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout.splitlines()


def build(name, options=()):
    folder = HERE.parents[1] / "build" / "native-tests" / name
    run("cmake", "-S", HERE, "-B", folder, "-DCMAKE_BUILD_TYPE=Release", *options)
    run("cmake", "--build", folder, "-j2")
    return folder / "generate"


@pytest.fixture(scope="module")
def program():
    return build(platform.machine())


@pytest.fixture(scope="module")
def expected(program):
    lines = run(program, run(program)[0])
    tokens = [int(line.split()[1]) for line in lines]
    assert len(lines) == 21 * 6 and min(tokens) >= 0 and len(set(tokens)) > 20
    return lines


@pytest.fixture(scope="module")
def arm_program():
    return build("emulated-aarch64", FOR_ARM)


@pytest.mark.parametrize(
    ("processor", "offered"),
    [
        ("cortex-a53", ["neon", "portable"]),
        ("neoverse-n1", ["neon_dot", "neon", "portable"]),
        ("max", ["neon_dot", "neon", "portable", "i8mm"]),
    ],
)
def test_the_same_bits(expected, arm_program, processor, offered):
    """Each processor runs the best that it has, and would trap on the next one's instructions."""
    emulator = ("qemu-aarch64", "-cpu", processor, arm_program)
    assert run(*emulator) == offered
    unit = offered[offered.index("portable") + 1 :]
    assert run(*emulator, offered[0], *unit) == expected


def test_amx_machine_code_with_each_tile_instruction_trapped(program):
    offered = run(program)
    if "avx512" not in offered or "amx" in offered:
        pytest.skip("needs AVX-512 without AMX")
    # Five tiles of rows and two of columns, in 24 blocks. Four of 18 formats have half-blocks.
    products = 5 * 2 * 24 * (18 + 4)
    assert run(program.with_name("trapped_amx")) == [f"the same bits from {products} products"]
