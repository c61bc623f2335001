"""A setting is declared once, and everything else follows from that."""

import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

import instep
from instep._cli import app
from instep._local.config import read_settings
from instep._local.settings import Settings
from instep._settings import settings_for
from instep_core.config import EngineConfig
from instep_core.settings import flag_of
from tests.support.programs import ROOT

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("command", ["serve", "run", "node"])
def test_no_two_flags_of_a_command_share_a_spelling(command):
    flags = [flag for parameter in COMMANDS[command].params for flag in parameter.opts]
    assert len(flags) == len(set(flags))


def test_the_help_shows_every_spelling_whole():
    shown = CliRunner().invoke(app, ["serve", "--help"], env={"COLUMNS": "100"}).output
    assert [
        flag for each in settings_for("serve") for flag in each.flags if flag not in shown
    ] == []


def test_llm_takes_every_flag_but_those_of_a_server():
    keywords = set(map(flag_of, Settings.__annotations__))
    panels = {"Model", "Each worker", "Prompts", "Contexts", "HTTP and gRPC"}
    parameters = [each for each in COMMANDS["serve"].params if each.rich_help_panel in panels]
    flags = {flag for parameter in parameters for flag in parameter.opts}
    assert keywords <= flags
    assert flags - keywords == {
        *("--host", "--http-port", "--port", "--grpc-port"),
        *("--client-timeout", "--max-queued-requests", "--no-ui"),
        *("--response-memory", "--response-idle-timeout"),
    }


def test_llm_takes_vllms_keywords():
    theirs = {
        "max_model_len": 512,
        "max_num_seqs": 3,
        "tensor_parallel_size": 2,
        "pipeline_parallel_size": 4,
        "gpu_memory_utilization": 0.5,
    }
    engine, _ = read_settings("model", theirs)
    assert engine == EngineConfig(
        model="model",
        max_context=512,
        max_running=3,
        tensor_parallel=2,
        pipeline_parallel=4,
        gpu_memory_fraction=0.5,
    )


def test_the_chart_takes_an_alias_only_with_its_flag():
    free = set((ROOT / "helm/extra-flags.txt").read_text().split())
    for setting in settings_for("serve"):
        assert free.issuperset(setting.flags) or free.isdisjoint(setting.flags)
    assert {"--max-running", "--max-num-seqs"} <= free
    assert free.isdisjoint({"--port", "--max-model-len", "--tensor-parallel-size", "--api-key"})


def test_the_generated_files_are_current():
    subprocess.run([sys.executable, ROOT / "scripts/generate_settings.py", "--check"], check=True)


def test_max_running_changes_no_answer(tmp_path):
    from tests.support.models import save_random_model

    model, prompts = save_random_model(tmp_path), ["One", "Two two", "Three three three"]

    def answers(**settings):
        with instep.LLM(model, threads=1, cache_tokens=256, **settings) as llm:
            replies = llm.generate_batch(prompts, max_tokens=8, seed=1, logprobs=1)
        return [reply.choices for reply in replies]

    assert answers(max_running=1) == answers()
