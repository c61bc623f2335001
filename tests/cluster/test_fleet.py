"""The fleet's decisions, with stand-ins for Ray's part."""

import asyncio
import contextlib
from dataclasses import replace
from types import SimpleNamespace

import pytest
from ray.exceptions import RayError

from instep_cluster.actors.membership import Membership
from instep_cluster.config import ClusterConfig, NoRoomError
from instep_cluster.process.failures import StallError
from instep_cluster.process.threads import first_of
from instep_cluster.supervision import autoscale, backoff, fleet, supervisor
from instep_core.config import EngineConfig
from instep_core.errors import InstepError, InvalidRequestError
from instep_core.messages import Load, WorkerInfo
from instep_router.config import RouterConfig

INFO = WorkerInfo(
    pid=1, engine_id="", vocab_size=1, max_context=8, cache_tokens=64, threads=3, kernels=""
)


class World:
    def __init__(self):
        self.free = ["a", "a", "b"]
        """A node for each worker that there is room for."""
        self.info = INFO
        self.replicas = {}
        self.failures = []
        """For the next loads."""
        self.membership = Membership()


class FakeReplica:
    def __init__(self, world, id):
        self.id, self.info, self.load, self.engine = id, None, None, None
        self.drained = None
        self.placement = SimpleNamespace(claim=self._claim, node="")
        self.end = asyncio.get_running_loop().create_future()
        self._world = world
        world.replicas[id] = self

    async def _claim(self, seconds):
        await asyncio.sleep(0)
        if not self._world.free:
            raise NoRoomError("no room")
        self.placement.node = self._world.free.pop(0)

    async def spawn(self):
        return self

    async def run(self, engine, on_loaded, on_draining):
        self.engine = engine
        if self._world.failures:
            raise self._world.failures.pop()
        self.info, self.load = self._world.info, Load()
        on_loaded()
        await self.end
        on_draining()

    def drain(self, drain=None):
        self.drained = drain
        if not self.end.done():
            self.end.set_result(None)

    async def remove(self):
        del self._world.replicas[self.id]
        self._world.free += filter(None, [self.placement.node])


@pytest.fixture
def world(monkeypatch):
    world = World()
    monkeypatch.setattr(fleet, "Replica", lambda id, *_: FakeReplica(world, id))
    monkeypatch.setattr(backoff, "FIRST_DELAY", 0.001)
    yield world
    assert world.replicas == world.membership.workers == {}
    assert len(world.free) == 3


def new_fleet(world, workers, **settings):
    config = ClusterConfig(
        router=RouterConfig(model=""),
        engine=EngineConfig(model="", device="cpu"),
        workers=workers,
        ray_address="head:1",
        **settings,
    )
    return fleet.Fleet(config, "home", world.membership, "w")


def play(world, workers, scenario, **settings):
    async def main():
        workers_of = new_fleet(world, workers, **settings)
        running = asyncio.create_task(workers_of.run())
        async with asyncio.timeout(60):
            await workers_of.until_started()
            await scenario(workers_of)
        running.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await running

    asyncio.run(main())


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.001)


def test_first_workers_divide_their_own_node(world):
    async def scenario(_):
        assert [r.engine.host_workers for r in world.replicas.values()] == [2, 2, 1]

    play(world, 3, scenario)


@pytest.mark.parametrize(("workers", "failures"), [(4, []), (2, [InstepError("bad weights")])])
def test_a_first_start_that_fails_ends_everything(world, workers, failures):
    async def main():
        await new_fleet(world, workers).run()

    world.failures += failures
    with pytest.raises(InstepError, match="bad weights" if failures else "no room"):
        asyncio.run(main())


def test_a_lost_worker_is_replaced_however_often_the_next_fails(world):
    async def scenario(workers):
        world.failures += [RayError("the head is away"), InstepError("bad weights")]
        world.replicas["w-0"].end.set_exception(StallError("stalled"))
        await until(lambda: workers.ready() == ["w-3"])
        assert world.membership.exits == {"w-0": "stall", "w-1": "crash", "w-2": None}

    play(world, 1, scenario)


def test_prefill_workers_share_their_node_are_replaced_in_kind_and_never_scale(world):
    def layouts():
        engines = {id_: replica.engine for id_, replica in world.replicas.items()}
        return {id_: (e.tensor_parallel, e.host_workers) for id_, e in engines.items()}

    async def scenario(workers):
        assert layouts() == {"w-0": (1, 2), "prefill-w-0": (2, 2)}
        assert len(workers.loads()) == 1
        world.replicas["prefill-w-0"].end.set_exception(StallError("stalled"))
        await until(lambda: workers.ready() == ["w-0", "prefill-w-1"])
        world.replicas["prefill-w-1"].drain()
        await until(lambda: list(world.replicas) == workers.ready() == ["w-0", "prefill-w-2"])
        assert world.replicas["prefill-w-2"].engine.tensor_parallel == 2
        await workers.scale(2)
        await until(lambda: len(workers.ready()) == 3)
        world.replicas["w-0"].load = Load(running=1)
        await workers.scale(1)
        await until(lambda: list(world.replicas) == ["w-0", "prefill-w-2"])

    play(world, 1, scenario, prefill_workers=1, prefill_tensor_parallel=2)


def test_scaling_down_takes_the_idlest(world):
    async def scenario(workers):
        world.replicas["w-1"].load = Load(running=2)
        await workers.scale(1)
        await until(lambda: list(world.replicas) == ["w-1"])
        assert world.membership.exits == {"w-0": None, "w-2": None}

    play(world, 3, scenario)


def test_a_drained_worker_is_replaced_even_if_it_held_the_last_room(world):
    async def scenario(workers):
        world.replicas["w-0"].drain()
        await until(lambda: "w-0" not in workers.ready() and len(workers.ready()) == 3)

    play(world, 3, scenario)


def test_a_refused_order_changes_nothing(world):
    async def scenario(workers):
        with pytest.raises(InvalidRequestError, match="expected 1 to 5 by --min-workers"):
            await workers.scale(6)
        with pytest.raises(NoRoomError):
            await workers.scale(5)
        await until(lambda: list(world.replicas) == ["w-0"])
        assert workers.loads() == [Load()]

    play(world, 1, scenario, min_workers=1, max_workers=5)


def test_a_scale_that_cannot_fit_in_memory_is_refused(world, monkeypatch):
    mib = 2**20
    world.info = replace(INFO, cache_tokens=4000, fixed_bytes=1000 * mib, cache_bytes=4000 * mib)
    # The stand-ins report no resident memory, so the first still counts in full.
    monkeypatch.setattr("instep_workers.hardware.host.free_memory", lambda: 9000 * mib)

    async def scenario(workers):
        with pytest.raises(NoRoomError, match="at most 4,"):
            await workers.scale(256)
        assert list(world.replicas) == ["w-0"]
        await workers.scale(2)
        await until(lambda: workers.ready() == ["w-0", "w-1"])
        world.replicas["w-1"].drain()
        await until(lambda: workers.ready() == ["w-0", "w-2"])
        # The replacement keeps the smaller cache that there was room for.
        assert world.replicas["w-2"].engine.cache_tokens == 1500

    play(world, 1, scenario, role="worker")


def test_scaling_leaves_other_models_the_memory_that_their_caches_will_take(world, monkeypatch):
    mib = 2**20
    world.info = replace(INFO, cache_tokens=4000, fixed_bytes=1000 * mib, cache_bytes=4000 * mib)
    monkeypatch.setattr("instep_workers.hardware.host.free_memory", lambda: 10_500 * mib)

    async def scenario(other):
        workers = fleet.Fleet(other._config, "home", world.membership, "x", others=lambda: [other])

        async def scale():
            await workers.until_started()
            with pytest.raises(NoRoomError, match="500 MiB are free"):
                await workers.scale(2)
            world.replicas["w-0"].load = Load(memory_bytes=5000 * mib)  # No longer among the free.
            await workers.scale(2)
            await until(lambda: len(workers.ready()) == 2)

        await first_of(workers.run(), scale())

    play(world, 1, scenario, role="worker")


def test_five_rounds_of_scaling_give_all_room_back(world):
    async def scenario(workers):
        for turn in range(5):
            world.failures += [InstepError("bad weights")] * (turn == 2)
            await workers.scale(3)
            await until(lambda: len(workers.ready()) == 3)
            await workers.scale(1)
            await until(lambda: len(world.free) == 2)

    play(world, 1, scenario)


def test_a_long_queue_grows_the_fleet_and_a_lack_of_room_is_only_logged(world, monkeypatch, caplog):
    monkeypatch.setattr(supervisor, "AUTOSCALE_SECONDS", 0.001)
    monkeypatch.setattr(autoscale, "GROW_AFTER", 0.001)

    async def scenario(workers):
        def refused():
            for replica in world.replicas.values():
                replica.load = replica.info and Load(queue_seconds=5)
            return "no room" in caplog.text

        await first_of(
            supervisor.scale_with_load(workers, autoscale.Autoscaler(1, 5)), until(refused)
        )
        assert len(workers.ready()) == 3

    play(world, 1, scenario, min_workers=1, max_workers=5)
