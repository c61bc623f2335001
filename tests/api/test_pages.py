"""Runs the code in docs/python.md and docs/migrating.md, on a tiny model."""

import inspect
import re
import shlex
from pathlib import Path

import pytest
import typer

import instep
from instep._cli import app
from instep._local.settings import Settings
from tests.support.server import serve

DOCS = Path(__file__).parents[2] / "docs"
PYTHON, MIGRATING = ((DOCS / f"{name}.md").read_text("utf-8") for name in ("python", "migrating"))


def section(title):
    return MIGRATING.split(f"\n## {title}\n")[1].split("\n## ")[0]


def blocks(text, language):
    return re.findall(f"```{language}\n(.*?)```", text, re.DOTALL)


def run(text, replacements):
    code = "\n".join(blocks(text, "python"))
    for old, new in replacements.items():
        assert old in code
        code = code.replace(old, str(new))
    names = {}
    exec(compile(code, "<page>", "exec"), names)
    return names


def test_the_python_page(model, served, capsys):
    names = run(
        PYTHON,
        {"HuggingFaceTB/SmolLM2-360M-Instruct": model, "127.0.0.1:50051": served.grpc_target},
    )
    assert capsys.readouterr().out.count(names["reply"].text) == 4


def test_the_python_page_names_the_whole_surface():
    methods = [
        name for kind in (instep.LLM, instep.Context) for name in dir(kind) if name[0] != "_"
    ]
    options = [*instep.ChatOptions.__annotations__, *Settings.__annotations__]
    for name in (*instep.__all__, *methods, *options):
        assert re.search(rf"`(instep\.)?{name}\b", PYTHON), name


def test_the_recipe_for_vllm(model, llm):
    names = run(section("From vLLM"), {"HuggingFaceTB/SmolLM2-360M-Instruct": model})
    alone = llm.generate(names["prompts"][1], temperature=0.8, top_p=0.95, max_tokens=16, seed=1)
    assert names["replies"][1].choices == alone.choices


def test_the_recipe_for_llama_server(model):
    text = section("From llama-server")
    (command,) = blocks(text, "sh")
    _, _, _, *flags = shlex.split(command.replace("\\\n", ""))
    with serve(model, *flags, "--http-port=0") as server:
        names = run(text, {"http://127.0.0.1:8080": server.url})
    assert names["completion"]["tokens_predicted"] == 16
    assert names["infill"]["tokens_predicted"] == 8


def test_the_recipe_for_llama_cpp_python(model):
    names = run(section("From llama-cpp-python"), {"HuggingFaceTB/SmolLM2-360M-Instruct": model})
    assert names["again"].choices == names["first"].choices
    assert names["after_reset"].choices == names["first"].choices


def test_everything_that_the_migration_page_promises_exists():
    commands = typer.main.get_command(app).commands
    flags = {f for name in ("serve", "run") for p in commands[name].params for f in p.opts}
    arguments = {*instep.ChatOptions.__annotations__, *Settings.__annotations__}
    methods = {name for kind in (instep.LLM, instep.Context) for name in dir(kind)}
    arguments |= set(inspect.signature(instep.Context.append).parameters)
    # The first column of each table is the other program's.
    ours = re.sub(r"(?m)^\|[^|]*", "", MIGRATING)
    cells = "\n".join(line for line in ours.splitlines() if line.startswith("|"))

    named = set(re.findall(r"--[a-z][a-z-]+", ours + PYTHON))
    assert len(named) > 15
    assert named <= flags
    assert set(re.findall(r"\b([a-z_]+)=", cells)) <= arguments
    assert set(re.findall(r"\b(?:llm|context)\.(\w+)", cells)) <= methods


@pytest.mark.parametrize("page", [PYTHON, MIGRATING], ids=["python", "migrating"])
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([^)#]+)", page):
        assert (DOCS / target).exists(), target
