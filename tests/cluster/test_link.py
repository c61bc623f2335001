import asyncio
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from ray.exceptions import ActorUnavailableError, RayTaskError

from instep_cluster.actors.adapter_pieces import PIECE_BYTES, Assembly
from instep_cluster.actors.worker_link import RayWorkerLink
from instep_core.errors import EngineError
from instep_core.messages import (
    AdapterContent,
    Cancel,
    ImageSpan,
    Job,
    LinkClosedError,
    Load,
    Probe,
    Report,
)
from instep_core.sampling import Sampling
from instep_router.dispatch.link import WorkerLostError

LINK = 7


class Method:
    """Records each remote call, which stays unanswered until the test settles it."""

    def __init__(self):
        self.arguments = []
        self.results = []

    def remote(self, link, argument=None):
        assert link == LINK
        self.arguments.append(argument)
        self.results.append(asyncio.get_running_loop().create_future())
        return self.results[-1]


@pytest.fixture
def actor():
    return SimpleNamespace(send=Method(), receive=Method(), disconnect=Method())


async def settle():
    for _ in range(3):
        await asyncio.sleep(0)


def test_commands_go_in_order_in_batches_with_one_call_in_flight(actor):
    a, b, c, d, e = map(Cancel, "abcde")

    async def scenario():
        link = RayWorkerLink(actor, LINK, stall_timeout=4)
        link.send([a])
        link.send([b])
        await settle()
        link.send([c])
        await settle()
        link.send([d])
        assert actor.send.arguments == [[a, b]]
        for call in range(2):
            actor.send.results[call].set_result(None)
            await settle()
        link.send([e])
        await settle()

    asyncio.run(scenario())
    assert actor.send.arguments == [[a, b], [c, d], [e]]


IMAGE = ImageSpan(start=0, length=1, width=200, height=200, pixels=bytes(120_000), digest=b"")


@pytest.mark.parametrize(
    "large",
    [
        Probe(id="a", prompt=(1,), images=(IMAGE,)),
        Job(id="a", prompt=(70_000,) * 20_000, sampling=Sampling(seed=0, max_tokens=1)),
        Job(id="a", prompt=(1,), sampling=Sampling(seed=0, max_tokens=1, grammar="a" * 100_000)),
    ],
    ids=["image", "prompt", "grammar"],
)
def test_a_full_object_store_stops_neither_the_loop_nor_the_order(large):
    has_room, sent = threading.Event(), []

    def remote(link, batch):
        if large in batch:
            has_room.wait(5)
        sent.append((batch, has_room.is_set()))
        return asyncio.sleep(0)

    async def scenario():
        link = RayWorkerLink(SimpleNamespace(send=SimpleNamespace(remote=remote)), LINK, 4)
        link.send([large])
        await settle()
        link.send([Cancel("a")])
        await settle()
        has_room.set()
        while len(sent) < 2:  # noqa: ASYNC110
            await asyncio.sleep(0.001)

    asyncio.run(scenario())
    assert sent == [([large], True), ([Cancel("a")], True)]


def test_an_adapter_goes_in_pieces_and_holds_up_no_command():
    snapshot = np.random.default_rng(0).integers(0, 256, 2 * PIECE_BYTES + 1, np.uint8)
    commands_came, assembly, arrived = threading.Event(), Assembly(), []

    def send(link, batch):
        commands_came.set()
        return asyncio.sleep(0)

    def send_adapter(link, piece):
        arrived.append((commands_came.wait(30), assembly.add(link, piece)))
        return asyncio.sleep(0)

    async def scenario():
        calls = {call.__name__: SimpleNamespace(remote=call) for call in (send, send_adapter)}
        link = RayWorkerLink(SimpleNamespace(**calls), LINK, 4)
        link.send([AdapterContent("digest", snapshot), Cancel("a")])
        while len(arrived) < 3:  # noqa: ASYNC110
            await asyncio.sleep(0.001)

    asyncio.run(scenario())
    assert arrived[:2] == [(True, None)] * 2
    assert arrived[2][1].snapshot.tobytes() == snapshot.tobytes()
    assert not assembly


def test_a_report_costs_one_call(actor):
    report = Report((), Load(running=3))

    async def scenario():
        receiving = asyncio.create_task(RayWorkerLink(actor, LINK, stall_timeout=4).receive())
        await settle()
        actor.receive.results[0].set_result(report)
        return await receiving

    assert asyncio.run(scenario()) is report
    assert actor.receive.arguments == [1]  # Four signs of life in each stall timeout.


def test_a_link_that_may_have_dropped_commands_sends_no_more_and_is_lost(actor):
    async def scenario():
        link = RayWorkerLink(actor, LINK, stall_timeout=4)
        link.send([Cancel("a")])
        await settle()
        actor.send.results[0].set_exception(ActorUnavailableError("cut off", None))
        await settle()
        link.send([Cancel("b")])
        await settle()
        with pytest.raises(WorkerLostError):
            await link.receive()
        link.disconnect()
        assert link.closed.is_set()

    asyncio.run(scenario())
    assert len(actor.send.arguments) == len(actor.disconnect.arguments) == 1


@pytest.mark.parametrize(("kind", "crashed"), [(EngineError, True), (LinkClosedError, False)])
def test_only_a_failed_engine_counts_as_a_crash(actor, kind, crashed):
    async def scenario():
        receiving = asyncio.create_task(RayWorkerLink(actor, LINK, stall_timeout=4).receive())
        await settle()
        actor.receive.results[0].set_exception(RayTaskError("receive", "", kind("the reason")))
        await receiving

    with pytest.raises(WorkerLostError, match="the reason") as lost:
        asyncio.run(scenario())
    assert lost.value.crashed is crashed
