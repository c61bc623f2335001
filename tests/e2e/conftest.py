import pytest

from tests.support.models import save_random_model


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("tiny"), max_position_embeddings=4096)


@pytest.fixture(scope="session")
def slow_model(tmp_path_factory):
    """Large enough that a test can act in the middle of a prefill or of an answer."""
    return save_random_model(
        tmp_path_factory.mktemp("slow"),
        hidden_size=192,
        intermediate_size=2048,
        num_hidden_layers=12,
        max_position_embeddings=4096,
    )
