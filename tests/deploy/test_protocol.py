"""buf keeps the protocol tidy, and keeps it compatible with the recorded one."""

import shutil
import subprocess

import pytest

from tests.support.programs import ROOT, program

pytestmark = pytest.mark.deploy

BREAKING = ("breaking", "--against", "baseline.binpb")


def buf(*arguments, folder=ROOT / "proto"):
    command = [program("buf"), *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_lint():
    result = buf("lint")
    assert result.returncode == 0, result.stdout + result.stderr


def test_nothing_breaks_the_baseline():
    result = buf(*BREAKING)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_baseline_lacks_nothing():
    """Seen the other way round, whatever was added since looks like a removal."""
    result = buf("breaking", "baseline.binpb", "--config", "buf.yaml", "--against", ".")
    assert result.returncode == 0, f"Run proto/renew_baseline.sh.\n{result.stdout}{result.stderr}"


@pytest.mark.parametrize(
    ("old", "new"),
    [(" max_tokens = ", " token_limit = "), (" seed = ", " seed = 10"), ("int64 ", "sint64 ")],
)
def test_a_breaking_change_is_caught(tmp_path, old, new):
    folder = shutil.copytree(ROOT / "proto", tmp_path / "proto")
    path = folder / "instep_proto/instep/v1/generation.proto"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    assert buf("build", folder=folder).returncode == 0
    result = buf(*BREAKING, folder=folder)
    assert result.returncode != 0
    assert "generation.proto" in result.stdout
