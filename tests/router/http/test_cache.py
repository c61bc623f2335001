"""Salts, emptying the cache, asking what is in it, and what the metrics say of it."""

import grpc
import pytest

from instep_core.errors import UnavailableError
from instep_core.kv_messages import SourceLoad
from instep_core.messages import Probe, ResetCache
from instep_proto.v1.cluster_pb2 import ResetCacheRequest
from instep_proto.v1.cluster_pb2_grpc import ClusterServiceStub
from instep_router.types.request import Encoded
from tests.support.fake_worker import FakeWorker, wait_until
from tests.support.router_client import events


def test_the_salt_reaches_the_worker(client, worker):
    client.chat(max_tokens=1, cache_salt="tenant")
    client.complete(max_tokens=1)
    assert [job.cache_salt for job in worker.jobs] == ["tenant", ""]
    assert client.complete(cache_salt="s" * 257).json()["error"]["param"] == "cache_salt"


def test_both_fronts_empty_every_workers_cache(served, client, worker):
    served.attach("w1", other := FakeWorker())
    assert client.post("/v1/cache/reset").json() == {"workers": 2}
    with grpc.insecure_channel(served.grpc_target, [("grpc.enable_http_proxy", 0)]) as channel:
        assert ClusterServiceStub(channel).ResetCache(ResetCacheRequest()).workers == 2
    assert list(map(type, worker.questions + other.questions)) == [ResetCache] * 4


def test_a_reset_waits_for_each_worker_unless_it_is_lost(served, worker):
    served.attach("w1", slow := FakeWorker())
    slow.answers_questions = False
    reset = served.submit(served.server.router.reset_cache())
    wait_until(lambda: slow.questions)
    with pytest.raises(TimeoutError):
        reset.result(0.05)
    slow.lost = True
    assert reset.result(10) == 1


def test_a_silent_worker_fails_a_reset(own_server):
    worker = FakeWorker()
    worker.answers_questions = False
    served, _ = own_server(worker, command_timeout=0.05)
    with pytest.raises(UnavailableError, match="did not answer"):
        served.submit(served.server.router.reset_cache()).result(10)


def test_a_probe_gives_the_best_workers_count(served, worker):
    served.attach("w1", warm := FakeWorker())
    worker.cached_tokens, warm.cached_tokens = 1, 2
    asked = served.server.router.cached_tokens(Encoded((5, 6, 7)), "tenant")
    assert served.submit(asked).result(10) == 2
    (probe,) = warm.questions
    assert probe == Probe(id=probe.id, prompt=(5, 6, 7), cache_salt="tenant")


def test_usage_adds_up_the_drafts_of_every_choice(client, worker):
    worker.drafts_per_report = (2, 1)
    expected = {"accepted_prediction_tokens": 12, "rejected_prediction_tokens": 6}
    expected["reasoning_tokens"] = 0
    whole = client.chat(max_tokens=3, n=2).json()
    streamed = client.chat(max_tokens=3, n=2, stream=True, stream_options={"include_usage": True})
    for reply in (whole, events(streamed)[-1]):
        assert reply["usage"]["completion_tokens_details"] == expected


def test_counters_of_caches_and_drafts_outlive_their_worker(own_server):
    served, client = own_server()
    for chain in ((5,), (7, 3)):
        served.attach("w0", worker := FakeWorker())
        for factor in (1, 2):
            worker.totals = {
                "snapshot_bytes": 100 * factor,
                "missed_tokens_total": (("evicted", 10 * factor),),
                "proposed_drafts_total": tuple(count * factor for count in chain),
                "accepted_drafts_total": (factor,),
                "drafter_failures_total": factor,
            }
            client.complete(max_tokens=1)

    assert client.metric("snapshot_bytes") == 200
    assert client.metric("missed_prompt_tokens_total", reason="evicted") == 40
    assert client.metric("missed_prompt_tokens_total", reason="no_snapshot") == 0
    assert [client.metric("draft_tokens_proposed_total", position=p) for p in "12"] == [24, 6]
    assert client.metric("draft_tokens_accepted_total", position="1") == 4
    assert client.metric("drafter_failures_total") == 4
    assert client.get("/v1/cluster").json()["workers"][0]["missed_tokens_total"] == {"evicted": 20}


def test_counters_of_tiers_outlive_their_worker(own_server):
    served, client = own_server()
    for _ in range(2):
        served.attach("w0", worker := FakeWorker())
        for factor in (1, 2):
            disk = SourceLoad(
                source="disk",
                loaded_tokens_total=64 * factor,
                save_seconds_total=0.25 * factor,
                failures_total=(("damaged", factor),),
                used_bytes=100 * factor,
                capacity_bytes=1000,
            )
            peers = SourceLoad(source="peer", loaded_tokens_total=factor)
            worker.totals = {"sources": (disk, peers), "loading": 3}
            client.complete(max_tokens=1)

    loaded = [client.metric("kv_loaded_tokens_total", source=s) for s in ("host", "disk", "peer")]
    assert loaded == [0, 256, 4]
    assert client.metric("kv_save_seconds_total", source="disk") == 1
    assert client.metric("kv_block_failures_total", source="disk", reason="damaged") == 4
    assert client.metric("kv_tier_used_bytes", tier="disk", worker="w0") == 200
    assert client.metric("kv_tier_capacity_bytes", tier="disk", worker="w0") == 1000
    assert client.metric("requests_loading") == 3
    sources = client.get("/v1/cluster").json()["workers"][0]["sources"]
    assert sources["disk"]["failures_total"] == {"damaged": 2}
