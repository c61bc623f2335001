"""A real worker of an embedding model is killed under a request, and no vector changes."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from instep_workers.check.models.pooling import save_pooling_model
from tests.support.server import eventually, serve

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]

TEXTS = [f"{number} " + "abcdefgh " * (number % 30) for number in range(100)]


def test_its_texts_go_to_another_worker(tmp_path):
    flags = ("--workers", 2, "--threads", 1, "--stall-timeout", 300)
    with (
        serve(save_pooling_model(tmp_path, "bert"), *flags) as server,
        ThreadPoolExecutor() as pool,
    ):

        def embed():
            reply = server.http.post("/v1/embeddings", json={"input": TEXTS})
            return reply.raise_for_status().json()["data"]

        victim, _ = server.settled(2)
        # Frozen, it cannot finish its share before it is killed.
        os.kill(victim["pid"], signal.SIGSTOP)
        disturbed = pool.submit(embed)
        eventually(lambda: server.metrics()["instep_prompt_tokens_total"])
        os.kill(victim["pid"], signal.SIGKILL)

        assert disturbed.result() == embed()
        assert server.metrics()["instep_failovers_total{reason=crash}"] > 0
