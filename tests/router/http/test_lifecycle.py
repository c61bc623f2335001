import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from instep_core.errors import ConfigError, EngineError
from tests.support.fake_worker import FakeWorker, serve, wait_until
from tests.support.router_client import CHAT, HELLO, events

# The openai client calls its completions method deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture
def background():
    with ThreadPoolExecutor(2) as pool:
        yield pool.submit


def holding(tokens, **info):
    worker = FakeWorker(**info)
    worker.hold_after = tokens
    return worker


def wait_for_tokens(client, before, count):
    wait_until(lambda: client.metric("generated_tokens_total") == before + count)


def states(client):
    return {w["id"]: (w["state"], w["pid"]) for w in client.get("/v1/cluster").json()["workers"]}


def test_health_follows_the_workers(served, client):
    served.call(served.server.router.pool.expect, "w0")
    assert states(client) == {"w0": ("starting", None)}
    assert client.get("/health").status_code == 503
    refused = client.complete()
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")

    served.attach("w0", worker := FakeWorker())
    assert states(client) == {"w0": ("ready", 4242)}
    assert client.get("/health").status_code == 200

    worker.lost = True
    wait_until(lambda: states(client) == {"w0": ("lost", 4242)})
    assert client.get("/health").status_code == 503


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("hold_after", "gauge"), [(0, "waiting"), (3, "running")])
def test_disconnects_cancel_the_jobs_and_empty_the_gauges(
    client, worker, stream, hold_after, gauge
):
    worker.hold_after = hold_after
    before = client.metric("requests_finished_total", outcome="cancelled")
    connections = [client.open_request(prompt="Hello", stream=stream) for _ in range(20)]
    wait_until(lambda: client.metric(f"requests_{gauge}") == 20)

    for connection in connections:
        connection.close()

    wait_until(lambda: client.metric(f"requests_{gauge}") == 0)
    assert sorted(worker.cancelled) == sorted(job.id for job in worker.jobs)
    assert client.metric("kv_pages_in_use") == client.metric("kv_cache_usage_ratio") == 0
    assert client.metric("requests_finished_total", outcome="cancelled") == before + 20


def test_a_flood_against_a_small_cache_is_refused_and_then_forgotten(served, client):
    served.attach("w0", worker := holding(0, cache_tokens=1024, max_context=1024))
    before = client.metric("requests_rejected_total", reason="overloaded")
    connections = [client.open_request(prompt=[100] * 4, max_tokens=8) for _ in range(200)]
    wait_until(lambda: client.metric("requests_rejected_total", reason="overloaded") == before + 72)

    refused = client.complete(stream=True)
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert "the limit is 8192" in refused.json()["error"]["message"]

    worker.hold_after = None
    statuses = [connection.recv(12) for connection in connections]
    for connection in connections:
        connection.close()
    assert (statuses.count(b"HTTP/1.1 200"), statuses.count(b"HTTP/1.1 429")) == (128, 72)
    assert client.complete(n=128).status_code == 200


def test_a_crowd_of_open_ended_chats_fits_an_ordinary_cache(served, client):
    served.attach("w0", worker := holding(0, cache_tokens=16384, max_context=8192))
    connections = [client.open_request(CHAT, messages=HELLO) for _ in range(200)]

    wait_until(lambda: len(worker.live) == 200)
    for connection in connections:
        connection.close()
    wait_until(lambda: not worker.live)


def test_the_number_of_choices_is_bounded_too(client, worker):
    worker.hold_after = 0
    connections = [client.open_request(prompt="Hello", n=128) for _ in range(4)]
    wait_until(lambda: len(worker.live) == 512)

    assert "the limit is 512" in client.complete().json()["error"]["message"]
    for connection in connections:
        connection.close()
    wait_until(lambda: not worker.live)


def test_concurrent_requests_spread_and_a_later_turn_returns(served, client):
    workers = [holding(1), holding(1)]
    for index, worker in enumerate(workers):
        served.attach(f"w{index}", worker)
    prompts = [[100] * 32 + [200 + index] * 64 for index in range(8)]
    connections = [client.open_request(prompt=prompt, n=2) for prompt in prompts]
    wait_until(lambda: [len(worker.live) for worker in workers] == [8, 8])
    for connection in connections:
        connection.close()
    wait_until(lambda: not any(worker.live for worker in workers))

    for worker in workers:
        first, second = worker.jobs[:2]
        assert (first.prompt, second.choice) == (second.prompt, 1)
        assert client.complete([*first.prompt, 7], max_tokens=1).status_code == 200
        assert worker.jobs[-1].prompt == (*first.prompt, 7)


@pytest.mark.parametrize("spare_is_ready", [True, False])
def test_a_stream_goes_on_after_its_worker_is_lost(
    served, client, tokenizer, background, spare_is_ready
):
    script = tokenizer.encode("one two three four five")
    first, spare = holding(3, script=script), FakeWorker(script)
    stranger = FakeWorker(engine_id="other")
    tokens = client.metric("generated_tokens_total")
    failovers = client.metric("failovers_total", reason="crash")
    served.attach("w0", first)
    options = {"stream": True, "stream_options": {"include_usage": True}, "logprobs": 0}
    reply = background(client.complete, "Count: ", stop=" three four", echo=True, **options)
    wait_for_tokens(client, tokens, 3)
    served.attach("w1", stranger)

    if spare_is_ready:
        served.attach("w2", spare)
    first.lost = True
    if not spare_is_ready:
        wait_until(lambda: client.metric("requests_waiting") == 1)
        served.attach("w0", spare)

    *chunks, last = events(reply.result())
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "Count: one two"
    assert last["usage"]["completion_tokens"] == 4
    [moved] = spare.jobs
    assert moved.generated == tuple(script[:3])
    assert moved.sampling.seed == first.jobs[0].sampling.seed
    assert not moved.sampling.score_prompt
    assert stranger.jobs == []
    assert client.metric("failovers_total", reason="crash") == failovers + 1


def test_attempts_are_bounded(served, client, background):
    served.attach("w0", worker := holding(0))
    reply = background(client.complete, n=2)
    for number in range(3):
        wait_until(lambda worker=worker: worker.jobs)
        served.call(served.server.router.pool.detach, f"w{number}")
        served.attach(f"w{number + 1}", worker := holding(0))

    assert reply.result().status_code == 500
    assert "3 times" in reply.result().text
    assert worker.jobs == []


def test_the_wait_for_a_replacement_is_bounded(own_server, background):
    _, client = own_server(worker := holding(1), replacement_timeout=0.05)
    reply = background(client.complete, n=2)
    wait_until(lambda: worker.jobs)
    worker.lost = True

    assert reply.result().status_code == 503
    assert "within 0.05 seconds" in reply.result().text
    assert client.metric("requests_waiting") == 0


def test_an_engine_error_reaches_the_client_and_spares_later_requests(client, worker):
    worker.error = EngineError("The step failed.")
    with pytest.raises(openai.InternalServerError, match="The step failed"):
        client.openai.completions.create(model="", prompt="Hello")
    with pytest.raises(openai.APIError, match="The step failed"):
        list(client.openai.completions.create(model="", prompt="Hello", stream=True))

    worker.error = None
    assert client.complete().status_code == 200


def test_a_token_at_the_wrong_position_ends_the_request(served, client, worker, background):
    worker.hold_after = 2
    tokens = client.metric("generated_tokens_total")
    violations = client.metric("position_violations_total")
    reply = background(client.complete, [100] * 10)
    wait_for_tokens(client, tokens, 2)
    served.call(worker.live[worker.jobs[0].id][1].pop)  # The worker now repeats a position.

    assert "position 11; expected position 12" in reply.result().json()["error"]["message"]
    assert worker.cancelled == [worker.jobs[0].id]
    assert client.metric("position_violations_total") == violations + 1


def test_tokenizing_a_large_text_holds_up_nobody(
    client, worker, tokenizer, monkeypatch, background
):
    encode, entered, may_finish = tokenizer.encode, threading.Event(), threading.Event()

    def slow_encode(text, **options):
        entered.set()
        assert may_finish.wait(10)
        return encode(text, **options)

    monkeypatch.setattr(tokenizer, "encode", slow_encode)
    large = background(client.post, "/tokenize", json={"prompt": "word " * 5000})
    assert entered.wait(10)
    assert client.complete([100]).status_code == 200
    may_finish.set()
    assert large.result().status_code == 200


def test_metrics_count_once_and_outlive_a_worker(own_server):
    served, client = own_server()
    for _ in range(2):
        served.attach("w0", worker := FakeWorker())
        worker.totals, worker.cached_tokens = {"preemptions_total": 3}, 4
        client.complete([100] * 10, max_tokens=5)

    expected = {
        "preemptions_total": 6,
        "prompt_tokens_total": 20,
        "cached_prompt_tokens_total": 8,
        "generated_tokens_total": 10,
        "time_to_first_token_seconds_count": 2,
        "time_between_tokens_seconds_count": 8,
        "queue_time_seconds_count": 2,
        "workers_ready": 1,
    }
    assert {name: client.metric(name) for name in expected} == expected
    assert client.metric("requests_finished_total", outcome="completed") == 2


def test_draining_lets_running_requests_finish(own_server, background):
    served, client = own_server(worker := holding(1))
    running = background(client.complete)
    wait_until(lambda: worker.jobs)
    drained = served.submit(served.server.router.drain(30))

    wait_until(lambda: client.get("/health").status_code == 503)
    assert client.complete().status_code == 503
    assert states(client) == {"w0": ("draining", 4242)}
    assert not drained.done()
    worker.hold_after = None
    assert running.result().json()["usage"]["completion_tokens"] == 16
    drained.result(10)


def test_stopping_tells_an_open_stream_why_it_ended(own_server, background):
    served, client = own_server(worker := holding(1))
    running = background(client.complete, stream=True)
    wait_until(lambda: worker.jobs)
    served.submit(served.server.stop()).result(10)

    assert events(running.result())[-1]["error"]["code"] == "unavailable"
    assert worker.live == {}


@pytest.mark.parametrize("setting", ["http_port", "grpc_port"])
def test_a_busy_port_is_named(setting):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ConfigError, match=str(port)), serve(**{setting: port}):
            pass
