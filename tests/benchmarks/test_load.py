import asyncio
import itertools

import pytest

from benchmarks.load import BenchmarkError, Client
from benchmarks.servers import RunningServer, instep_server
from benchmarks.workloads import WORKLOADS, Workload, cut_text, run_workload, source_text
from instep_core.errors import EngineError
from tests.support.fake_worker import END_TOKEN, MODEL, FakeWorker, serve

CHATS = Workload(name="chats", streams=3, turns=2, new_tokens=4, output_tokens=3, shared_tokens=20)
TEXT = list(range(1000, 1000 + CHATS.text_tokens))


@pytest.fixture(scope="module")
def served():
    with serve() as served:
        yield served


@pytest.fixture
def worker(served):
    worker = FakeWorker()
    served.attach("w0", worker)
    yield worker
    served.call(served.server.detach, "w0")


@pytest.fixture
def live(served):
    client = Client("127.0.0.1", int(served.url.rpartition(":")[2]))
    return RunningServer(instep_server(MODEL, None, None), 0, client, 0.0)


def test_conversations_share_a_prefix_and_carry_their_answers(live, worker):
    answer = worker.script = asyncio.run(live.tokenize(" red green blue"))
    worker.cached_tokens = 20
    measured = asyncio.run(run_workload(CHATS, TEXT, live.client, live.tokenize))

    expected = []
    for start in (20, 28, 36):
        first = (*TEXT[:20], *TEXT[start : start + 4])
        expected += [first, (*first, *answer, *TEXT[start + 4 : start + 8])]
    assert sorted(job.prompt for job in worker.jobs) == expected
    assert {job.sampling.temperature for job in worker.jobs} == {0}
    assert (measured.prompt_tokens, measured.cached_tokens) == (3 * (24 + 31), 6 * 20)
    assert measured.tokens_per_second == 18 / measured.seconds


def test_prefill_counts_the_prompt(live, worker):
    prefill = Workload(name="p", streams=1, new_tokens=40, output_tokens=1, counts_input=True)
    measured = asyncio.run(run_workload(prefill, TEXT, live.client, live.tokenize))
    assert measured.tokens_per_second == 40 / measured.seconds


def test_an_end_token_does_not_shorten_the_answer(live, worker):
    worker.script = (END_TOKEN,)
    assert asyncio.run(live.client.complete([5], 9)).completion_tokens == 9


def test_a_cache_hit_on_new_text_spoils_the_run(live, worker):
    worker.cached_tokens = 30
    unshared = Workload(name="u", streams=1, new_tokens=40, output_tokens=1)
    with pytest.raises(BenchmarkError, match="30 tokens of a new prompt"):
        asyncio.run(run_workload(unshared, TEXT, live.client, live.tokenize))


def test_failures_are_reported_in_the_words_of_the_server(live, worker):
    with pytest.raises(BenchmarkError, match=r"400.*99999"):
        asyncio.run(live.client.complete([99999], 1))
    worker.error = EngineError("The step failed.")
    with pytest.raises(BenchmarkError, match="The step failed"):
        asyncio.run(live.client.complete([5], 1))


def test_every_workload_has_text_of_its_own(live):
    count = len(asyncio.run(live.tokenize(source_text())))
    stretches = cut_text(range(count))
    positions = list(itertools.chain(*stretches.values()))
    assert len(set(positions)) == len(positions)
    assert all(len(stretches[w.name]) == w.text_tokens for w in WORKLOADS)
