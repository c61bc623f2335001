import contextlib

import pytest

from tests.support.fake_worker import FakeWorker, serve
from tests.support.router_client import RouterClient


@pytest.fixture(scope="package")
def shared_server():
    with serve() as served:
        yield served


@pytest.fixture
def served(shared_server):
    """The shared server, with no worker left over from another test."""
    yield shared_server
    for status in shared_server.call(shared_server.server.router.cluster):
        shared_server.call(shared_server.server.router.pool.detach, status.id)


@pytest.fixture
def worker(served):
    worker = FakeWorker()
    served.attach("w0", worker)
    return worker


@pytest.fixture
def client(served):
    with RouterClient(served) as client:
        yield client


@pytest.fixture
def tokenizer(served):
    return served.server.router.tokenizer


@pytest.fixture
def own_server():
    """Starts a server with its own settings, and returns it with a client."""
    with contextlib.ExitStack() as stack:

        def start(*workers, **config):
            served = stack.enter_context(serve(*workers, **config))
            return served, stack.enter_context(RouterClient(served))

        yield start
