"""The built distribution works with no checkout in sight."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.e2e.api import complete
from tests.support.server import serve

ROOT = Path(__file__).parents[2]


def run(*command):
    subprocess.run([str(part) for part in command], check=True)


@pytest.mark.wheel
@pytest.mark.timeout(1800)
def test_a_wheel_serves_from_a_new_environment(tiny_model, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("instep-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert not [name for name in archive.namelist() if name.startswith(("tests/", "kernels/"))]
    scripts = tmp_path / "venv" / "bin"
    run(sys.executable, "-m", "venv", scripts.parent)
    # Without the development extras, so that a missing dependency shows.
    run(scripts / "pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt", wheel)

    options = {"command": [scripts / "instep"], "cwd": tmp_path, "env": {"PYTHONPATH": ""}}
    with serve(tiny_model, "--cache-tokens", 1024, **options) as server:
        assert complete(server, "Hello", 8).completion_tokens == 8
        assert "class Answer" in server.http.get("/").text
        assert "/v1/completions" in server.http.get("/openapi.json").json()["paths"]
        assert server.workers()[0]["kernels"].startswith("cpu/")
