import contextlib
from dataclasses import dataclass

import grpc
import httpx
import pytest

from instep_proto.v1.inference_pb2_grpc import InferenceServiceStub
from tests.support.fake_worker import FakeWorker, Served, serve


@dataclass
class Frontend:
    served: Served
    worker: FakeWorker
    channel: grpc.Channel
    stub: InferenceServiceStub

    def post(self, path, body):
        response = httpx.post(self.served.url + path, json=body, trust_env=False)
        assert response.status_code == 200, response.text
        return response.json()


def connect(stack, served, worker, options=()):
    options = [("grpc.enable_http_proxy", 0), *options]
    channel = stack.enter_context(grpc.insecure_channel(served.grpc_target, options))
    return Frontend(served, worker, channel, InferenceServiceStub(channel))


@pytest.fixture(scope="module")
def shared_server():
    with serve() as served:
        yield served


@pytest.fixture
def make_frontend(shared_server):
    """Gives the shared server a fresh worker, and connects with the given channel options."""
    worker = FakeWorker()
    shared_server.attach("w0", worker)
    with contextlib.ExitStack() as stack:
        yield lambda *options: connect(stack, shared_server, worker, options)
    shared_server.call(shared_server.server.router.pool.detach, "w0")


@pytest.fixture
def frontend(make_frontend):
    return make_frontend()


@pytest.fixture
def empty_front():
    """Starts a server of the test's own, whose worker is not attached yet."""
    with contextlib.ExitStack() as stack:
        yield lambda **config: connect(stack, stack.enter_context(serve(**config)), FakeWorker())
