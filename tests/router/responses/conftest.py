import pytest

from tests.support.redis_server import Server
from tests.support.responses import ResponsesClient
from tests.support.scripted import serve_scripted


@pytest.fixture(scope="package")
def scripted():
    with serve_scripted() as (served, script), ResponsesClient(served) as client:
        yield script, client


@pytest.fixture
def script(scripted):
    scripted[0].say()
    return scripted[0]


@pytest.fixture
def client(scripted):
    return scripted[1]


@pytest.fixture
def redis(tmp_path):
    with Server(tmp_path) as server:
        yield server
