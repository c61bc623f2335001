import asyncio
import json
import sys

import pytest

from benchmarks.measure import Measurement, run_workload
from benchmarks.programs import INSTEP, INSTEP_DRAFTING, LLAMA_CPP, LLAMA_CPP_DRAFTING
from benchmarks.report import markdown
from benchmarks.results import summarize
from benchmarks.rounds import Sample
from benchmarks.workloads import DRAFTING_WORKLOADS, Workload
from instep._bench.client import BenchClient
from instep._bench.endpoint import Endpoint, Response
from instep._bench.replies import read_reply
from tests.support.local import serve_local
from tests.support.models import save_random_model


def test_tokens_a_step_agree_with_the_steps_that_the_engine_took(tmp_path):
    model = save_random_model(tmp_path)
    workload = Workload(name="w", streams=1, questions=("One?", "Two?"), output_tokens=13)
    # As its own drafter a model is always right: a first token, then three steps of four.
    engine = {"draft": str(model), "draft_tokens": 3, "cache_tokens": 512, "threads": 1}
    with serve_local(model, engine=engine) as served:
        client = BenchClient(Endpoint(served.url), "")
        with asyncio.Runner() as runner:
            measured = runner.run(run_workload(workload, (), client, None))
            runner.run(client.endpoint.close())
    assert (measured.completion_tokens, measured.tokens_per_step) == (26, 13 / 4)


def test_llama_cpp_reports_its_drafts_in_its_timings():
    event = {
        "choices": [{"delta": {"content": "Hi"}, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 3, "completion_tokens": 9},
        "timings": {"draft_n": 7, "draft_n_accepted": 5},
    }
    reply = read_reply(Response(0, 200, [(0.1, b"data: " + json.dumps(event).encode())]))
    assert (reply.text, reply.accepted_drafts) == ("Hi", 5)


@pytest.mark.parametrize(
    ("draft", "tried", "flag"),
    [("ngram", 6, "--spec-type"), ("small one.gguf", 3, "small one.gguf"), ("head", 0, None)],
)
def test_each_server_runs_with_and_without_a_drafter(plan, draft, tried, flag):
    arguments = ["m.gguf", "--draft", draft, "--llama-server", sys.executable]
    arguments += ["--llama-slots", "1", "--llama-flash-attention", "on"]
    planned, workloads = plan(*arguments)

    assert tuple(workloads) == DRAFTING_WORKLOADS
    names = [INSTEP, LLAMA_CPP, INSTEP_DRAFTING] + [LLAMA_CPP_DRAFTING] * tried
    assert [server.name for server in planned] == names
    assert planned[2].command == (*planned[0].command, "--draft", draft)
    assert all(flag in server.command for server in planned[3:])


def test_the_table_compares_a_drafter_with_none_and_with_llama_cpps():
    speeds = {INSTEP: 20, LLAMA_CPP: 10, INSTEP_DRAFTING: 50, LLAMA_CPP_DRAFTING: 25}
    samples = [
        Sample(
            round=1,
            server=server,
            settings="",
            workload="rewrite",
            measurement=Measurement(
                tokens_per_second=speed,
                seconds=1,
                median_first_token_seconds=0.1,
                prompt_tokens=16,
                completion_tokens=speed,
                cached_tokens=0,
                tokens_per_step=speed / 10,
            ),
            startup_seconds=1,
            resident_bytes=1,
        )
        for server, speed in speeds.items()
    ]
    table = markdown(summarize(samples))
    assert "| rewrite | instep, drafting | 5.00 | 2.50× | 2.00× |" in table
    assert "| rewrite | llama.cpp, drafting | 2.50 | 2.50× |  |" in table
