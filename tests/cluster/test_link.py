import asyncio
from types import SimpleNamespace

import pytest
import ray
from ray.exceptions import ActorUnavailableError, RayTaskError

from instep_cluster.link import RayWorkerLink
from instep_core.errors import EngineError
from instep_core.messages import Cancel, Load, Report
from instep_router.link import WorkerLostError


class Method:
    """Records each remote call, which stays unanswered until the test settles it."""

    def __init__(self):
        self.arguments = []
        self.results = []

    def remote(self, argument):
        self.arguments.append(argument)
        self.results.append(asyncio.get_running_loop().create_future())
        return self.results[-1]


@pytest.fixture
def actor(monkeypatch):
    monkeypatch.setattr(ray, "kill", lambda actor: setattr(actor, "killed", True))
    return SimpleNamespace(send=Method(), receive=Method(), killed=False)


async def settle():
    for _ in range(3):
        await asyncio.sleep(0)


def test_commands_go_in_order_in_batches_with_one_call_in_flight(actor):
    a, b, c, d, e = map(Cancel, "abcde")

    async def scenario():
        link = RayWorkerLink("w", actor)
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


def test_a_report_costs_one_call(actor):
    report = Report((), Load(running=3))

    async def scenario():
        receiving = asyncio.create_task(RayWorkerLink("w", actor).receive())
        await settle()
        actor.receive.results[0].set_result(report)
        return await receiving

    assert asyncio.run(scenario()) is report
    assert len(actor.receive.arguments) == 1


def test_a_worker_that_may_have_missed_commands_is_killed(actor):
    async def scenario():
        link = RayWorkerLink("w", actor)
        link.send([Cancel("a")])
        await settle()
        actor.send.results[0].set_exception(ActorUnavailableError("cut off", None))
        await settle()
        link.send([Cancel("b")])
        await settle()

    asyncio.run(scenario())
    assert actor.killed
    assert len(actor.send.arguments) == 1


def test_a_worker_whose_engine_died_is_killed_and_the_reason_logged(actor, caplog):
    async def scenario():
        receiving = asyncio.create_task(RayWorkerLink("w", actor).receive())
        await settle()
        actor.receive.results[0].set_exception(RayTaskError("receive", "", EngineError("no pages")))
        await receiving

    with pytest.raises(WorkerLostError):
        asyncio.run(scenario())
    assert actor.killed
    assert "no pages" in caplog.text
