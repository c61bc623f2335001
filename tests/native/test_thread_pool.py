"""The kernels' threads, without a kernel."""

import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "kernels" / "instep_kernels" / "cpu" / "src"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("native") / "thread_pool"
    files = [HERE / "thread_pool.cpp", SOURCES / "thread_pool.cpp"]
    subprocess.run(
        ["c++", "-std=c++20", "-O1", "-pthread", "-I", SOURCES, *files, "-o", path], check=True
    )
    return path


@pytest.mark.parametrize("threads", [1, 2, 3, 16])
def test_each_task_runs_once_and_an_error_reaches_its_own_caller(program, threads):
    printed = subprocess.check_output([program, str(threads)], text=True)
    assert printed == "miscounted 0, rethrown 1000, misreported 0\n"
