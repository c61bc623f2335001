import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.pictures import noise

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
PRINTED = {
    "contexts": r"First: .+In a branch: .+The same after a reset: True\n",
    "infill": r"from shapes .+    return .+\n\n\nprint\(circle_area\(2\)\)\n",
    "json_schema": r"(positive|neutral|negative), [1-5] of 5\n",
    "tools": r"get_temperature\((Oslo\) = 4|Cairo\) = 27)\nAnswer: .+",
    "batch": r"France: .+\nNorway: .+",
}


@pytest.fixture
def run(monkeypatch, capsys):
    """In this process, which has imported torch already."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture(scope="module")
def sky(client):
    """What each example of a client should print."""
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    return client.chat(messages, max_tokens=48, seed=7).text + "\n"


def test_every_example_is_run_here_and_listed():
    names = {path.stem for path in EXAMPLES.glob("*.py")}
    # tests/clients runs `retrieval`, since only that environment has LangChain.
    assert names == {
        *PRINTED,
        "images",
        "training_loop",
        "grpc_client",
        "openai_client",
        "retrieval",
    }
    assert set(re.findall(r"examples/(\w+)\.py", (EXAMPLES / "README.md").read_text())) == names


@pytest.mark.parametrize("name", PRINTED)
def test_an_example_in_process(run, model, name):
    assert re.fullmatch(PRINTED[name], run(name, model), re.DOTALL)


def test_the_image_example_reads_its_image(run, vision_model, tmp_path):
    for seed in (0, 1):
        noise(seed=seed).save(tmp_path / f"{seed}.png")
    assert len({run("images", tmp_path / f"{seed}.png", vision_model) for seed in (0, 1)}) == 2


def test_the_training_loop_scores_what_it_sampled_with_each_new_adapter(run, model):
    pattern = r"Step \d: (fp_\w+), reward .+, scores equal the samples' bits: True, .+ within (.+)"
    steps = [re.fullmatch(pattern, line) for line in run("training_loop", model).splitlines()]
    assert len({step[1] for step in steps}) == 4
    assert max(float(step[2]) for step in steps) < 1e-3


def test_the_clients_print_the_same_answer(run, served, sky):
    assert run("grpc_client", served.grpc_target) == sky
    assert run("openai_client", f"{served.url}/v1") == sky


@pytest.mark.node
def test_the_node_client_prints_it_too(served, sky, tmp_path):
    folder = tmp_path / "examples/node"
    shutil.copytree(EXAMPLES / "node", folder, ignore=shutil.ignore_patterns("node_modules"))
    (tmp_path / "proto").symlink_to(ROOT / "proto")
    install = ["npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund"]
    subprocess.run(install, cwd=folder, check=True)
    printed = subprocess.check_output(["node", "client.js", served.grpc_target], cwd=folder)
    assert printed.decode() == sky


def test_the_lock_file_names_no_registry():
    assert '"resolved"' not in (EXAMPLES / "node/package-lock.json").read_text()
