"""A real worker, with its threads, asks for an adapter and loads it beside its steps."""

import threading
from contextlib import closing
from dataclasses import replace

import numpy as np

from instep_core.config import EngineConfig
from instep_core.messages import Ack, AdapterContent, Job, LoadAdapter
from instep_workers.engine import adapter_memory
from instep_workers.worker import Worker
from tests.support.engines import SAMPLED, fresh_engine, random_prompt, score_bits
from tests.support.lora_files import random_adapter


def test_streams_go_on_while_an_adapter_is_fetched_and_loaded(text_model, tmp_path, monkeypatch):
    adapter, may_load = random_adapter(text_model, tmp_path), threading.Event()
    data, read = np.frombuffer(adapter.data, np.uint8), adapter_memory.adapter_weights
    job = Job(id="adapted", prompt=random_prompt(20), sampling=SAMPLED, adapter=adapter.digest)
    expected = fresh_engine(text_model).generate(job.prompt, SAMPLED, adapter=adapter)
    monkeypatch.setattr(adapter_memory, "adapter_weights", lambda *x: may_load.wait() and read(*x))

    def until(condition):
        reports = [worker.receive(link, 60)]
        while not condition(reports[-1]):
            reports.append(worker.receive(link, 60))
        return reports

    def finished(report):
        return any(progress.finish for progress in report.progress)

    config = EngineConfig(model=str(text_model), cache_tokens=512, threads=1, lora_memory=2**20)
    with closing(Worker(config)) as worker:
        assert worker.info.adapter_memory == 2**20
        link = worker.connect()
        worker.send(link, [job])
        assert until(lambda report: report.wanted)[-1].wanted == (adapter.digest,)
        base = replace(job, id="base", adapter="")
        worker.send(link, [AdapterContent(adapter.digest, data), base])
        try:
            assert until(finished)[-1].load.awaiting_adapters == 1
        finally:
            may_load.set()
        reports = until(finished)
        scores = [score for report in reports for x in report.progress for score in x.scores]
        assert score_bits(scores) == score_bits(expected.scores)
        assert reports[-1].load.adapters == (adapter.digest,)

        worker.send(link, [LoadAdapter("held", adapter.digest), LoadAdapter("other", "0" * 64)])
        assert until(lambda report: report.wanted)[-1].replies == (Ack("held"),)
        worker.send(link, [AdapterContent("0" * 64, data)])
        [reply] = until(lambda report: report.replies)[-1].replies
        assert "damaged on the way" in str(reply.error)
