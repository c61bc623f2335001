"""Copies that are bad, late, unwanted or not worth making cost time and nothing else."""

import threading
from dataclasses import replace

import numpy as np
import pytest

from instep_core.kv_messages import Peer
from instep_core.messages import Ack, ResetCache
from instep_workers.check.driver import DriverPeers
from instep_workers.kv_stores.disk import DiskStore
from instep_workers.kv_stores.host import HostStore
from instep_workers.kv_transfer import envelope, loader, offers
from instep_workers.service.command_queue import CommandQueue
from tests.support.engines import SAMPLED, fresh_engine, random_prompt

PROMPT = random_prompt(150)


class Store(HostStore):
    """Its loads pass through `change`, and its loads and saves can be made to hang."""

    def __init__(self, tier="host"):
        super().__init__(2**28)
        self.tier, self.keys, self.change = tier, [], lambda key, data: data
        self.may_load, self.may_save, self.saving = (threading.Event() for _ in range(3))
        self.may_load.set()
        self.may_save.set()

    def load(self, key):
        self.may_load.wait()
        return self.change(key, super().load(key))

    def save(self, key, data, *rest):
        self.saving.set()
        self.may_save.wait()
        self.keys.append(key)
        super().save(key, data, *rest)


@pytest.fixture
def store():
    yield (store := Store())
    store.may_load.set()
    store.may_save.set()


@pytest.fixture
def expected(llama, store):
    """The cold answer's bits. Its blocks are in the store."""
    return fresh_engine(llama, stores=[store]).generate(PROMPT, SAMPLED).bits


def failures(driver, source="host"):
    return next(dict(s.failures_total) for s in driver.engine.load().sources if s.source == source)


def run_until_ended(driver, job_id):
    while not driver.answers[job_id].finish:
        driver.step()
    return driver.answers[job_id]


def flip(data, index):
    data = data.copy()
    data[index] ^= 1
    return data


def refuse(*_):
    raise OSError("Input/output error")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda data, other: flip(data, -1), "damaged"),
        (lambda data, other: flip(data, 3), "damaged"),
        (lambda data, other: data[:-1], "damaged"),
        (lambda data, other: data[:0], "damaged"),
        (lambda data, other: other, "damaged"),
        (lambda data, other: None, "missing"),
        (refuse, "missing"),
    ],
    ids=["payload", "header", "cut off", "empty", "foreign", "gone", "unreadable"],
)
def test_a_bad_block_is_a_counted_miss(llama, store, expected, change, reason):
    first, second = store.keys[:2]
    other = store.load(first)
    store.change = lambda key, data: change(data, other) if key == second else data
    driver = fresh_engine(llama, stores=[store])
    answer = driver.generate(PROMPT, SAMPLED)
    assert answer.bits == expected
    assert driver.loaded_tokens() == {"host": answer.cached} == {"host": 64}
    assert set(failures(driver)) == {reason}
    assert store.keys.count(second) == (2 if reason == "damaged" else 1)


def test_a_slower_tier_replaces_a_damaged_block(llama, store):
    disk = Store("disk")
    expected = fresh_engine(llama, stores=[store, disk]).generate(PROMPT, SAMPLED).bits
    store.change = lambda key, data: flip(data, -1) if key == store.keys[1] else data
    driver = fresh_engine(llama, stores=[store, disk])
    assert driver.generate(PROMPT, SAMPLED).bits == expected
    assert driver.loaded_tokens() == {"host": len(PROMPT) - 65, "disk": 64}


def test_either_checksum_is_read(monkeypatch):
    data, payload = envelope.blank(100)
    payload[:] = np.arange(100)
    with monkeypatch.context() as patch:
        patch.setattr(envelope, "_CHECKSUMS", dict([next(iter(envelope._CHECKSUMS.items()))]))
        envelope.seal(data, b"k" * 32)
    assert envelope.payload_of(data, b"k" * 32).tolist() == list(range(100))
    assert envelope.payload_of(flip(data, -1), b"k" * 32) is None


def test_steps_go_on_while_a_load_hangs_and_it_is_then_given_up(llama, store, expected):
    store.may_load.clear()
    driver = fresh_engine(llama, stores=[store])
    waiting, other = driver.submit(PROMPT, SAMPLED), driver.submit(random_prompt(20, 1), SAMPLED)
    run_until_ended(driver, other)
    load = driver.engine.load()
    assert (load.loading, load.running, load.queue_seconds) == (1, 0, 0) and load.pages_in_use
    while driver.engine.busy:  # It sleeps rather than spins.
        driver.step()
    assert driver.engine.has_jobs
    driver.exchange.loader._clock = lambda: driver.exchange.deadline
    driver.step()
    driver.finish()
    assert (driver.answers[waiting].cached, driver.answers[waiting].bits) == (0, expected)
    assert failures(driver) == {"late": 3}


def test_a_cancelled_load_frees_its_pages_and_writes_none_of_them(llama, store, expected):
    store.may_load.clear()
    driver = fresh_engine(llama, stores=[store], cache_tokens=192)
    job_id = driver.submit(PROMPT, SAMPLED)
    driver.step()
    assert driver.engine.load().loading == 1
    driver.engine.cancel(job_id)
    driver.finish()
    other = random_prompt(150, seed=1)
    job_id = driver.submit(other, SAMPLED)
    driver.step()
    store.may_load.set()
    for thread in threading.enumerate():
        if thread.name == "instep-kv-host-load":
            thread.join()
    assert run_until_ended(driver, job_id).bits == fresh_engine(llama).generate(other, SAMPLED).bits


def test_a_store_that_hangs_or_is_full_stalls_no_step(llama, store):
    store.may_save.clear()
    full = Store("disk")
    full.save = refuse
    driver = fresh_engine(llama, stores=[store, full], cache_tokens=192)
    for seed in range(3):
        assert run_until_ended(driver, driver.submit(random_prompt(150, seed), SAMPLED)).tokens
    assert not store.keys and driver.engine.load().pages_in_use == 0
    store.may_save.set()
    driver.finish()
    assert failures(driver)["unsaved"] and failures(driver, "disk")["unsaved"]
    # What was evicted before its turn was not saved with another sequence's contents.
    answer = fresh_engine(llama, stores=[store]).generate(PROMPT, SAMPLED)
    assert answer.bits == fresh_engine(llama).generate(PROMPT, SAMPLED).bits


def test_a_slow_source_is_passed_over_and_later_tried_again(llama, store, expected):
    driver = fresh_engine(llama, stores=[store], kv_load="auto")
    driver.engine.scheduler.step_size.record(1000, 1.0)
    meter = driver.exchange.meters["host"]
    meter.record_load(2**20, 1000.0)
    assert driver.generate(PROMPT[:70], SAMPLED).cached == 0
    assert driver.generate(PROMPT, SAMPLED).bits == expected
    assert not driver.loaded_tokens() and meter.declined_tokens == 64 + len(PROMPT) - 1 - 70
    for _ in range(200):
        meter.decline(100)
    assert meter.seconds_for(2**20) < 0.001


def test_a_fast_source_is_used(llama, store, expected):
    driver = fresh_engine(llama, stores=[store], kv_load="auto")
    driver.engine.scheduler.step_size.record(100, 100.0)
    driver.exchange.meters["host"].record_load(2**30, 1.0)
    assert driver.generate(PROMPT, SAMPLED).cached == len(PROMPT) - 1


def test_a_preempted_sequence_comes_back_from_a_tier(llama, store):
    sampling, prompts = replace(SAMPLED, max_tokens=100), [random_prompt(130, s) for s in (1, 2)]
    driver = fresh_engine(llama, stores=[store], cache_tokens=300)
    ids = [driver.submit(prompt, sampling) for prompt in prompts]
    while len(store.keys) < 4:
        if driver.engine.load().steps_total < 3:
            driver.step()
        else:
            driver.exchange.wait(1)
            driver.exchange.collect()
            driver.exchange.dispatch()
    driver.finish()
    assert driver.engine.load().preemptions_total and driver.loaded_tokens()["host"] >= 32
    for job_id, prompt in zip(ids, prompts, strict=True):
        assert driver.answers[job_id].bits == fresh_engine(llama).generate(prompt, sampling).bits


def test_a_prefix_outlives_what_follows_it_in_a_tier(llama, store, expected):
    store.discard(store._index.oldest_first()[0])
    store.discard(store._index.oldest_first()[0])
    assert fresh_engine(llama, stores=[store]).generate(PROMPT, SAMPLED).cached >= 64


def test_salts_and_engines_are_kept_apart(llama, store, expected):
    assert fresh_engine(llama, stores=[store]).generate(PROMPT, cache_salt="other").cached == 0
    assert fresh_engine(llama, stores=[store], quantize="q8_0").generate(PROMPT).cached == 0
    peers = DriverPeers(peer=fresh_engine(llama, stores=[store]))
    for settings, salt, cached in [({}, "third", 0), ({"dtype": "float16"}, "", 0), ({}, "", 149)]:
        driver = fresh_engine(llama, peers=peers, **settings)
        assert driver.generate(PROMPT, peer=Peer("peer"), cache_salt=salt).cached == cached


def test_a_reset_is_acknowledged_once_no_save_can_bring_anything_back(llama, store):
    store.may_save.clear()
    driver = fresh_engine(llama, stores=[store])
    queue = CommandQueue(driver.engine, None)
    driver.submit(PROMPT, replace(SAMPLED, max_tokens=80))
    queue.step()
    store.saving.wait()
    queue.apply([ResetCache("reset")])
    while driver.engine.has_jobs:
        queue.step()
    assert not queue.has_replies
    store.may_save.set()
    while driver.exchange.copying:
        driver.exchange.wait(1)
        queue.step()
    assert queue.take_output().replies == [Ack("reset")]
    assert store.keys and store.used_bytes == 0
    assert driver.generate(PROMPT).cached == 0 and store.used_bytes


def test_a_worker_that_missed_a_reset_saves_no_older_job_to_a_shared_disk(llama, tmp_path):
    missed, told = (
        fresh_engine(llama, stores=[DiskStore(str(tmp_path), 2**28, "")]) for _ in range(2)
    )
    job_id = missed.submit(PROMPT, replace(SAMPLED, max_tokens=80))
    missed.step()
    told.engine.reset_cache()
    told.engine.close()
    assert run_until_ended(missed, job_id).tokens
    missed.finish()
    assert failures(missed, "disk")["unsaved"] and not list(tmp_path.rglob("*.block"))
    missed.generate(random_prompt(150, seed=1), SAMPLED)
    missed.engine.close()
    assert len(list(tmp_path.rglob("*.block"))) >= 3


@pytest.mark.parametrize("call", ["offer_blocks", "read_blocks"])
def test_a_lost_peer_costs_only_time(llama, store, expected, call):
    peers = DriverPeers(peer=fresh_engine(llama, stores=[store]))
    setattr(peers, call, refuse)
    driver = fresh_engine(llama, peers=peers)
    answer = driver.generate(PROMPT, SAMPLED, peer=Peer("peer", computing=True))
    assert (answer.cached, answer.bits) == (0, expected) and failures(driver, "peer")


def test_a_peer_that_never_got_the_job_is_not_waited_for(llama, expected, monkeypatch):
    monkeypatch.setattr(offers, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(loader, "ARRIVAL_SECONDS", 0.03)
    driver = fresh_engine(llama, peers=DriverPeers(idle=fresh_engine(llama, stores=[])))
    assert driver.generate(PROMPT, SAMPLED, peer=Peer("idle", computing=True)).bits == expected


@pytest.mark.parametrize("family", ["llama", "gemma4", "qwen3_5"])
def test_a_crowd_with_cancellations_and_a_small_cache_leaks_nothing(small_model, store, family):
    model, random = small_model(family), np.random.default_rng(1)
    stems = [random_prompt(140, seed) for seed in range(4)]
    prompts = [stems[i % 4][: random.integers(60, 141)] for i in range(12)]
    plain = fresh_engine(model)
    expected = [plain.generate(prompt, SAMPLED).bits for prompt in prompts]
    driver = fresh_engine(model, stores=[store], cache_tokens=300, step_tokens=48, max_running=3)
    for _ in range(3):
        ids = [driver.submit(prompt, SAMPLED) for prompt in prompts]
        for job_id in random.choice(ids, 3):
            driver.step()
            driver.engine.cancel(job_id)
        driver.finish()
        answers = zip(map(driver.answers.get, ids), expected, strict=True)
        matches = [answer.bits == bits for answer, bits in answers if answer.finish]
        assert len(matches) >= 9 and all(matches)
    storage = driver.engine.storage
    assert driver.loaded_tokens() and not storage.pages.leaked()
    assert not (storage.slots and (storage.slots.held or storage.slots.leaked()))
