"""Who gets room for an adapter and when, with the simulator's toy model and no weights."""

import random
from concurrent.futures import Future
from itertools import count

import numpy as np
import pytest

from instep_core.errors import ConfigError, EngineError, InvalidRequestError, UnavailableError
from instep_core.messages import Ack, AdapterContent, Cancel, Isolate, Job, Load, LoadAdapter
from instep_core.sampling import Sampling
from instep_kernels.batch import NO_SLOT
from instep_workers.engine.adapter_store import MAX_FETCHES, AdapterStore
from instep_workers.engine.admission import Limits
from instep_workers.engine.engine import Engine
from instep_workers.service.command_queue import CommandQueue
from instep_workers.service.router_links import RouterLinks
from tests.simulator.model import VOCAB_SIZE, Layout, ToyModel

BUDGET = 100


class Memory:
    """A digest is a name and a size, as in "a:40". A preparation ends when `finish` says so."""

    def __init__(self):
        self.tickets, self.slots, self.unfinished = {}, {}, []

    def prepare(self, ticket, digest, snapshot):
        self.tickets[ticket] = digest
        assert sum(map(size_of, self.tickets.values())) <= BUDGET
        self.unfinished.append((future := Future(), digest))
        return future

    def finish(self):
        while self.unfinished:
            future, digest = self.unfinished.pop()
            if digest.startswith("bad"):
                future.set_exception(ConfigError("It is for another base model."))
            else:
                future.set_result(size_of(digest))

    def install(self, ticket):
        self.slots[slot := next(n for n in count() if n not in self.slots)] = ticket
        return slot

    def drop(self, ticket):
        del self.tickets[ticket]
        self.slots = {slot: own for slot, own in self.slots.items() if own != ticket}


def size_of(digest):
    return int(digest.partition(":")[2])


def content(digest):
    return AdapterContent(digest, np.zeros(size_of(digest), np.uint8))


class Rig:
    """A worker without its threads. Every step checks the slots that its rows name."""

    def __init__(self, links=1, overlaps=False, **store):
        model, self.memory = ToyModel(Layout(), pages=400), Memory()
        start = model.start

        def checked(plan):
            named = self.named(plan)
            assert named == [self.jobs[span.seq].adapter for span in plan]
            sample = start(plan)

            def start_sampling(requests):
                wait = sample(requests)

                def finish():
                    assert self.named(plan) == named, "a running step's adapter was dropped"
                    return wait()

                return finish

            return start_sampling

        model.start, model.steps_in_flight = checked, 2 if overlaps else 1
        limits = Limits(vocab_size=VOCAB_SIZE, max_context=2000, step_tokens=64, max_running=8)
        self.store = AdapterStore(self.memory, BUDGET, **store)
        self.engine = Engine(model, model.storage, limits, adapters=self.store)
        self.queue, self.links = CommandQueue(self.engine, None), RouterLinks(Load(), 3600)
        self.jobs, self.ended, self.acks = {}, {}, []
        self.wanted = {self.links.connect(): [] for _ in range(links)}

    def named(self, plan):
        memory, slots = self.memory, [span.adapter_slot for span in plan]
        return ["" if slot == NO_SLOT else memory.tickets[memory.slots[slot]] for slot in slots]

    def send(self, id, adapter, tokens=3, link=0):
        sampling = Sampling(seed=1, max_tokens=tokens)
        self.jobs[id] = Job(id=id, prompt=(1, 2, 3), sampling=sampling, adapter=adapter)
        self.links.post(link, [self.jobs[id]])

    def step(self, answering=True):
        """As the worker's thread, which sleeps unless there is something to do."""
        if self.links.has_commands or self.queue.busy:
            self.queue.apply(self.links.take_commands())
            self.queue.step()
            self.links.publish(self.queue.take_output())
        for link in list(self.links.buffers):
            report = self.links.take_report(link)
            self.wanted[link] += report.wanted
            self.acks += report.replies
            self.ended |= {x.id: x.error for x in report.progress if x.finish or x.error}
            if answering and self.wanted[link]:
                self.links.post(link, list(map(content, self.wanted[link])))
                self.wanted[link].clear()
        if answering:
            self.memory.finish()
        assert self.engine.load().adapter_bytes <= BUDGET

    def run(self, steps=40, **options):
        for _ in range(steps):
            self.step(**options)


def test_the_least_recently_used_adapter_goes():
    rig = Rig()
    for index, adapter in enumerate(["a:40", "b:40", "a:40", "c:40"]):
        rig.send(str(index), adapter)
        rig.run()
    load = rig.engine.load()
    assert (load.adapters, load.adapter_bytes) == (("a:40", "c:40"), 80)
    assert (load.adapter_loads_total, load.adapter_evictions_total) == (3, 1)


def test_a_job_waits_for_room_while_the_worker_sleeps_or_serves_others():
    rig = Rig()
    rig.send("waits", "a:60")
    rig.run(answering=False)
    assert not rig.queue.busy and rig.engine.load().awaiting_adapters == 1
    rig.send("base", "")
    rig.run(answering=False)
    assert rig.ended == {"base": None}


def test_a_busy_adapter_cannot_starve_one_that_needs_its_room():
    rig = Rig()
    for step in range(60):
        rig.send(f"a{step}", "a:60", tokens=5)
        rig.send(f"small{step}", "small:10", tokens=2)
        if step == 20:
            rig.send("b", "b:60")
        rig.step()
    assert "b" in rig.ended and "a55" not in rig.ended
    rig.run(200)
    assert rig.ended == dict.fromkeys(rig.jobs)


def test_refusals_name_their_cause_and_cost_no_other_job():
    rig = Rig()
    rig.send("running", "a:30", tokens=30)
    rig.send("large", "large:101")
    rig.send("bad", "bad:10")
    rig.links.post(0, [LoadAdapter("check", "bad:10"), LoadAdapter("good", "b:10")])
    rig.run(80)
    assert rig.ended["running"] is None and "--lora-memory allows 100" in str(rig.ended["large"])
    assert isinstance(rig.ended["bad"], InvalidRequestError)
    assert rig.acks == [Ack("check", error=rig.ended["bad"]), Ack("good")]
    assert sorted(rig.memory.tickets.values()) == ["a:30", "b:10"]


def test_few_snapshots_are_asked_for_at_once():
    rig = Rig()
    for index in range(20):
        rig.send(str(index), f"{index}:1")
    rig.run(answering=False)
    assert len(rig.wanted[0]) == MAX_FETCHES


@pytest.mark.parametrize("first", ["fails", "vanishes", "cancels"])
def test_another_router_is_asked_if_the_first_does_not_send_it(first):
    rig = Rig(links=2)
    rig.send("first", "a:10", link=0)
    rig.send("second", "a:10", link=1)
    rig.run(answering=False)
    assert rig.wanted == {0: ["a:10"], 1: []}
    rig.wanted[0].clear()
    gone = AdapterContent("a:10", error=UnavailableError("It is gone."))
    if first == "vanishes":
        rig.links.disconnect(0)
    elif first == "cancels":
        rig.links.post(0, [Cancel("first")])
        rig.run(answering=False)
    if first != "vanishes":
        rig.links.post(0, [gone])
    rig.run()
    assert rig.ended == {"second": None} | ({"first": gone.error} if first == "fails" else {})


def test_a_closed_links_check_holds_nothing():
    rig = Rig(links=2)
    rig.links.post(0, [LoadAdapter("check", "a:10")])
    rig.run(answering=False)
    rig.links.disconnect(0)
    rig.run(answering=False)
    assert not (rig.store.waiting or rig.links.holds_jobs)


def test_an_isolated_job_gets_its_adapter():
    rig = Rig()
    rig.send("before", "a:60")
    rig.links.post(0, [Isolate("alone")])
    rig.run()
    assert rig.acks == [Ack("alone")]
    rig.send("alone", "b:60")
    rig.run()
    assert rig.ended == {"before": None, "alone": None}


def test_a_fault_while_loading_fails_only_its_jobs():
    rig = Rig()
    rig.send("job", "a:10")
    rig.step(answering=False)
    rig.links.post(0, [content(rig.wanted[0].pop())])
    rig.step(answering=False)
    rig.memory.unfinished.pop()[0].set_exception(MemoryError("no room"))
    rig.run()
    assert isinstance(rig.ended["job"], EngineError) and not rig.memory.tickets


@pytest.mark.parametrize("seed", range(60))
def test_everything_ends_whatever_is_cancelled_or_late(seed):
    rng = random.Random(seed)
    rig = Rig(links=2, overlaps=seed % 2, max_adapters=rng.choice([1, 2, 8]))
    adapters = ["", "bad:20", *(f"{name}:{rng.randint(1, 101)}" for name in "abcdef")]
    cancelled, checks, links = set(), set(), {}
    for step in range(120):
        id, link, chance = str(step), rng.randrange(2), rng.random()
        if chance < 0.4:
            rig.send(id, rng.choice(adapters), rng.randint(1, 12), links.setdefault(id, link))
        elif chance < 0.5:
            checks.add(id)
            rig.links.post(link, [LoadAdapter(id, rng.choice(adapters[1:]))])
        elif chance < 0.7 and (live := sorted(rig.jobs.keys() - rig.ended.keys() - cancelled)):
            cancelled.add(victim := rng.choice(live))
            rig.links.post(links[victim], [Cancel(victim)])
        rig.step(answering=rng.random() < 0.6)
    rig.run(500)

    assert rig.ended.keys() | cancelled == rig.jobs.keys()
    assert sorted(ack.id for ack in rig.acks) == sorted(checks)
    for id, error in rig.ended.items():
        adapter = rig.jobs[id].adapter
        assert bool(error) == (adapter == "bad:20" or adapter.endswith(":101"))
    assert not (rig.store.waiting or rig.queue.busy or rig.links.holds_jobs)
    assert sorted(rig.memory.tickets.values()) == sorted(rig.engine.load().adapters)
