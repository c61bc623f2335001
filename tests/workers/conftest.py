from functools import cache

import pytest

from tests.support.engines import SMALL_VOCAB
from tests.support.models import FAMILIES, save_random_model
from tests.support.vision import save_vision_model


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """From a family's name to the folder of its random model."""
    return cache(
        lambda family: save_random_model(
            tmp_path_factory.mktemp(family), family, vocab_size=SMALL_VOCAB
        )
    )


@pytest.fixture(params=FAMILIES)
def model(request, small_model):
    return small_model(request.param)


@pytest.fixture
def llama(small_model):
    return small_model("llama")


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    return cache(lambda family: save_vision_model(tmp_path_factory.mktemp(family), family))
