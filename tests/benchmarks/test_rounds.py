import asyncio
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from benchmarks.machine import Machine
from benchmarks.measure import Measurement
from benchmarks.programs import INSTEP, LLAMA_CPP, OPENVINO, VLLM
from benchmarks.record import open_record, save
from benchmarks.report import markdown
from benchmarks.results import summarize
from benchmarks.roofline import Shape
from benchmarks.rounds import Pin, Sample, run_rounds
from benchmarks.servers import Server, running
from benchmarks.workloads import COST_WORKLOADS, WORKLOADS
from instep._bench.errors import BenchmarkError

SINGLE, PREFILL = WORKLOADS[:2]


def toy(name, *flags):
    return Server(
        name=name,
        settings=" ".join(flags),
        command=(sys.executable, str(Path(__file__).with_name("toy_server.py")), *flags),
        port_flags=("--port",),
        tokenize_body=lambda text: {"text": text},
    )


def toys_alive():
    children = psutil.Process().children(recursive=True)
    return sum("toy_server.py" in " ".join(child.cmdline()) for child in children)


def run(servers, workloads, rounds=1, **more):
    async def collect():
        samples = []
        async for sample in run_rounds(servers, workloads, rounds, **more):
            assert toys_alive() == 1
            samples.append(sample)
        return samples

    return asyncio.run(collect())


def test_servers_take_turns_and_each_workload_keeps_its_best_settings():
    servers = [toy(INSTEP), *(toy(LLAMA_CPP, "--slow-prompt", n) for n in ("16", "2048"))]
    samples = run(servers, [SINGLE, PREFILL], rounds=2)

    assert [sample.round for sample in samples] == [1] * 6 + [2] * 4
    assert [(s.server, s.settings, s.workload) for s in samples[6:]] == [
        (INSTEP, "", "single"),
        (INSTEP, "", "prefill"),
        (LLAMA_CPP, "--slow-prompt 16", "prefill"),
        (LLAMA_CPP, "--slow-prompt 2048", "single"),
    ]
    assert all(sample.resident_bytes > 2**20 for sample in samples)
    assert toys_alive() == 0


def test_a_server_that_does_less_work_spoils_the_run():
    with pytest.raises(BenchmarkError, match="16 tokens in and 100 out; expected 16 and 128"):
        run([toy(INSTEP, "--longest-answer", "100")], [SINGLE])
    assert toys_alive() == 0


def test_servers_with_different_tokenizers_are_not_compared():
    with pytest.raises(BenchmarkError, match="same model"):
        run([toy(INSTEP), toy(LLAMA_CPP, "--first-token", "1")], [SINGLE])


def test_a_server_that_cannot_start_shows_its_log():
    async def start():
        async with running(toy(INSTEP, "--misspelt")):
            pass

    with pytest.raises(BenchmarkError, match=r"(?s)status 2.*unrecognized arguments"):
        asyncio.run(start())


def samples_of(speeds):
    return [
        Sample(
            round=number,
            server=server,
            settings=settings,
            workload=SINGLE.name,
            measurement=Measurement(
                tokens_per_second=speed,
                seconds=128 / speed,
                median_first_token_seconds=0.1,
                prompt_tokens=16,
                completion_tokens=128,
                cached_tokens=0,
            ),
            startup_seconds=number,
            resident_bytes=number * 2**20,
        )
        for (server, settings), rounds in speeds.items()
        for number, speed in enumerate(rounds, 1)
    ]


def test_the_table_has_medians_spread_and_the_ratio_to_the_best_settings():
    speeds = {(INSTEP, "a"): [60, 90, 66], (LLAMA_CPP, "b"): [10], (LLAMA_CPP, "c"): [40, 44, 50]}
    table = markdown(summarize(samples_of(speeds)))
    assert "| 1 stream: 16 in, 128 out | 66.0 (60.0–90.0) | 44.0 (40.0–50.0) | 1.50× |" in table
    assert "| single | llama.cpp | `c` | 3 | 2.0 s | 3 MiB |" in table


def test_the_table_has_the_limit_and_the_perplexities_of_the_settings_shown():
    speeds = {(INSTEP, "a"): [60], (VLLM, "b"): [10], (OPENVINO, "c"): [20], (OPENVINO, "d"): [30]}
    shape = Shape(layer_weights=10, head_weights=0, weight_bytes=10, query_width=0, key_width=0)
    machine = Machine(processor="", threads=1, bytes_per_second=800, operations_per_second=1e9)
    scores = {INSTEP: {"a": 8.0}, VLLM: {"b": "it refused."}, OPENVINO: {"c": 7.0, "d": 8.25}}
    table = markdown(summarize(samples_of(speeds), shape, machine), scores)
    assert "| 30.0 (30.0–30.0) | 2.00× | 80.0 | 75% |" in table
    assert "| Perplexity | 8.000 |  | 8.250 |" in table
    assert "No perplexity for vllm: it refused." in table


def test_a_pin_spares_settings_and_a_resumed_run_repeats_nothing():
    servers = [toy(LLAMA_CPP, "--longest-answer", n) for n in ("500", "5000")]
    pins = [Pin(["single"], "--longest-answer 500")]
    first = run(servers, [SINGLE], pins=pins)
    later = run(servers, [SINGLE], rounds=2, pins=pins, earlier=first)
    assert [(s.round, s.settings) for s in first + later] == [
        (1, "--longest-answer 500"),
        (2, "--longest-answer 500"),
    ]


def test_saved_samples_are_neither_lost_nor_mixed_with_another_setup(tmp_path):
    path, server = tmp_path / "results.json", replace(toy(LLAMA_CPP), weights="small.gguf")
    record = open_record("model", [server], 2, path, resume=False)
    record.samples.extend(run([server], [SINGLE]))
    save(record, path)

    assert open_record("model", [server], 2, path, resume=True) == record
    with pytest.raises(BenchmarkError, match="Add --resume"):
        open_record("model", [server], 2, path, resume=False)
    with pytest.raises(BenchmarkError, match="2 for the threads; expected 1"):
        open_record("model", [server], 1, path, resume=True)
    with pytest.raises(BenchmarkError, match=r"small.gguf for llama.cpp's weights"):
        open_record("model", [replace(server, weights="large.gguf")], 2, path, resume=True)
    save(replace(record, machine=replace(record.machine, processor="an abacus")), path)
    with pytest.raises(BenchmarkError, match="an abacus for the processor"):
        open_record("model", [server], 2, path, resume=True)


def test_a_peers_preloaded_library_and_draft_model_are_recorded(plan, tmp_path):
    python, drafter = tmp_path / "bin" / "python", tmp_path / "small.gguf"
    for path in (python, drafter, tmp_path / "lib" / "libiomp5.so"):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    planned, _ = plan("model", "--vllm-python", str(python), "--server", VLLM)
    assert planned[0].settings == "LD_PRELOAD=libiomp5.so --dtype bfloat16"
    planned, _ = plan("large.gguf", "--llama-server", sys.executable, "--draft", str(drafter))
    assert planned[-1].weights == "large.gguf with small.gguf (0 bytes)"


def test_gaps_are_not_measured_where_the_long_prompt_has_no_slot():
    gap = COST_WORKLOADS[0]
    assert run([replace(toy(LLAMA_CPP), slots=gap.streams)], [gap], rounds=2) == []


def test_a_gguf_model_goes_to_both_servers_as_it_is(plan, tmp_path):
    gguf = str(tmp_path / "my model.gguf")
    planned, _ = plan(gguf, "--llama-server", sys.executable)

    assert [server.name for server in planned] == [INSTEP] + [LLAMA_CPP] * 4
    assert all(gguf in server.command for server in planned)
    assert "--quantize" not in planned[0].command


def test_vllm_runs_in_both_precisions_and_reports_no_usage(plan):
    planned, _ = plan("model", "--vllm-python", sys.executable, "--server", VLLM)
    assert [server.command[-1] for server in planned] == ["bfloat16", "float32"]
    assert {server.environment["VLLM_NO_USAGE_STATS"] for server in planned} == {"1"}
