"""Replacing workers one by one, with stand-ins for Ray's part."""

# ruff: noqa: F811

import asyncio
import contextlib
import mmap
from dataclasses import replace

import pytest

from instep_cluster.actors.weights_order import Order, Weights
from instep_cluster.actors.worker_actor import Heartbeat
from instep_cluster.process.activity import STEP_BYTES, Activity, moved_bytes
from instep_cluster.process.threads import first_of
from instep_cluster.supervision import new_weights
from instep_cluster.supervision.replica import HungLoadError
from instep_cluster.supervision.succession import FINISH_SECONDS
from instep_core.errors import InstepError
from tests.cluster.test_fleet import INFO, play, until, world  # noqa: F401
from tests.cluster.test_pairing import Handle, supervise

NEW = Weights("1", "/new")


class Board:
    def __init__(self, order):
        self.order = order

    async def read(self):
        return self.order

    async def write(self, order):
        self.order = order

    @contextlib.asynccontextmanager
    async def turn(self, home):
        yield True


def models(world):
    return sorted(each.engine.model for each in world.replicas.values() if each.info)


async def follow(workers, board, done):
    """Returns the fewest workers that were ready meanwhile."""
    counts = []

    async def watch():
        while not done():
            counts.append(len(workers.ready()))
            await asyncio.sleep(0)

    await first_of(new_weights.follow_orders(workers, board, "home"), watch())
    return min(counts)


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    monkeypatch.setattr(new_weights, "POLL_SECONDS", 0)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_new_weights_cost_a_worker_only_where_there_is_no_room(world, count):
    async def scenario(workers):
        old = list(world.replicas.values())
        fewest = await follow(
            workers, Board(Order(NEW, Weights())), lambda: models(world) == ["/new"] * count
        )
        assert fewest == min(count, 2)
        assert all(each.drained.seconds == FINISH_SECONDS and each.drained.replaced for each in old)
        lost = next(iter(world.replicas.values()))
        lost.end.set_exception(InstepError("crashed"))
        await until(lambda: lost.id not in world.replicas and models(world) == ["/new"] * count)

    play(world, count, scenario)


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("loaded_first", [0, 1])
def test_a_failed_load_brings_every_worker_back_to_the_old_weights(world, count, loaded_first):
    async def scenario(workers):
        if loaded_first:
            await workers.replace_one(NEW)
        world.failures.append(InstepError("damaged"))
        board = Board(Order(NEW, Weights()))
        await follow(workers, board, lambda: board.order.failed and models(world) == [""] * count)
        assert board.order == Order(Weights(), None, NEW.id, "damaged")

    play(world, count, scenario)


@pytest.mark.parametrize(("free_mib", "fewest"), [(5000, 1), (4999, 0)])
def test_a_local_successor_starts_first_only_if_its_weights_and_cache_fit(
    world, monkeypatch, free_mib, fewest
):
    world.info = replace(INFO, fixed_bytes=1000 * 2**20, cache_bytes=4000 * 2**20)
    monkeypatch.setattr("instep_workers.hardware.host.free_memory", lambda: free_mib * 2**20)

    async def scenario(workers):
        board = Board(Order(NEW, Weights()))
        assert await follow(workers, board, lambda: models(world) == ["/new"]) == fewest

    play(world, 1, scenario, role="worker")


def test_the_only_worker_drains_after_its_successor_and_stays_if_that_fails(world, caplog):
    async def scenario(workers):
        only = world.replicas["w-0"]
        world.failures.append(InstepError("damaged"))
        only.on_wants_successor()
        await until(lambda: "damaged" in caplog.text)
        assert workers.ready() == ["w-0"] and not only.drained
        only.on_wants_successor()
        while list(world.replicas) != ["w-2"]:
            assert workers.ready()
            await asyncio.sleep(0)
        assert only.drained.seconds is None

    play(world, 1, scenario)


def test_a_hung_first_load_is_replaced(world):
    async def scenario(workers):
        assert workers.ready() == ["w-1"] and world.membership.exits == {"w-0": "stall"}

    world.failures.append(HungLoadError("hangs"))
    play(world, 1, scenario)


def test_a_load_hangs_only_once_no_rank_has_moved_data_for_the_timeout():
    class Loading:
        """Its load never ends, and moves data until `busy_until`."""

        def __init__(self, busy_until):
            self.busy_until, self.now = busy_until, 0.0
            self.activity = Activity(lambda: self.now, self._measure)

        def _measure(self):
            return 0, int(min(self.now, self.busy_until)) * STEP_BYTES + int(self.now)

        async def greet(self, protocol):
            pass

        async def heartbeat(self, wait):
            await asyncio.sleep(wait)
            self.now += wait
            return Heartbeat(None, None, 0, "", self.activity.idle_seconds(), False)

    ranks = [Handle(answers=("greet", "heartbeat")) for _ in range(2)]
    ranks[0].actor, ranks[1].actor = Loading(busy_until=0), Loading(busy_until=1000)
    with pytest.raises(HungLoadError, match="loaded nothing for 600 s"):
        supervise(*ranks)
    assert 1600 < ranks[0].actor.now < 1605


def test_filling_memory_counts_as_activity():
    data = b"x" * (4 * STEP_BYTES)
    # Fresh pages: the allocator may hand out some that are resident already.
    with mmap.mmap(-1, len(data), flags=mmap.MAP_PRIVATE) as pages:
        before = moved_bytes()[0]
        pages.write(data)
        assert moved_bytes()[0] - before > len(data) // 2
