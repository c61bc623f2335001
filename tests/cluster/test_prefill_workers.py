"""A real prefill worker hands its pages on through Ray, and is killed as it does."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from instep_workers.check.models.adapters import write_adapter
from tests.e2e.api import complete, is_idle, random_prompt
from tests.support.adapters import load
from tests.support.contexts import ok
from tests.support.local import serve_local
from tests.support.router_client import RouterClient
from tests.support.server import eventually, serve

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]

FLAGS = ("--prefill-workers", 1, "--threads", 1, "--cache-tokens", 2048, "--step-tokens", 4)
PROMPT = random_prompt(0, 1200)


def test_a_prefill_worker_that_dies_in_mid_transfer_costs_only_time(dense_model, tmp_path):
    with serve(dense_model, *FLAGS) as server, ThreadPoolExecutor(1) as pool:

        def loaded():
            return server.metrics()["instep_kv_loaded_bytes_total{source=peer}"]

        (folder,) = server.temp.glob("instep-*")
        assert not folder.stat().st_mode & 0o077, "Other users could read the object store."
        prefiller, decoder = server.workers()
        assert (prefiller["id"], prefiller["prefill_only"]) == ("prefill-0", True)
        process = psutil.Process(prefiller["pid"])
        process.suspend()
        answering = pool.submit(complete, server, PROMPT, 16)

        def some_arrived():
            """It runs in short turns, so it cannot finish between two looks."""
            process.resume()
            time.sleep(0.02)
            process.suspend()
            return loaded()

        eventually(some_arrived, pause=0.1)
        process.kill()
        interrupted = answering.result()
        assert 0 < interrupted.cached_tokens < len(PROMPT) - 1
        assert server.metrics()["instep_prefills_total{outcome=failed}"] == 1

        replacement, same_decoder = server.settled(2, without=["prefill-0"])
        assert replacement["prefill_only"] and same_decoder["pid"] == decoder["pid"]
        assert server.http.post("/v1/cache/reset").json() == {"workers": 2}
        whole = complete(server, PROMPT, 16)
        assert whole.cached_tokens == len(PROMPT) - 1
        assert whole == interrupted

        # Both workers fetch an adapter, and the base's pages for this prompt serve neither.
        ok(load(server.http, "sql", write_adapter(dense_model, tmp_path)))
        adapted = complete(server, PROMPT, 16, model="sql")
        assert adapted.cached_tokens == len(PROMPT) - 1 and adapted.logprobs != whole.logprobs
        with serve_local(dense_model, lora=(f"sql={tmp_path}",)) as one, RouterClient(one) as http:
            alone = complete(SimpleNamespace(http=http), PROMPT, 16, model="sql")
        assert (alone.cached_tokens, alone.logprobs) == (0, adapted.logprobs)
        eventually(lambda: is_idle(server))
        assert "Traceback" not in server.output()
