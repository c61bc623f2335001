"""A request for vectors is routed, moved, cancelled and refused like any other."""

import contextlib
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from instep._local.link import LocalLink
from instep_core.config import EngineConfig
from instep_core.messages import Progress, Started
from instep_router.dispatch.link import WorkerLostError
from instep_router.requests.packs import PACK_TOKENS
from instep_workers.worker import Worker
from tests.support.fake_worker import FakeWorker, serve, wait_until
from tests.support.router_client import RouterClient

TEXTS = [f"{number} " + "abcdefgh " * (number % 30) for number in range(100)]
BODY = {"input": TEXTS, "encoding_format": "base64"}


class PackWorker(FakeWorker):
    """Answers a job with rows of `value`, unless it is `held`."""

    held, value, width = False, 0.5, 72

    def _step(self, job, _):
        if self.held:
            return None
        del self.live[job.id]
        rows = np.full((len(job.pack.lengths), self.width), self.value, "<f4")
        return Progress(
            id=job.id, position=0, started=Started(0, 0), finish="stop", vectors=rows.tobytes()
        )


class DyingLink(LocalLink):
    """Passes on the result of one job, and is then lost."""

    answered = False

    async def receive(self):
        if self.answered:
            raise WorkerLostError("The worker died.")
        report = await super().receive()
        self.answered = bool(report.progress)
        return replace(report, progress=report.progress[:1])


@pytest.fixture
def start(folder):
    with contextlib.ExitStack() as stack:

        def start(*workers, **config):
            config |= {"model": str(folder("bert")), "served_model_name": "small"}
            served = stack.enter_context(serve(*workers, **config))
            return served, stack.enter_context(RouterClient(served))

        yield start


def test_a_worker_that_dies_changes_no_bit(folder, embedder, start, caplog):
    caplog.set_level(logging.INFO, "instep_router.observability.access_log")
    config = EngineConfig(model=str(folder("bert")), threads=1)
    with (
        contextlib.closing(DyingLink(Worker(config))) as dying,
        contextlib.closing(LocalLink(Worker(replace(config, step_tokens=64)))) as sound,
    ):
        served, client = start(dying, sound)
        reply = client.post("/v1/embeddings", json=BODY).json()

        assert client.metric("failovers_total", reason="crash", model="small") > 0
        assert client.metric("pooled_texts_total", model="small") == len(TEXTS)
        tokens = reply["usage"]["prompt_tokens"]
        assert client.metric("prompt_tokens_total", model="small") == tokens
        wait_until(lambda: served.server.router.idle)
    [logged] = [r for r in caplog.records if getattr(r, "route", "") == "POST /v1/embeddings"]
    assert (logged.code, logged.prompt_tokens, logged.workers) == ("ok", tokens, "w0,w1")
    assert logged.failovers > 0
    lone = embedder.post("/v1/embeddings", json=BODY).json()
    assert (reply["data"], reply["system_fingerprint"]) == (
        lone["data"],
        lone["system_fingerprint"],
    )


def test_many_texts_travel_in_few_jobs_and_are_spread(start):
    workers = PackWorker(max_context=320), PackWorker(max_context=320)
    _, client = start(*workers)
    tokens = client.post("/v1/embeddings", json=BODY).json()["usage"]["prompt_tokens"]

    counts = [len(worker.jobs) for worker in workers]
    assert sum(counts) <= tokens // PACK_TOKENS + 2
    assert abs(counts[0] - counts[1]) <= 1


def test_a_full_queue_refuses_and_a_caller_who_leaves_frees_it(start):
    worker = PackWorker()
    worker.held = True
    served, client = start(worker, max_jobs_per_worker=2)
    with client.open_request("/v1/embeddings", **BODY):
        wait_until(lambda: worker.live)
        assert client.post("/v1/embeddings", json={"input": "a"}).status_code == 429
    wait_until(lambda: served.server.router.idle)
    assert sorted(worker.cancelled) == sorted(job.id for job in worker.jobs)


def test_a_job_waits_for_a_worker_with_the_same_bits(start):
    first, other, same = PackWorker(), PackWorker(engine_id="other"), PackWorker()
    first.held = True
    served, client = start(first)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(client.post, "/v1/embeddings", json=BODY)
        wait_until(lambda: first.live)
        served.attach("w1", other)
        first.lost = True
        wait_until(lambda: served.server.router.pool.dispatcher.stranded)
        served.attach("w2", same)
        assert len(reply.result().json()["data"]) == len(TEXTS)
    assert (other.jobs, len(same.jobs)) == ([], len(first.jobs))


def test_a_wrong_result_is_an_error(start):
    _, client = start(worker := PackWorker())
    for worker.value, worker.width, words in [(np.nan, 72, "not a number"), (1, 71, "bytes of")]:
        reply = client.post("/v1/embeddings", json={"input": "a"})
        assert (reply.status_code, words in reply.text) == (500, True)
