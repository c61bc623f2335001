"""Routers that share a registry, with scripted workers."""

import asyncio
import contextlib
import hashlib
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from instep_core.checkpoint.adapter_files import read_adapter
from instep_core.checkpoint.model_files import resolve_model
from instep_core.errors import ConfigError, UnavailableError
from instep_router.registry import registry
from instep_router.registry.table import RegistryTable
from instep_workers.check.models.text import save_target
from tests.support.adapters import PullingWorker, listed, load, unload
from tests.support.contexts import ok, refusal
from tests.support.fake_worker import serve, wait_until
from tests.support.router_client import RouterClient


class SharedTable:
    """One table for routers on several threads. `before` may act ahead of a call, or fail it."""

    def __init__(self):
        self.table, self.before, self._lock = RegistryTable(), None, threading.Lock()

    async def __call__(self, method, *arguments):
        if self.before:
            self.before(method)
        with self._lock:
            return getattr(self.table, method)(*arguments)

    def has(self, snapshot):
        with self._lock:
            return self.table.get(snapshot.digest, 0) is not None


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    """Of the same shape, with a tokenizer that is quick to read."""
    return save_target(tmp_path_factory.mktemp("small"), "qwen2")


@pytest.fixture
def store():
    return SharedTable()


@pytest.fixture
def start(small_model, store):
    with contextlib.ExitStack() as stack:

        def start(*workers, **config):
            settings = {"model": str(small_model), "shared_registries": lambda _: store} | config
            served = stack.enter_context(serve(*(workers or [PullingWorker()]), **settings))
            client = stack.enter_context(RouterClient(served))
            client.served = served
            return client

        yield start


@pytest.fixture(scope="module")
def snapshots(model, sources):
    return [read_adapter(str(source), resolve_model(str(model))) for source in sources]


def fingerprint(client, name):
    return ok(client.complete([1], model=name, max_tokens=1))["system_fingerprint"]


@pytest.mark.parametrize("kind", ["memory", pytest.param("redis", marks=pytest.mark.redis)])
def test_every_router_sees_a_change_at_once(start, sources, snapshots, kind, request):
    config = {"context_store": request.getfixturevalue("redis").url} if kind == "redis" else {}
    worker = PullingWorker()
    one, other = start(**config), start(worker, **config)
    for source, snapshot in zip(sources[:2], snapshots, strict=False):
        loaded = ok(load(one, "sql", source, load_inplace=True))["system_fingerprint"]
        assert fingerprint(other, "sql") == loaded != fingerprint(other, "")
        assert worker.received[snapshot.digest] == hashlib.sha256(snapshot.data).hexdigest()
    assert listed(start(**config)) == {"sql": loaded}
    ok(unload(other, "sql"))
    assert "'sql' is not served" in refusal(one.complete([1], model="sql"), 404)
    assert [client.metric("adapter_snapshot_bytes") for client in (one, other)] == [0, 0]


def test_a_request_moves_with_weights_that_are_gone_from_everywhere_else(
    start, store, sources, snapshots, tmp_path
):
    first, second = PullingWorker(), PullingWorker()
    trainer, client = start(), start(first)
    shutil.copytree(sources[0], tmp_path, dirs_exist_ok=True)
    old = ok(load(trainer, "policy", tmp_path))["system_fingerprint"]
    first.hold_after = 2
    with ThreadPoolExecutor() as pool:
        running = pool.submit(client.complete, [1], model="policy", max_tokens=5)
        wait_until(lambda: client.metric("generated_tokens_total") == 2)

        shutil.copytree(sources[1], tmp_path, dirs_exist_ok=True)
        new = ok(load(trainer, "policy", tmp_path, load_inplace=True))["system_fingerprint"]
        assert listed(client) == {"policy": new} != {"policy": old}
        assert [store.has(snapshot) for snapshot in snapshots[:2]] == [False, True]
        assert client.metric("adapter_snapshot_bytes") == len(snapshots[0].data)

        client.served.attach("w1", second)
        first.lost = True
        assert ok(running.result())["system_fingerprint"] == old
    [job] = second.jobs
    assert len(job.generated) == 2
    assert second.received == {job.adapter: hashlib.sha256(snapshots[0].data).hexdigest()}
    wait_until(lambda: client.metric("adapter_snapshot_bytes") == 0)
    assert "would not have the same bits" in refusal(
        client.complete([1], model="policy", system_fingerprint=old), 409
    )


def test_a_request_that_meets_a_replacement_halfway_gets_the_new_weights(start, store, sources):
    trainer, client = start(), start()
    ok(load(trainer, "policy", sources[0]))
    loaded = []

    def replace_once(method):
        if method == "get":
            store.before = None
            loaded.append(ok(load(trainer, "policy", sources[1], load_inplace=True)))

    store.before = replace_once
    assert fingerprint(client, "policy") == loaded[0]["system_fingerprint"]


def test_a_failed_load_changes_nothing_and_leaves_nothing(start, store, sources, snapshots):
    worker, size = PullingWorker(), len(snapshots[0].data)
    client = start(worker, lora_store_size=5 * size // 2)
    before = {"a": ok(load(client, "a", sources[0]))["system_fingerprint"]}

    worker.refusal = ConfigError("It adapts a module that the model lacks.")
    assert "model lacks" in refusal(load(client, "a", sources[1], load_inplace=True), 400)
    worker.refusal = None
    assert "load_inplace" in refusal(load(client, "a", sources[1]), 400)
    assert not store.has(snapshots[1])

    before["b"] = ok(load(client, "b", sources[1]))["system_fingerprint"]
    assert "--lora-store-size" in refusal(load(client, "a", sources[2], load_inplace=True), 400)
    assert not store.has(snapshots[2])
    assert listed(client) == before == {name: fingerprint(client, name) for name in "ab"}
    assert client.metric("adapter_changes_total", outcome="failed") == 3
    assert client.metric("adapter_snapshot_bytes") == 2 * size


def test_adapters_serve_through_an_outage_and_return_after_a_loss(
    start, store, sources, monkeypatch
):
    monkeypatch.setattr(registry, "POLL_SECONDS", 0.02)
    client = start(lora=(f"flag={sources[0]}", f"call={sources[2]}", f"gone={sources[2]}"))
    ok(unload(client, "gone"))
    ok(load(client, "call", sources[1], load_inplace=True))
    before = listed(client)

    def fail(method):
        raise UnavailableError("It is down.")

    store.before = fail
    assert {name: fingerprint(client, name) for name in ("flag", "call")} == before
    assert "out of reach" in refusal(load(client, "more", sources[2]), 503)

    store.table, store.before = RegistryTable(), None
    assert listed(client) == before
    newcomer = start()
    wait_until(lambda: listed(newcomer) == before)
    assert {name: fingerprint(newcomer, name) for name in before} == before


def test_after_a_loss_the_later_weights_win_and_a_flag_is_read_again(
    start, store, sources, monkeypatch
):
    monkeypatch.setattr(registry, "POLL_SECONDS", 3600)
    config = {"lora": (f"flag={sources[2]}",), "launch": "the same server"}
    start(**config)  # It has the only copy of the flag's, and never learns of the loss.
    trainer, stale = start(**config), start()
    ok(load(trainer, "policy", sources[0]))
    old = fingerprint(stale, "policy")
    ok(load(trainer, "policy", sources[1], load_inplace=True))
    before = listed(trainer)

    store.table = RegistryTable()
    assert listed(stale) == {"policy": old}
    wait_until(lambda: listed(trainer) == listed(stale) == before)


def test_an_unloaded_adapter_does_not_stay_back_after_a_loss(start, store, sources, monkeypatch):
    monkeypatch.setattr(registry, "POLL_SECONDS", 3600)
    admin, stale = start(), start()
    for name, source in zip(("gone", "kept"), sources, strict=False):
        ok(load(admin, name, source))
    for name in listed(stale):
        fingerprint(stale, name)
    ok(unload(admin, "gone"))

    store.table = RegistryTable()
    assert listed(stale).keys() == {"gone", "kept"}
    newcomer = start()
    wait_until(lambda: listed(newcomer).keys() == {"gone", "kept"})
    listed(admin)  # It learns of the loss, as it would at its next poll.
    wait_until(lambda: listed(stale).keys() == {"kept"})

    ok(load(admin, "gone", sources[0]))
    store.table = RegistryTable()
    refusal(unload(admin, "other"), 404)
    refusal(unload(admin, "other"), 404)  # The first finds the loss, and this waits for its repair.
    assert "gone" in listed(admin)


def check_flags(client):
    """As the supervisor does before its ready line."""
    flags = client.served.server.router.adapters.flags
    asyncio.run_coroutine_threadsafe(flags.require(), client.served.loop).result(60)


def test_a_worker_checks_every_flag_before_the_server_is_ready(start, sources, snapshots):
    worker = PullingWorker()
    config = {"lora": (f"a={sources[0]}", f"b={sources[1]}")}
    check_flags(start(worker, **config))
    assert list(worker.received) == [snapshot.digest for snapshot in snapshots[:2]]

    worker = PullingWorker()
    worker.refusal = ConfigError("It adapts a module that the model lacks.")
    with pytest.raises(ConfigError, match=r"--lora a: .*model lacks"):
        check_flags(start(worker, **config))


def test_a_flag_replaces_weights_only_once_a_worker_has_accepted_it(start, sources):
    serving = start(lora=(f"sql={sources[0]}",))
    before, worker = listed(serving), PullingWorker()
    worker.refusal = ConfigError("It adapts a module that the model lacks.")
    with pytest.raises(ConfigError, match="model lacks"):
        check_flags(start(worker, lora=(f"sql={sources[1]}",)))
    assert listed(serving) == before

    check_flags(start(lora=(f"sql={sources[2]}",)))
    assert listed(serving).keys() == before.keys() and listed(serving) != before


def test_a_replaced_router_does_not_read_its_flags_again(start, sources, tmp_path):
    folder = shutil.copytree(sources[0], tmp_path / "policy")
    config = {"lora": (f"policy={folder}",), "launch": "the same server"}
    before = listed(start(**config))
    shutil.rmtree(folder)
    assert {"policy": fingerprint(start(**config), "policy")} == before
    with pytest.raises(ConfigError, match="--lora policy: The adapter"):
        start(lora=config["lora"])


def test_routing_prefers_the_worker_with_the_adapter_until_it_is_busy(start, sources):
    workers = [PullingWorker(), PullingWorker()]
    client = start(*workers, lora=(f"a={sources[0]}",))
    for number in range(4):
        ok(client.complete([number], model="a", max_tokens=1))
    idle, chosen = sorted(workers, key=lambda worker: len(worker.jobs))
    assert (len(idle.jobs), len(chosen.jobs)) == (0, 4)

    def gauge():
        families = text_string_to_metric_families(client.get("/metrics").text)
        [[sample]] = (f.samples for f in families if f.name == "instep_lora_requests_info")
        assert abs(sample.value - time.time()) < 3600
        return [sample.labels[f"{state}_lora_adapters"] for state in ("running", "waiting")]

    assert gauge() == ["", ""]
    chosen.hold_after = idle.hold_after = 0
    with ThreadPoolExecutor(8) as pool:
        replies = [pool.submit(client.complete, [9], model="a", max_tokens=2) for _ in range(8)]
        wait_until(lambda: len(chosen.live) + len(idle.live) == 8)
        assert idle.live
        assert gauge() == ["", "a"]
        chosen.hold_after = idle.hold_after = 1
        wait_until(lambda: gauge() == ["a", ""])
        chosen.hold_after = idle.hold_after = None
        assert all(ok(reply.result()) for reply in replies)
