import pytest

from tests.simulator.model import save_model_files


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    return save_model_files(tmp_path_factory.mktemp("toy"))
