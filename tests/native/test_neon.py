"""Arm's kernels, under an emulator, give the tokens and log-probabilities of this machine's."""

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
def expected():
    program = build(platform.machine())
    lines = run(program, run(program)[0])
    tokens = [int(line.split()[1]) for line in lines]
    assert len(lines) == 21 * 6 and min(tokens) >= 0 and len(set(tokens)) > 20
    return lines


@pytest.fixture(scope="module")
def arm_program():
    return build("emulated-aarch64", FOR_ARM)


@pytest.mark.parametrize(("processor", "isa"), [("cortex-a53", "neon"), ("max", "neon_dot")])
def test_the_same_bits(expected, arm_program, processor, isa):
    emulator = ("qemu-aarch64", "-cpu", processor, arm_program)
    assert run(*emulator)[0] == isa, "the best instruction set was not chosen"
    assert run(*emulator, isa) == expected
