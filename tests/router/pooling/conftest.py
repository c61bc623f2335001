import contextlib
import functools

import pytest

from instep_workers.check.models.pooling import save_pooling_model
from tests.support.local import serve_local
from tests.support.router_client import RouterClient


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    """A small model's folder, by its name. Tests must not change it."""
    return functools.cache(lambda name: save_pooling_model(tmp_path_factory.mktemp(name), name))


@contextlib.contextmanager
def _served(model):
    with serve_local(model, served_model_name="small") as served, RouterClient(served) as client:
        client.served = served
        yield client


@pytest.fixture(scope="package")
def embedder(folder):
    """A client of a real server. Its model has a token for each letter, and reads 320."""
    with _served(folder("bert")) as client:
        yield client


@pytest.fixture(scope="package")
def reranker(folder):
    with _served(folder("bert-reranker")) as client:
        yield client
