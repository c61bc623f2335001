"""`instep top`, against the real router with a scripted worker."""

import io
import os
import pty
import select
import signal
import subprocess

import httpx
import pytest
from rich.console import Console
from typer.testing import CliRunner

from instep._cli import app
from instep._cli.client.top_stats import ClusterStats, ServerStats, WorkerStats
from instep._cli.client.top_view import view
from tests.support.fake_worker import MODEL, FakeWorker, serve
from tests.support.server import INSTEP, environment, eventually


def drawn(before, now):
    console = Console(file=io.StringIO(), width=80, markup=False)
    console.print(view(before, now))
    return [" ".join(line.split()) for line in console.file.getvalue().splitlines()]


def reading(moment, metrics=None, name="w0", **worker):
    workers = [WorkerStats(id=name, state="ready", **worker)]
    return ServerStats(
        moment, ClusterStats(model=name, serving=True, workers=workers), metrics or {}
    )


def test_rates_come_from_what_changed_between_two_readings():
    before = reading(10, {"generated_tokens_total": 50}, pid=1, computed_tokens_total=100)
    metrics = {
        "generated_tokens_total": 250,
        "requests_finished_total": 6,
        "requests_finished_total:failed": 1,
        "prompt_tokens_total": 400,
        "cached_prompt_tokens_total": 300,
        "kv_loaded_tokens_total:host": 0,
        "kv_loaded_tokens_total:disk": 128,
        "time_to_first_token_seconds_sum": 1.5,
        "time_to_first_token_seconds_count": 6,
    }
    pages = {"pages_in_use": 30, "pages_cached": 60, "pages_total": 120}
    drafts = {"proposed_drafts_total": [6, 4], "accepted_drafts_total": [3, 1]}
    now = reading(12, metrics, pid=1, running=3, computed_tokens_total=700, **pages, **drafts)
    lines = drawn(before, now)
    assert "A second: 3.0 requests, 0.5 failed, 0.0 rejected, 100.0 tokens out" in lines
    assert "Means: first token 250 ms, later ones -, cache hits 75%" in lines
    assert "Tokens loaded a second: 64.0 from disk" in lines
    assert "w0 ready 3 0 300 40% 0 ###++++++... 25%" in lines


def test_a_restart_gives_no_made_up_rate():
    before = reading(10, {"generated_tokens_total": 50}, pid=1, computed_tokens_total=5)
    now = reading(12, {"generated_tokens_total": 4}, pid=2, computed_tokens_total=9)
    lines = drawn(before, now)
    assert lines[1].endswith("- tokens out")
    assert "w0 ready 0 0 - - 0 -" in lines


def test_names_from_the_server_stay_text():
    now = reading(0, name="[red]\x1b[2J")
    assert "\n".join(drawn(now, now)).count("[red]\\x1b[2J") == 2


@pytest.mark.parametrize("interval", ["0", "nan", "1e9"])
def test_an_impossible_interval_is_refused(interval):
    result = CliRunner().invoke(app, ["top", "--interval", interval])
    assert result.exit_code == 2
    assert "0.1 to 3600" in result.output


def test_it_follows_a_server_and_outlives_it():
    screen, terminal = pty.openpty()
    shown = bytearray()

    def shows(text):
        while select.select([screen], [], [], 0)[0]:
            shown.extend(os.read(screen, 65536))
        return text in shown

    with serve(FakeWorker()) as served:
        httpx.post(f"{served.url}/v1/completions", json={"prompt": "a", "max_tokens": 2})
        command = [*INSTEP, "top", "--url", served.url, "--interval", "0.1"]
        once = subprocess.check_output([*command, "--once"], env=environment(), text=True)
        top = subprocess.Popen(command, stdout=terminal, env=environment({"TERM": "xterm"}))
        eventually(lambda: shows(b"w0"))
    try:
        eventually(lambda: shows(b"Out of date."))
        top.send_signal(signal.SIGINT)
        eventually(lambda: shows(b"\x1b[?1049l"))  # Back to the normal screen.
        assert top.wait(60) == 0
    finally:
        top.kill()
        os.close(screen)
        os.close(terminal)
    assert once.startswith(f"{MODEL}  serving  1 of 1 workers ready\nA second: 0.0 requests")
    assert "\x1b" not in once
