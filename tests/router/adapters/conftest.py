import pytest

from instep_workers.check.models.adapters import write_adapter
from tests.support.infill import save_infill_model
from tests.support.redis_server import Server
from tests.support.tool_templates import TEMPLATES


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    folder = save_infill_model(tmp_path_factory.mktemp("model"))
    (folder / "chat_template.jinja").write_text(TEMPLATES["hermes"])
    return folder


@pytest.fixture(scope="package")
def sources(model, tmp_path_factory):
    """Three adapters of one size."""
    return [write_adapter(model, tmp_path_factory.mktemp("adapter"), seed) for seed in range(3)]


@pytest.fixture
def redis(tmp_path):
    with Server(tmp_path) as server:
        yield server
