"""With --log-format json, every line that a server prints is an object of its log."""

import json
import sys
import threading

import pytest

import instep_cluster.serve
from instep._cli import main
from instep_core.runtime.json_output import json_line, printing_json

JSON = ("--log-format", "json")


def parsed(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["instep", *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, *map(parsed, capsys.readouterr())

    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("instep._cli.server.process.set_up_logging", lambda *_: None)
    return run


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["serve", "--threads=many", *JSON, "model"], 2, "--threads"),
        (["serve", "--thread=2", *JSON, "model"], 2, "--thread"),
        (["serve", *JSON], 2, "MODEL"),
        (["serve", *JSON, "--api-key-file=/absent", "model"], 1, "--api-key-file"),
        (["node", *JSON], 2, "--head"),
    ],
)
def test_an_error_is_one_object(run, arguments, status, cause):
    ended, stdout, (line,) = run(*arguments)
    assert (ended, stdout, line["level"]) == (status, [], "error")
    assert cause in line["message"]


def test_the_variable_counts_too(run, monkeypatch):
    monkeypatch.setenv("INSTEP_LOG_FORMAT", "json")
    assert run("node")[2][0]["process"] == "node"


def test_the_ready_line_and_a_crash_are_objects(run, monkeypatch):
    def keep_node(config, on_ready, health):
        on_ready("10.0.0.1:6379")
        raise KeyError("surprise")

    monkeypatch.setattr(instep_cluster.serve, "keep_node", keep_node)
    status, (ready,), (crash,) = run("node", "--head", "--port=0", *JSON)
    assert ready["message"] == "Ready: the head at 10.0.0.1:6379"
    assert (status, crash["level"]) == (1, "error")
    assert "KeyError: 'surprise'" in crash["message"]


def test_stray_text_is_wrapped_and_an_actors_log_passes(capsys):
    logged = json_line("worker-0", "instep_workers", 30, "50% done")
    with printing_json("supervisor"):
        sys.stderr.write("one ")
        other = threading.Thread(target=lambda: print(logged, file=sys.stderr))
        other.start()
        other.join()
        sys.stderr.write('line\n{"time": cut off\nno end')
    first, *others = parsed(capsys.readouterr().err)
    assert first == json.loads(logged)
    assert [line["message"] for line in others] == ["one line", '{"time": cut off', "no end"]
    assert {(line["process"], line["logger"]) for line in others} == {("supervisor", "stderr")}
