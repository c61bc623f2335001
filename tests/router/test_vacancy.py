"""Requests wait while the only worker makes room for its successor."""

from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.support.fake_worker import FakeWorker, serve, wait_until


def test_requests_wait_for_a_successor_within_bounds():
    with (
        serve(FakeWorker(), max_jobs_per_worker=1) as served,
        httpx.Client(base_url=served.url, trust_env=False, timeout=30) as http,
        ThreadPoolExecutor(1) as threads,
    ):
        pool = served.server.router.pool

        def ask():
            return http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1})

        served.submit(pool.drain("w0", 1, successor_within=600)).result()
        assert http.get("/health").is_success
        waiting = threads.submit(ask)
        wait_until(lambda: pool.vacancy._waiting)
        assert ask().status_code == 429
        served.attach("w1", FakeWorker(engine_id="next"))
        assert waiting.result().json()["system_fingerprint"] == served.fingerprint("w1")

        served.submit(pool.drain("w1", 1, successor_within=0.05)).result()
        assert ask().status_code == 503
        assert http.get("/health").status_code == 503
