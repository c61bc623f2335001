"""Simulated routers and workers for tests that follow one story."""

import asyncio
import functools

from instep_router.types.request import Encoded, Request, RequestOptions
from tests.simulator import clock
from tests.simulator.callers import Call
from tests.simulator.machines import SimLink, SimWorker, opened
from tests.simulator.model import Layout, ToyModel

FULL = Layout()


def simulated(test):
    """Runs an async test on the virtual clock."""

    async def bounded(**fixtures):
        async with asyncio.timeout(3600):
            await test(**fixtures)

    @functools.wraps(test)
    def run(**fixtures):
        clock.run(bounded(**fixtures))

    return run


def add_worker(name, *routers, layout=FULL, pages=400, weights=0, **options):
    """`routes[router]` of the result can be cleared, to cut that router off."""
    model = ToyModel(layout, pages, weights, options.get("max_running", 8))
    worker = SimWorker(name, model, **{"max_context": 1024} | options)
    worker.routes = {router: opened() for router in routers}
    for router in routers:
        link(router, worker)
    return worker


def link(router, worker):
    router.pool.attach(worker.id, worker.info, SimLink(worker, worker.routes[router]))


def request(prompt=(1, 2, 3), max_tokens=100, **options):
    defaults = {"seed": 5, "logprobs": 0, "ignore_eos": True, "max_tokens": max_tokens}
    return Request(prompts=(Encoded(tuple(prompt)),), options=RequestOptions(**defaults | options))


def start(router, *args, pause=0.0, **options):
    """A task whose result is the finished `Call`."""
    return asyncio.create_task(Call(request(*args, **options)).make(lambda: router, pause))


def workers_of(call):
    """In the order in which its first choice was on them."""
    timeline = call.generation.timeline
    return [move.source for move in timeline.moves if move.choice == 0] + [timeline.workers[0]]


def now():
    return asyncio.get_running_loop().time()
