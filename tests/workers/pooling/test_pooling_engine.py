"""The pooling engine's bits, its queue and its failures."""

import json
from dataclasses import replace

import numpy as np
import pytest

from instep_core.config import EngineConfig
from instep_core.errors import (
    ConfigError,
    ContextLengthError,
    DeviceFaultError,
    EngineError,
    InvalidRequestError,
)
from instep_core.messages import Cancel, Isolate, Pack, Release
from instep_kernels.cpu.backend import CpuBackend, supported_isas
from instep_workers.check.case import CheckError
from instep_workers.check.models.pooling import (
    NORMALIZE,
    POOLING_MODELS,
    dense,
    pooled_by,
    save_pooling_model,
)
from instep_workers.check.models.text import SMALL_VOCAB, random_prompt, save_model
from instep_workers.check.pooling import check_pooling, pack_job, run_jobs
from instep_workers.startup.pooling import start_pooling_engine
from instep_workers.worker import Worker
from tests.support.engines import fresh_engine
from tests.support.pooling import pooling_engine

TEXTS = [random_prompt(length, length) for length in (5, 290, 1, 16, 33, 17, 48)]
JOB = pack_job("job", TEXTS)
POISON = 0
"""A token that `random_prompt` never has."""


def steps(engine):
    while engine.busy:
        yield from engine.step()


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        *((name, {}) for name in POOLING_MODELS),
        *((name, {"quantize": "q8_0"}) for name in ("mpnet", "qwen3-embedder")),
        ("bert", {"dtype": "bfloat16"}),
    ],
)
def test_a_result_has_the_same_bits_in_any_batch(pooling_model, name, precision):
    model = pooling_model(name)
    engine = pooling_engine(model, **precision)
    jobs = [pack_job(str(index), [text], pairs=True) for index, text in enumerate(TEXTS)]
    alone = [run_jobs(engine, [job]) for job in jobs]
    assert len(set(alone)) == len(TEXTS)

    assert run_jobs(engine, jobs) == b"".join(alone)
    assert engine.load().steps_total == len(TEXTS) + 1
    assert run_jobs(engine, [pack_job("all", TEXTS[::-1], pairs=True)]) == b"".join(alone[::-1])
    other = pooling_engine(model, threads=3, step_tokens=40, max_running=2, **precision)
    assert run_jobs(other, [pack_job("all", TEXTS, pairs=True)]) == b"".join(alone)
    assert other.load().steps_total == 6


@pytest.mark.parametrize(
    ("name", "precision"), [("bert-dense", {}), ("mpnet", {"quantize": "q8_0"})]
)
def test_every_instruction_set_gives_the_same_bits(pooling_model, name, precision):
    engines = (
        pooling_engine(pooling_model(name), isa=isa, **precision) for isa in supported_isas()
    )
    assert len({run_jobs(engine, [JOB]) for engine in engines}) == 1


def test_the_check_passes_and_notices_a_bit_that_follows_the_batch(tmp_path):
    class Unsteady(CpuBackend):
        def compile(self, forward, cache=None):
            program = super().compile(forward, cache)
            return lambda batch: [program(batch)[0] * (1 + 2**-22 * (len(batch.spans) > 1))]

    assert "equal bits" in check_pooling(CpuBackend(), "mpnet", tmp_path / "sound")
    with pytest.raises(CheckError, match="other bits in a batch"):
        check_pooling(Unsteady(), "mpnet", tmp_path / "unsteady")


def test_a_job_spans_steps_and_reports_its_load(pooling_model):
    engine = pooling_engine(pooling_model("bert"), step_tokens=64)
    engine.submit(replace(JOB, age=5))
    load = engine.load()
    assert (load.waiting, load.running, load.uncomputed_tokens) == (1, 0, 410)
    assert load.queue_seconds >= 5

    assert engine.step() == []
    load = engine.load()
    assert (load.waiting, load.running, load.uncomputed_tokens) == (0, 1, 405)
    (done,) = steps(engine)
    assert (done.finish, len(done.vectors)) == ("stop", 7 * 72 * 4)
    assert done.started.queue_seconds >= 5
    assert (engine.load().running, engine.load().computed_tokens_total) == (0, 410)


def test_a_cancelled_job_takes_no_more_steps(pooling_model):
    engine = pooling_engine(pooling_model("bert"), step_tokens=64)
    engine.submit(JOB)
    engine.step()
    engine.cancel(JOB.id)
    assert not engine.busy
    assert engine.step() == []
    assert engine.load().computed_tokens_total == len(TEXTS[0])


def test_short_and_urgent_jobs_go_first_but_none_starves(pooling_model):
    engine = pooling_engine(pooling_model("bert"), step_tokens=1)
    bulk = [TEXTS[1]] * 7
    engine.submit(pack_job("bulk", bulk))
    engine.submit(pack_job("query", TEXTS[:1]))
    engine.submit(pack_job("old", bulk, age=30))
    engine.submit(pack_job("urgent", bulk, priority=-1))
    assert [each.id for each in steps(engine)] == ["old", "urgent", "query", "bulk"]


def test_requests_take_turns(pooling_model):
    engine = pooling_engine(pooling_model("bert"), step_tokens=1)
    for name, age in (("first", 60), ("second", 30)):
        for index in range(2):
            engine.submit(pack_job(f"{name}-{index}", TEXTS[:1], age=age))
    assert [each.id for each in steps(engine)] == ["first-0", "second-0", "first-1", "second-1"]


@pytest.mark.parametrize(
    ("job", "kind", "words"),
    [
        (replace(JOB, pack=None), InvalidRequestError, "generates nothing"),
        (replace(JOB, adapter="digest"), InvalidRequestError, "adapters"),
        (replace(JOB, pack=Pack((5, 6))), InvalidRequestError, "do not match"),
        (replace(JOB, pack=replace(JOB.pack, unpooled=1)), InvalidRequestError, "no tokens"),
        (pack_job("job", [(5,), ()]), InvalidRequestError, "no tokens"),
        (pack_job("job", [(5, SMALL_VOCAB)]), InvalidRequestError, f"id {SMALL_VOCAB}"),
        (pack_job("job", [(5,) * 321]), ContextLengthError, "at most 320"),
    ],
)
def test_a_bad_job_is_refused_and_the_others_go_on(pooling_model, job, kind, words):
    engine = pooling_engine(pooling_model("mpnet"))
    engine.submit(job)
    engine.submit(pack_job("longest", [(5,) * 320]))
    refused, answered = steps(engine)
    assert type(refused.error) is kind
    assert words in str(refused.error)
    assert answered.vectors


def test_a_model_that_generates_refuses_texts_to_pool(small_model):
    engine = fresh_engine(small_model("llama")).engine
    engine.submit(JOB)
    assert "no embedder" in str(engine.step()[0].error)


def raises(rows):
    raise RuntimeError("poisoned")


@pytest.mark.parametrize(
    ("fault", "words"), [(raises, "poisoned"), (lambda x: x * np.nan, "finite")]
)
def test_a_text_that_breaks_a_step_fails_only_its_own_job(pooling_model, fault, words):
    engine = pooling_engine(pooling_model("bert"))
    expected, run = run_jobs(engine, [JOB]), engine.runner.run

    def faulty(texts):
        pairs = zip(texts, run(texts), strict=True)
        return [fault(row) if POISON in text.tokens else row for text, row in pairs]

    engine.runner.run = faulty
    engine.submit(JOB)
    engine.submit(pack_job("bad", [(5,), (POISON,), (POISON,), (6,)]))
    failed, answered = steps(engine)
    assert isinstance(failed.error, EngineError)
    assert words in str(failed.error)
    assert answered.vectors == expected


def test_a_device_fault_stops_the_engine(pooling_model):
    def lost(texts):
        raise DeviceFaultError("lost")

    engine = pooling_engine(pooling_model("bert"))
    engine.runner.run = lost
    engine.submit(JOB)
    with pytest.raises(DeviceFaultError):
        engine.step()


def test_a_worker_answers_cancels_and_isolates(pooling_model):
    model = pooling_model("bert")
    worker = Worker(EngineConfig(model=str(model), device="cpu", threads=2))
    link = worker.connect()

    def await_(field):
        while not (found := getattr(worker.receive(link, 60), field)):
            pass
        return found

    try:
        worker.send(link, [pack_job("dropped", TEXTS[:1]), Cancel("dropped"), Isolate(JOB.id)])
        assert await_("replies")[0].id == JOB.id
        worker.send(link, [JOB])
        (done,) = await_("progress")
        worker.send(link, [Release(JOB.id)])
        assert done.vectors == run_jobs(pooling_engine(model), [JOB])
        assert worker.load().computed_tokens_total == len(JOB.prompt)
    finally:
        worker.close()


def test_the_engine_id_names_what_decides_a_vector(tmp_path):
    def engine_id(*modules, **settings):
        folder = save_pooling_model(tmp_path / str(len(list(tmp_path.iterdir()))), "bert", modules)
        config = EngineConfig(model=str(folder), **settings)
        return start_pooling_engine(config, CpuBackend())[1].engine_id

    mean = pooled_by("mean")
    ids = [
        engine_id(mean),
        engine_id(mean, quantize="q8_0"),
        engine_id(pooled_by("max")),
        engine_id(mean, NORMALIZE),
        engine_id(mean, dense(72, 8)),
        engine_id(mean, dense(72, 9)),
        engine_id(mean, dense(72, 8, "Identity")),
    ]
    assert len(set(ids)) == len(ids)
    assert engine_id(mean, step_tokens=7, max_context=50, threads=2) == ids[0]


@pytest.mark.parametrize(
    "setting", [{"tensor_parallel": 2}, {"draft": "ngram"}, {"kv_host_memory": 2**20}]
)
def test_settings_for_generation_are_refused(pooling_model, setting):
    with pytest.raises(ConfigError, match=f"Leave out --{next(iter(setting)).replace('_', '-')}"):
        pooling_engine(pooling_model("bert"), **setting)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"position_embedding_type": "alibi"}, "position_embedding_type 'alibi'"),
        ({"is_decoder": True}, "is_decoder"),
        ({"num_hidden_layers": 1}, "encoder.layer.1"),
        ({"num_attention_heads": 5}, "5 whole heads"),
    ],
)
def test_an_encoder_that_would_give_wrong_vectors_is_refused(tmp_path, change, words):
    path = save_pooling_model(tmp_path, "bert") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ConfigError, match=words):
        pooling_engine(tmp_path)


@pytest.mark.parametrize("family", ["lfm2", "gemma4_shared"])
def test_a_decoder_whose_layers_cannot_share_a_scratch_cache_is_refused(tmp_path, family):
    save_pooling_model(tmp_path, "qwen3-embedder")
    save_model(tmp_path, family)
    with pytest.raises(ConfigError, match="recurrent layers, or layers that share keys"):
        pooling_engine(tmp_path)
