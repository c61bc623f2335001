import asyncio
import itertools
from types import SimpleNamespace

import pytest

from benchmarks.measure import p99_gap_during, run_workload
from benchmarks.planning import lookup_cost, step_seconds
from benchmarks.programs import instep_server
from benchmarks.servers import RunningServer
from benchmarks.workloads import ALL_WORKLOADS, COST_WORKLOADS, Workload, cut_text, source_text
from instep._bench.client import BenchClient
from instep._bench.endpoint import Endpoint
from instep._bench.errors import BenchmarkError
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
    served.call(served.server.router.pool.detach, "w0")


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture
def live(served, run):
    client = BenchClient(Endpoint(served.url), MODEL)
    yield RunningServer(instep_server(MODEL, None, None), 0, client, 0.0)
    run(client.endpoint.close())


def test_conversations_share_a_prefix_and_carry_their_answers(live, worker, run):
    answer = worker.script = run(live.tokenize(" red green blue"))
    worker.cached_tokens = 20
    measured = run(run_workload(CHATS, TEXT, live.client, live.tokenize))

    expected = []
    for start in (20, 28, 36):
        first = (*TEXT[:20], *TEXT[start : start + 4])
        expected += [first, (*first, *answer, *TEXT[start + 4 : start + 8])]
    assert sorted(job.prompt for job in worker.jobs) == expected
    assert {job.sampling.temperature for job in worker.jobs} == {0}
    assert (measured.prompt_tokens, measured.cached_tokens) == (3 * (24 + 31), 6 * 20)
    assert measured.tokens_per_second == 18 / measured.seconds


def test_prefill_counts_the_prompt(live, worker, run):
    prefill = Workload(name="p", streams=1, new_tokens=40, output_tokens=1, counts_input=True)
    measured = run(run_workload(prefill, TEXT, live.client, live.tokenize))
    assert measured.tokens_per_second == 40 / measured.seconds


def test_an_end_token_does_not_shorten_the_answer(live, worker, run):
    worker.script = (END_TOKEN,)
    assert run(live.client.complete([5], 9)).completion_tokens == 9


def test_a_cache_hit_on_new_text_spoils_the_run(live, worker, run):
    worker.cached_tokens = 30
    unshared = Workload(name="u", streams=1, new_tokens=40, output_tokens=1)
    with pytest.raises(BenchmarkError, match="30 tokens of a new prompt"):
        run(run_workload(unshared, TEXT, live.client, live.tokenize))


def test_failures_are_reported_in_the_words_of_the_server(live, worker, run):
    with pytest.raises(BenchmarkError, match=r"400.*99999"):
        run(live.client.complete([99999], 1))
    worker.error = EngineError("The step failed.")
    with pytest.raises(BenchmarkError, match="The step failed"):
        run(live.client.complete([5], 1))


def test_every_workload_has_text_of_its_own(live, run):
    count = len(run(live.tokenize(source_text())))
    stretches = cut_text(range(count))
    positions = list(itertools.chain(*stretches.values()))
    assert len(set(positions)) == len(positions)
    assert all(len(stretches[w.name]) == w.text_tokens for w in ALL_WORKLOADS)


def test_a_cost_is_measured_against_greedy_answers_by_turns(live, worker, run):
    sampling = next(w for w in COST_WORKLOADS if w.name == "sampling")
    measured = run(run_workload(sampling, (), live.client, live.tokenize))
    assert [job.sampling.temperature for job in worker.jobs] == [0.8, *[0, 0.8, 0.8, 0] * 3]
    assert measured.completion_tokens == sampling.output_tokens
    assert measured.cost > -1


def test_only_the_gaps_beside_a_long_prompt_count():
    stream = SimpleNamespace(arrivals=(0, 9, 10, 13, 14, 30))
    assert p99_gap_during(SimpleNamespace(sent=9.5, ended=13.5), [stream]) == 3
    with pytest.raises(BenchmarkError, match="No stream was running"):
        p99_gap_during(SimpleNamespace(sent=31, ended=32), [stream])


def test_the_planning_benchmark_drives_the_real_scheduler():
    assert all(seconds > 0 for seconds in step_seconds(sequences=3, context=40))
    assert all(cost > 0 for cost in lookup_cost(prefixes=20))
