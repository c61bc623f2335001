import pytest

from tests.support.models import save_random_model


@pytest.fixture(scope="session")
def dense_model(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("dense"), max_position_embeddings=16_384)
