"""A caller who hangs up stops the work, whatever stage it is at."""

import contextlib
import itertools

import pytest

from tests.e2e.api import abandoned, complete, is_idle, random_prompt
from tests.support.server import eventually, serve

PROMPT_TOKENS = 2000
ANSWER_TOKENS = 1000
CANCELLED = "instep_requests_finished_total{outcome=cancelled}"

seeds = itertools.count()
streamed_and_whole = pytest.mark.parametrize("streamed", [True, False])


@pytest.fixture(scope="module")
def running_server(slow_model):
    with serve(slow_model, "--cache-tokens", 3072, "--threads", 1) as server:
        yield server


@pytest.fixture
def server(running_server):
    eventually(lambda: is_idle(running_server))
    return running_server


def long_request(server, streamed):
    prompt = random_prompt(next(seeds), PROMPT_TOKENS)
    return abandoned(server, prompt, ANSWER_TOKENS, stream=streamed)


def computed(server):
    return server.workers()[0]["computed_tokens_total"]


@streamed_and_whole
def test_hanging_up_in_prefill(server, streamed):
    before = computed(server)
    with long_request(server, streamed):
        eventually(lambda: computed(server) > before)

    eventually(lambda: is_idle(server))
    assert computed(server) - before < PROMPT_TOKENS


@streamed_and_whole
def test_hanging_up_in_the_queue_and_then_in_decoding(server, streamed):
    before = computed(server)
    with long_request(server, streamed):
        eventually(lambda: computed(server) > before + PROMPT_TOKENS)
        # The cache has no room for a second one.
        with long_request(server, streamed):
            eventually(lambda: server.workers()[0]["waiting"] == 1)
        eventually(lambda: server.workers()[0]["waiting"] == 0)
        assert server.workers()[0]["running"] == 1

    eventually(lambda: is_idle(server))
    assert computed(server) - before < PROMPT_TOKENS + ANSWER_TOKENS // 2


def test_gauges_return_to_zero_after_twenty_hang_up_together(server):
    before = server.metrics()[CANCELLED]
    with contextlib.ExitStack() as requests:
        for _ in range(20):
            prompt = random_prompt(next(seeds), 8)
            requests.enter_context(abandoned(server, prompt, ANSWER_TOKENS, stream=True))
        eventually(lambda: server.metrics()["instep_requests_running"] == 20)
        eventually(lambda: server.metrics()["instep_kv_pages_in_use"] >= 20)

    eventually(lambda: is_idle(server))
    assert server.metrics()[CANCELLED] == before + 20
    assert complete(server, [5, 6], 2).completion_tokens == 2
