import asyncio
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.measure import run_workload
from benchmarks.programs import INSTEP, OPENVINO, OPENVINO_SETTINGS, openvino_server
from benchmarks.servers import running
from benchmarks.workloads import COST_WORKLOADS, Workload, source_text
from instep._bench.client import question
from instep._bench.errors import BenchmarkError

# Answers each pair of requests in reverse order, and dies at the route "/die".
TOY = """
import json, sys
def reply(number, route, body):
    usage = {"prompt_tokens": 1, "completion_tokens": 1}
    event = json.dumps({"choices": [{"text": route, "finish_reason": "stop"}], "usage": usage})
    print(json.dumps([number, [[7.0, "data: " + event]]]), flush=True)
requests = map(json.loads, sys.stdin)
reply(*next(requests))
reply(*next(requests))
for first in requests:
    if first[1] == "/die":
        sys.exit("out of memory")
    reply(*next(requests))
    reply(*first)
"""


def toy(script):
    server = openvino_server(Path(sys.executable), Path("export"), "", threads=1)
    return replace(server, command=(sys.executable, "-c", script))


def test_it_joins_the_run_when_named_and_reports_no_usage(plan, tmp_path):
    named = "--openvino-python", sys.executable, "--openvino-model", str(tmp_path)
    (own, *peers), _ = plan("model", *named, "--threads", "3")
    assert own.name == INSTEP
    assert [(s.name, s.settings) for s in peers] == [(OPENVINO, s) for s in OPENVINO_SETTINGS]
    assert all("INFERENCE_NUM_THREADS=3" in server.command for server in peers)
    assert all(server.environment["OPENVINO_TELEMETRY_OPTOUT"] == "1" for server in peers)


def test_replies_through_a_pipe_find_their_requests_and_keep_their_times():
    async def ask():
        async with running(toy(TOY)) as live:
            return await asyncio.gather(*map(live.client.endpoint.send, ("/one", "/two")))

    one, two = asyncio.run(ask())
    assert b"/one" in one.body
    assert b"/two" in two.body
    assert one.pieces[0][0] == 7


@pytest.mark.parametrize(
    "script", [TOY, "raise SystemExit('out of memory')"], ids=["late", "early"]
)
def test_a_driver_that_dies_shows_its_log(script):
    async def ask():
        async with running(toy(script)) as live:
            await live.client.endpoint.send("/die")

    with pytest.raises(BenchmarkError, match=r"(?s)exited.*out of memory"):
        asyncio.run(ask())


@pytest.mark.peers
def test_the_real_pipeline_runs_each_kind_of_workload():
    python, model = os.environ.get("OPENVINO_PYTHON"), os.environ.get("OPENVINO_MODEL")
    if not (python and model):
        pytest.skip("needs OPENVINO_PYTHON and OPENVINO_MODEL")
    turns = Workload(name="t", streams=2, turns=2, new_tokens=8, output_tokens=4, shared_tokens=40)
    gap = Workload(name="g", streams=1, new_tokens=8, output_tokens=24, intruder_tokens=64)
    schema = next(workload for workload in COST_WORKLOADS if workload.name == "schema")
    capital = question("What is the capital of France?")

    async def check():
        async with running(openvino_server(Path(python), Path(model), "", threads=1)) as live:
            client, text = live.client, await live.tokenize(source_text(2000))
            measured = await run_workload(turns, text, client, live.tokenize)
            assert measured.completion_tokens == 16
            assert 0 < measured.median_first_token_seconds < measured.seconds
            assert (await run_workload(gap, text[200:], client, live.tokenize)).p99_gap_seconds
            greedy = await client.chat(capital, 64, temperature=0)
            assert "Paris" in greedy.text
            assert len(greedy.arrivals) == greedy.completion_tokens < 64
            assert (await client.chat(capital, 8, temperature=5, seed=1)).text not in greedy.text
            assert (await client.chat(capital, 4, **schema.options)).text.startswith("[")

    asyncio.run(check())
