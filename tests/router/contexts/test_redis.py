"""Contexts in a real Redis, which each test starts for itself."""

import base64
import contextlib
import hashlib
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from redis import exceptions
from redis.asyncio import Redis

from instep_core.errors import ConfigError
from instep_router.access.config import read_access
from instep_router.contexts import redis_link, service
from instep_router.contexts import store as leases
from instep_router.contexts.redis_backend import RedisBackend
from tests.support.contexts import CONTEXTS, ContextClient, ok, refusal
from tests.support.fake_worker import FakeWorker, serve, wait_until
from tests.support.infill import save_infill_model
from tests.support.redis_server import PASSWORD, Server
from tests.support.router_client import HELLO
from tests.support.vision import save_vision_model

pytestmark = pytest.mark.redis


@pytest.fixture
def store(tmp_path):
    with Server(tmp_path) as server:
        yield server


@pytest.fixture
def router(store):
    @contextlib.contextmanager
    def start(worker=None, **config):
        with (
            serve(worker or FakeWorker(), context_store=store.url, **config) as served,
            ContextClient(served) as client,
        ):
            yield client

    return start


def test_a_conversation_goes_on_after_a_restart(router):
    with router() as client:
        name = client.create(messages=HELLO, cache_salt="tenant")
    with router(worker := FakeWorker()) as client:
        client.do(name, "append", messages=HELLO)
        client.do(name, "generate", max_tokens=2)
        assert client.tokens(name) == [*client.chat_tokens(HELLO * 2), 100, 101]
        assert worker.jobs[-1].cache_salt == "tenant"
        ok(client.delete(f"{CONTEXTS}/{name}"))
        refusal(client.get(f"{CONTEXTS}/{name}"), 404)


def test_a_context_belongs_to_its_key_on_every_router(router, store):
    with router(access=read_access(api_key="ann,bob")) as client:
        client.headers["Authorization"] = "Bearer ann"
        client.create(id="diary", tokens=[5])
    owner = hashlib.sha256(b"instep-key:ann").hexdigest()[:32]
    assert store.client.keys("instep:context:*") == [f"instep:context:{owner}/diary".encode()]

    with router(access=read_access(api_key="cy,bob,ann")) as client:
        client.headers["Authorization"] = "Bearer bob"
        refusal(client.get(f"{CONTEXTS}/diary"), 404)
        client.headers["Authorization"] = "Bearer ann"
        assert client.tokens("diary") == [5]
    with router() as client:
        refusal(client.get(f"{CONTEXTS}/diary"), 404)
        refusal(client.get(f"{CONTEXTS}/{owner}%2Fdiary"), 404)
        refusal(client.post(CONTEXTS, json={"id": f"{owner}/diary"}), 400)


def test_writers_on_two_routers_never_interleave(router):
    slow = FakeWorker()
    slow.step_seconds = 0.005
    with router(slow) as one, router() as other, ThreadPoolExecutor(8) as pool:
        name = one.create(tokens=[7])

        def write(index):
            if index % 2:
                return other.do(name, "append", tokens=[index] * 3)["length"], [index] * 3
            return one.do(name, "generate", max_tokens=3)["length"], [100, 101, 102]

        written = sorted(pool.map(write, range(40)))
        assert [length for length, _ in written] == list(range(4, 122, 3))
        assert other.tokens(name) == [7, *(token for _, tokens in written for token in tokens)]


def test_a_lease_is_renewed_and_a_lost_one_cannot_write(router, store, monkeypatch):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 1.0)
    monkeypatch.setattr(service, "WRITE_PATIENCE", 2.5)
    with router(worker := FakeWorker()) as one, router() as other, ThreadPoolExecutor() as pool:
        name = one.create(tokens=[7])
        worker.hold_after = 1
        stalled = pool.submit(one.call, name, "generate", max_tokens=3)
        wait_until(lambda: any(job.sampling.max_tokens for job in worker.jobs))
        assert "is busy" in refusal(other.call(name, "append", tokens=[8]), 409)

        assert store.client.delete(f"instep:lease:{name}") == 1  # As if its router had frozen.
        other.do(name, "append", tokens=[9])
        worker.hold_after = None
        assert "lost its hold" in refusal(stalled.result(), 409)
        assert one.tokens(name) == [7, 9]


def test_a_dead_routers_lease_runs_out(router, store, monkeypatch):
    async def nothing(*_):
        pass

    with router() as client:
        with monkeypatch.context() as dying:
            dying.setattr(leases, "LEASE_SECONDS", 2.0)
            dying.setattr(RedisBackend, "release", nothing)
            name = client.create(tokens=[7])
        assert store.client.exists(f"instep:lease:{name}")
        assert client.do(name, "append", tokens=[8])["length"] == 2


def test_a_cancelled_stream_is_read_exactly_on_another_router(router):
    with router(worker := FakeWorker()) as one, router() as other:
        name = one.create(tokens=[7])
        worker.hold_after = 1
        with one.stream("POST", f"{CONTEXTS}/{name}/generate", json={"stream": True}) as stream:
            next(stream.iter_lines())
        assert other.tokens(name) == [7, 100]


def test_count_and_idle_time_are_limited(router):
    with router(max_contexts=1, context_idle_timeout=1.0) as client:
        name = client.create()
        assert "--max-contexts" in refusal(client.post(CONTEXTS), 429)
        time.sleep(1.1)
        assert "expired after 1 idle seconds" in refusal(client.get(f"{CONTEXTS}/{name}"), 404)
        client.create()


def test_what_cannot_be_read_is_refused_and_left_alone(router, store, tmp_path):
    with router() as client:
        name = client.create(tokens=[7])
    key = f"instep:context:{name}"
    stored = store.client.get(key)
    with router(model=str(save_infill_model(tmp_path / "other"))) as client:
        assert "another model's tokenizer" in refusal(client.call(name, "reset"), 409)
        assert store.client.get(key) == stored
        store.client.set(key, stored.replace(b"context/1", b"context/2"))
        assert "format version 2" in refusal(client.get(f"{CONTEXTS}/{name}"), 409)
        ok(client.delete(f"{CONTEXTS}/{name}"))


def test_a_stream_outlasts_a_restart_of_redis_and_its_tokens_are_kept(router, store, monkeypatch):
    naps, age = [], redis_link.RedisLink._outage_age
    monkeypatch.setattr(redis_link.RedisLink, "_outage_age", lambda s: naps.append(s) or age(s))
    with router(worker := FakeWorker()) as client, ThreadPoolExecutor() as pool:
        name = client.create(tokens=[7])
        worker.hold_after = 1
        running = pool.submit(client.do, name, "generate", max_tokens=3)
        wait_until(lambda: any(job.sampling.max_tokens for job in worker.jobs))
        store.stop()
        worker.hold_after = None
        wait_until(lambda: len(naps) > 3)
        store.start()
        assert running.result()["length"] == 4
        assert client.tokens(name) == [7, 100, 101, 102]


def test_a_write_whose_reply_and_lease_were_lost_counts_once(router, store, monkeypatch):
    run, lost = Redis.eval, []

    async def lose_one_reply(self, *arguments):
        reply = await run(self, *arguments)
        if reply == b"done" and not lost:
            lost.append(store.client.delete(f"instep:lease:{name}"))
            raise exceptions.ConnectionError
        return reply

    with router() as client:
        name = client.create(tokens=[7])
        monkeypatch.setattr(Redis, "eval", lose_one_reply)
        assert client.do(name, "append", tokens=[8])["length"] == 2
        assert (lost, client.tokens(name)) == ([1], [7, 8])
        wait_until(lambda: not store.client.keys("instep:receipt:*"))


def test_a_long_outage_is_a_503_until_redis_is_back(router, store, monkeypatch):
    monkeypatch.setattr(redis_link, "OUTAGE_SECONDS", 0.5)
    with router() as client:
        name = client.create(tokens=[7])
        wait_until(lambda: not store.client.exists(f"instep:lease:{name}"))
        store.stop()
        assert PASSWORD not in refusal(client.call(name, "append", tokens=[8]), 503)
        ok(client.complete())
        store.start()
        assert client.tokens(name) == [7]


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("redis://:wrong-sesame@127.0.0.1:{port}", "store at redis://127.0.0.1:"),
        ("redis://127.0.0.1:{port}?password=wrong-sesame", "Cannot use"),
        ("redis://:open/sesame@127.0.0.1:{port}", "not a Redis URL"),
        ("redis://:open-sesame@127.0.0.1:{port}?colour=red", "not a Redis URL"),
        ("http://:open-sesame@127.0.0.1:{port}", "not a Redis URL"),
    ],
)
def test_a_wrong_url_is_one_line_without_the_password(store, url, words):
    with pytest.raises(ConfigError) as raised, serve(context_store=url.format(port=store.port)):
        pass
    assert words in str(raised.value)
    assert "sesame" not in str(raised.value)
    assert "\n" not in str(raised.value)


def test_a_router_starts_while_redis_is_down_and_only_contexts_fail(
    router, store, caplog, monkeypatch
):
    monkeypatch.setattr(redis_link, "OUTAGE_SECONDS", 0)
    with router() as client:
        name = client.create(tokens=[7])
    store.stop()
    with router() as client:
        assert f"redis://127.0.0.1:{store.port}/0 is out of reach" in caplog.text
        ok(client.complete())
        assert client.get("/health").is_success
        assert "context store failed" in refusal(client.get(f"{CONTEXTS}/{name}"), 503)

        store.start("--maxmemory-policy", "allkeys-lru")
        assert "allkeys-lru" in refusal(client.get(f"{CONTEXTS}/{name}"), 503)
        store.client.config_set("maxmemory-policy", "noeviction")
        assert client.tokens(name) == [7]
    assert PASSWORD not in caplog.text


def test_at_maxmemory_only_growth_is_refused(router, store):
    with router() as client:
        name, other = client.create(tokens=[7, 8, 9]), client.create(tokens=[7])
        store.client.config_set("maxmemory", 1)
        for reply in (
            client.post(CONTEXTS),
            client.call(name, "append", tokens=[1]),
            client.call(name, "generate", max_tokens=1),
            client.call(name, "fork"),
        ):
            assert "raise Redis's maxmemory" in refusal(reply, 429)
        assert client.tokens(name) == [7, 8, 9]
        client.do(name, "truncate", length=2)
        assert client.tokens(name) == [7, 8]
        client.do(name, "reset")
        ok(client.delete(f"{CONTEXTS}/{other}"))
        refusal(client.get(f"{CONTEXTS}/{other}"), 404)
        with router() as started_since:
            assert started_since.tokens(name) == []

        store.client.config_set("maxmemory", 0)
        assert client.do(name, "append", tokens=[1])["length"] == 1


@pytest.mark.parametrize("policy", ["allkeys-lru", "volatile-lru", "volatile-ttl"])
def test_a_policy_that_evicts_stops_the_start(router, store, policy):
    store.client.config_set("maxmemory-policy", policy)
    store.client.execute_command("ACL", "SETUSER", "default", "-config")  # As hosted ones do.
    with pytest.raises(ConfigError, match=f"policy {policy}.*expected noeviction"), router():
        pass


def test_a_redis_that_hides_its_policy_is_used(router, store):
    store.client.execute_command("ACL", "SETUSER", "default", "-config", "-info")
    with router() as client:
        assert client.tokens(client.create(tokens=[7])) == [7]
        refusal(client.get(f"{CONTEXTS}/nobody"), 404)


def test_a_loss_in_redis_is_named(router, store):
    with router() as client:
        name = client.create(tokens=[7])
        store.client.config_set("save", "")
        store.stop()
        store.start()
        assert "lost when Redis started" in refusal(client.get(f"{CONTEXTS}/{name}"), 404)

        name = client.create(tokens=[7])
        store.client.config_set("maxmemory-policy", "volatile-lru", "maxmemory", 1)
        wait_until(lambda: not store.client.exists(f"instep:context:{name}"))
        assert "lost when Redis evicted" in refusal(client.get(f"{CONTEXTS}/{name}"), 404)


def test_a_redis_that_refuses_writes_gives_its_reason_and_no_script(router, store):
    with router() as client:
        name = client.create(tokens=[7])
        store.client.execute_command("ACL", "SETUSER", "default", "-set")
        message = refusal(client.call(name, "reset"), 503)
        assert "can't run this command" in message or "no permissions" in message
        assert "user_script" not in message


def test_a_lease_that_ran_out_does_no_harm_if_nobody_wrote(router, store):
    with router(worker := FakeWorker()) as client, ThreadPoolExecutor() as pool:
        name = client.create(tokens=[7])
        worker.hold_after = 1
        paused = pool.submit(client.do, name, "generate", max_tokens=3)
        wait_until(lambda: any(job.sampling.max_tokens for job in worker.jobs))
        assert store.client.delete(f"instep:lease:{name}") == 1
        worker.hold_after = None
        assert paused.result()["length"] == 4


def test_contexts_that_version_0_1_stored_open_whole(router, store, tmp_path):
    """The fixture has each key of a real Redis, and what that version said of its contexts."""
    old = json.loads((Path(__file__).parent / "redis-0.1.0.json").read_text())
    for key, value in old["strings"].items():
        store.client.set(key, base64.b64decode(value), ex=3600)
    for key, members in old["sorted_sets"].items():
        store.client.zadd(key, members)
    model = save_vision_model(tmp_path / "model", "idefics3", tokenizer=True)
    worker = FakeWorker(vocab_size=49280)
    with router(worker, model=str(model), access=read_access(api_key="ann")) as client:
        client.headers["Authorization"] = "Bearer ann"
        for name, then in old["contexts"].items():
            assert client.read(name) == then["read"] | {"model": str(model)}
            client.do(name, "append", **then["append"])
            client.do(name, "generate", max_tokens=1)
            job = next(job for job in reversed(worker.jobs) if job.sampling.max_tokens)
            assert describe_job(job) == then["job"]


def describe_job(job):
    return {
        "prompt": list(job.prompt),
        "cache_salt": job.cache_salt,
        "images": [
            [i.start, i.length, i.digest.hex(), hashlib.sha256(i.pixels).hexdigest()]
            for i in job.images
        ],
    }
