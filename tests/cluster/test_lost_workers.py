"""Real workers are killed and frozen, and no answer changes."""

import json
import os
import signal

import psutil
import pytest

from tests.e2e.api import complete, is_idle, join, random_prompt, stream
from tests.support.models import save_random_model
from tests.support.server import eventually, paused, serve
from tests.support.streams import flowing, undisturbed

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]

SMALL = ("--threads", 1, "--cache-tokens", 16_384, "--stall-timeout", 5)
STREAMS, TOKENS = 32, 160


def busiest(server):
    return eventually(
        lambda: max(
            (w for w in server.workers() if w["running"]), key=lambda w: w["running"], default=None
        )
    )


def kill_then_freeze(server, workers):
    references = undisturbed(server, STREAMS, TOKENS)
    for number, reason in ((signal.SIGKILL, "crash"), (signal.SIGSTOP, "stall")):
        server.http.post("/v1/cache/reset").raise_for_status()
        with flowing(server, STREAMS, TOKENS) as streams:
            victim = busiest(server)
            os.kill(victim["pid"], number)
            if workers == 1:
                eventually(lambda: server.http.get("/health").status_code == 503)
            assert streams.answers() == references

        server.settled(workers, without=[victim["id"]])
        eventually(lambda pid=victim["pid"]: not psutil.pid_exists(pid))
        metrics = server.metrics()
        assert metrics[f"instep_failovers_total{{reason={reason}}}"] > 0
        assert metrics[f"instep_worker_restarts_total{{reason={reason}}}"] == 1
    assert metrics["instep_generated_tokens_total"] == 3 * STREAMS * TOKENS
    eventually(lambda: is_idle(server))
    assert "Traceback" not in server.output()


def test_two_workers(dense_model):
    with serve(dense_model, *SMALL, "--workers", 2) as server:
        kill_then_freeze(server, workers=2)
        kill_inside_a_json_document(server)


def test_the_only_worker_of_a_hybrid_model(tmp_path):
    model = save_random_model(tmp_path, "qwen3_5", max_position_embeddings=4096)
    with serve(model, *SMALL) as server:
        kill_then_freeze(server, workers=1)


def test_two_workers_with_a_drafter(dense_model):
    drafter = ("--draft", dense_model, "--draft-tokens", 2)
    with serve(dense_model, *SMALL, "--workers", 2, *drafter) as server:
        kill_then_freeze(server, workers=2)
        assert server.metrics()["instep_draft_tokens_accepted_total"] > 0


def kill_inside_a_json_document(server):
    schema = {"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": 300, "maxItems": 300}
    shape = {"type": "json_schema", "json_schema": {"name": "digits", "schema": schema}}
    request = {"response_format": shape, "ignore_eos": False}
    prompt = random_prompt(0, 8)
    reference = complete(server, prompt, 4000, **request)
    before = server.metrics()
    workers = server.worker_processes()

    chunks = stream(server, prompt, 4000, **request)
    seen = [next(chunks), next(chunks)]
    with paused(workers):  # Or the document could end while its worker is being looked for.
        os.kill(busiest(server)["pid"], signal.SIGKILL)
    answer = join([*seen, *chunks])

    after = server.metrics()
    assert answer == reference
    assert len(json.loads(answer.text)) == 300
    for name, gain in (("failovers", 1), ("generated_tokens", answer.completion_tokens)):
        assert after[f"instep_{name}_total"] == before[f"instep_{name}_total"] + gain
