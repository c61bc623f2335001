"""A cache of 1,024 tokens, asked for more than it holds."""

import contextlib
import random
import select

import pytest

from tests.e2e.api import abandoned, at_once, complete, is_idle, random_prompt, request_body
from tests.support.server import eventually, serve


@pytest.fixture(scope="module")
def server(tiny_model):
    with serve(tiny_model, "--cache-tokens", 1024, "--threads", 1) as server:
        yield server


def test_mixed_prompts_that_nearly_fill_the_cache_all_succeed(server):
    lengths = random.Random(0)
    prompts = [random_prompt(seed, lengths.randint(1, 300)) for seed in range(100)]

    crowded = at_once(lambda prompt: complete(server, prompt, 4), prompts, width=4)

    assert [answer.completion_tokens for answer in crowded] == [4] * 100
    assert crowded[::10] == [complete(server, prompt, 4) for prompt in prompts[::10]]
    assert server.metrics()["instep_position_violations_total"] == 0
    eventually(lambda: is_idle(server))


def test_requests_that_outgrow_the_cache_together_equal_their_lone_runs(server):
    prompts = [random_prompt(seed, 200) for seed in range(200, 204)]
    before = server.metrics()["instep_preemptions_total"]

    crowded = at_once(lambda prompt: complete(server, prompt, 500), prompts)

    assert server.metrics()["instep_preemptions_total"] > before
    assert crowded == [complete(server, prompt, 500) for prompt in prompts]
    assert [len(answer.logprobs) for answer in crowded] == [500] * 4


def test_a_flood_is_refused_with_a_time_to_retry(server):
    prompts = [random_prompt(seed, 500) for seed in range(300, 340)]
    with contextlib.ExitStack() as requests:
        flood = [requests.enter_context(abandoned(server, prompt, 500)) for prompt in prompts]
        eventually(lambda: select.select(flood, [], [], 0)[0])

        body = request_body(prompts[0], 500)
        response = eventually(lambda: refused(server.http.post("/v1/completions", json=body)))

    assert response.status_code == 429
    assert int(response.headers["Retry-After"]) >= 1
    eventually(lambda: is_idle(server))
    assert complete(server, prompts[0], 4).completion_tokens == 4


def refused(response):
    return response if response.is_error else None
