"""`instep chat` and `instep status`, against the real router with a scripted worker."""

import json
import os
import pty
import signal
import socket
import subprocess

import pytest

from instep_core.checkpoint.model_files import resolve_model
from instep_core.tokenization.tokenizer import load_tokenizer
from tests.support.fake_worker import END_TOKEN, MODEL, FakeWorker, serve
from tests.support.server import INSTEP, environment, eventually


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer(resolve_model(MODEL))


@pytest.fixture(scope="module")
def router():
    with serve() as served:
        yield served


@pytest.fixture
def worker(router, tokenizer):
    worker = FakeWorker([*tokenizer.encode("Paris."), END_TOKEN])
    router.attach("w0", worker)
    yield worker
    router.call(router.server.router.pool.detach, "w0")


def instep(*arguments, piped=b"", env=None):
    command = [*INSTEP, *arguments]
    done = subprocess.run(command, input=piped, capture_output=True, env=environment(env))
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def test_each_piped_line_is_a_turn_of_one_conversation(router, worker, tokenizer):
    piped = "\ufeffFrance?\r\n\r\nAnd café?".encode()
    result = instep("chat", "--url", router.url, "--system", "Be brief.", "--seed=5", piped=piped)

    assert result == (0, "Paris.\nParis.\n", "")
    assert [job.sampling.seed for job in worker.jobs] == [5, 5]
    assert tokenizer.decode(worker.jobs[1].prompt) == (
        "system\nBe brief.\nuser\nFrance?\nassistant\nParis.\nuser\nAnd café?\nassistant\n"
    )


def test_reset_starts_anew_and_help_asks_nothing(router, worker, tokenizer):
    piped = b"France?\n/help\n /reset \r\n/etc is what?\n"
    status, stdout, stderr = instep("chat", "--url", router.url, "--system", "Hm.", piped=piped)

    assert (status, stdout, "/reset" in stderr) == (0, "Paris.\nParis.\n", True)
    assert (
        tokenizer.decode(worker.jobs[1].prompt) == "system\nHm.\nuser\n/etc is what?\nassistant\n"
    )


def test_an_answer_cannot_drive_the_terminal(router, worker, tokenizer):
    text = "[red]a[/red] [/b] :smile: \x1b]0;title\x07 \x9b2J one\rtwo\u2028three\n\tend"
    worker.script = [*tokenizer.encode(text), END_TOKEN]

    _, stdout, _ = instep("chat", "--url", f"{router.url}/v1/", piped=b"Hi\n")

    assert stdout == (
        "[red]a[/red] [/b] :smile: \\x1b]0;title\\x07 \\x9b2J onetwo\u2028three\n\tend\n"
    )


def test_ctrl_c_cancels_only_the_answer(router, worker, tokenizer):
    worker.hold_after = 1
    keyboard, terminal = pty.openpty()
    command = [*INSTEP, "chat", "--url", router.url]
    with subprocess.Popen(
        command,
        stdin=terminal,
        stdout=subprocess.PIPE,
        env=environment(),
    ) as chat:
        try:
            os.write(keyboard, b"France?\n")
            assert chat.stdout.read(len(b"> Par")) == b"> Par"
            chat.send_signal(signal.SIGINT)
            eventually(lambda: worker.cancelled == [worker.jobs[0].id])

            worker.hold_after = None
            os.write(keyboard, b"word " * 600 + b"\nAgain?\n\x04")
            assert b"> Paris.\n" in chat.stdout.read()
            assert chat.wait() == 0
        finally:
            chat.kill()
            os.close(keyboard)
            os.close(terminal)
    # The turn that was too long was refused, and left out of the conversation.
    last_prompt = tokenizer.decode(worker.jobs[-1].prompt)
    assert "France?" in last_prompt
    assert "word" not in last_prompt


def test_a_refused_turn_fails_a_piped_chat(router, worker):
    status, stdout, stderr = instep("chat", "--url", router.url, piped=b"word " * 600)
    (line,) = stderr.splitlines()
    assert (status, stdout) == (1, "")
    assert "512" in line


def test_status_shows_each_worker(router, worker):
    status, stdout, _ = instep("status", env={"INSTEP_HTTP_PORT": router.url.split(":")[-1]})
    heading, row = stdout.splitlines()
    assert status == 0
    assert heading.split()[:3] == ["WORKER", "STATE", "PID"]
    assert row.split() == ["w0", "ready", "4242", "0", "0", "0", "0", "4096", "fake"]


def test_status_as_json(router, worker):
    _, stdout, _ = instep("status", "--json", env={"INSTEP_URL": router.url})
    assert [found["pid"] for found in json.loads(stdout)["workers"]] == [4242]


@pytest.mark.parametrize("command", ["chat", "status"])
def test_no_server_is_one_line(command):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        status, _, stderr = instep(command, "--url", f"127.0.0.1:{silent.getsockname()[1]}")
    (line,) = stderr.splitlines()
    assert status == 1
    assert "instep serve" in line
