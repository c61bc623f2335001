from functools import cache

import pytest

from instep_workers.check.models.pooling import save_pooling_model


@pytest.fixture(scope="session")
def pooling_model(tmp_path_factory):
    """From a name in `POOLING_MODELS` to the folder of its random model."""
    return cache(lambda name: save_pooling_model(tmp_path_factory.mktemp(name), name))
