import pytest

from tests.support.contexts import ContextClient
from tests.support.fake_worker import FakeWorker, serve


@pytest.fixture(scope="module")
def served():
    with serve() as served:
        yield served


@pytest.fixture
def worker(served):
    worker = FakeWorker()
    served.attach("w0", worker)
    return worker


@pytest.fixture
def client(served, worker):
    with ContextClient(served) as client:
        yield client
