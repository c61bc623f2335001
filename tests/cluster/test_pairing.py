"""Only processes of one protocol pair up. The actors are real objects, with no Ray between."""

import asyncio
import os
from types import SimpleNamespace
from unittest import mock

import pytest
from ray.exceptions import RayTaskError

from instep_cluster.actors import connector, worker_actor
from instep_cluster.config import ClusterConfig
from instep_cluster.process.failures import StallError
from instep_cluster.supervision import replica
from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_core.messages import Load
from instep_core.protocol import PROTOCOL_ID
from instep_router.config import RouterConfig
from tests.cluster.test_fleet import INFO
from tests.simulator.clock import run

CONFIG = ClusterConfig(router=RouterConfig(model="m"), engine=EngineConfig(model="m"))


class ModelFreeActor(worker_actor.WorkerActor):
    def build_worker(self, config):
        return SimpleNamespace(load=Load, connect=lambda: 0, info=INFO)


class Handle:
    """Runs `greet` and `connect` on a loaded actor. Any other call is noted, and never ends."""

    def __init__(self, answers=("greet", "connect")):
        with mock.patch.dict(os.environ), mock.patch.object(worker_actor, "set_up_logging"):
            self.actor = ModelFreeActor("worker-0", "text", 30, 30)
        asyncio.run(self.actor.load(CONFIG.engine))
        self.calls, self.answers = [], answers

    def __getattr__(self, method):
        async def remote(*arguments):
            self.calls.append(method)
            if method not in self.answers:
                await asyncio.Event().wait()
            try:
                return await getattr(self.actor, method)(*arguments)
            except ConfigError as error:
                raise RayTaskError(method, "", error) from None

        return SimpleNamespace(remote=remote)


@pytest.mark.parametrize("protocol", [PROTOCOL_ID, "another"], ids=["equal", "unequal"])
def test_a_router_links_only_to_a_worker_of_its_protocol(monkeypatch, caplog, protocol):
    monkeypatch.setattr(connector, "PROTOCOL_ID", protocol)
    router, worker = SimpleNamespace(pool=mock.Mock(), config=CONFIG.router), Handle()

    async def scenario():
        connector.WorkerConnector(router, "worker-0", worker, counted=True)
        await asyncio.sleep(60)

    run(scenario())
    refused = protocol != PROTOCOL_ID
    assert worker.calls.count("connect") == 1
    assert (router.pool.attach.called, router.pool.detach.called) == (not refused, refused)
    assert ("same version of instep" in caplog.text) == refused


def supervise(*ranks):
    class Prepared(replica.Replica):
        def spawn_rank(self, rank):
            return ranks[rank]

    engine = EngineConfig(model="m", pipeline_parallel=len(ranks))
    worker = Prepared("worker-0", ClusterConfig(router=CONFIG.router, engine=engine), "home")
    asyncio.run(worker.spawn())
    run(worker.run(engine, lambda: None, lambda: None))


def test_the_supervisor_sends_no_message_to_a_rank_of_another_protocol(monkeypatch):
    monkeypatch.setattr(replica, "PROTOCOL_ID", "another")
    rank = Handle()
    with pytest.raises(ConfigError, match=f"{PROTOCOL_ID}.*another"):
        supervise(rank)
    assert rank.calls == ["greet"]


def test_nothing_loads_until_every_rank_has_answered_the_greeting():
    ranks = Handle(), Handle(answers=())
    with pytest.raises(StallError, match="rank-1 does not answer"):
        supervise(*ranks)
    assert [rank.calls for rank in ranks] == [["greet"], ["greet"]]
