"""A stream moves between workers that have different numbers of ranks."""

import re
from contextlib import ExitStack, closing
from dataclasses import replace
from types import SimpleNamespace

import httpx
import psutil

from instep._local.link import LocalLink
from instep_core.config import EngineConfig
from instep_workers.worker import Worker
from tests.e2e.api import complete, join, random_prompt, stream
from tests.support.fake_worker import serve

TOKENS = 400


def test_a_stream_from_two_killed_ranks_ends_alike_on_one(dense_model):
    config = EngineConfig(model=str(dense_model), device="cpu", threads=1, cache_tokens=1024)
    prompt = random_prompt(0, 20)
    with ExitStack() as stack:
        single = stack.enter_context(closing(LocalLink(Worker(config))))
        before = set(psutil.Process().children())
        pair = stack.enter_context(closing(LocalLink(Worker(replace(config, tensor_parallel=2)))))
        (follower,) = {
            p for p in psutil.Process().children() if "rank_main" in str(p.cmdline())
        } - before
        served = stack.enter_context(serve(pair, model=str(dense_model)))
        http = stack.enter_context(httpx.Client(base_url=served.url, timeout=240, trust_env=False))
        server = SimpleNamespace(http=http)

        chunks = stream(server, prompt, TOKENS)
        seen = [next(chunks), next(chunks)]
        follower.kill()
        served.attach("w1", single)
        moved = join([*seen, *chunks])

        assert re.search(r'instep_failovers_total{.*reason="crash"} 1', http.get("/metrics").text)
        http.post("/v1/cache/reset").raise_for_status()
        cold = complete(server, prompt, TOKENS)
        assert (cold.cached_tokens, len(cold.tokens)) == (0, TOKENS)
        assert moved == cold
