import pytest

import instep
from tests.support.infill import save_infill_model
from tests.support.local import serve_local
from tests.support.tool_templates import TEMPLATES
from tests.support.vision import save_vision_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Tiny and random, with infill tokens and a template that takes tools."""
    folder = save_infill_model(tmp_path_factory.mktemp("model"))
    (folder / "chat_template.jinja").write_text(TEMPLATES["hermes"])
    return folder


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("vision"), "idefics3", tokenizer=True)


@pytest.fixture(scope="session")
def served(model):
    with serve_local(model) as served:
        yield served


@pytest.fixture(scope="session")
def llm(model):
    with instep.LLM(model, threads=1, cache_tokens=8192) as llm:
        yield llm


@pytest.fixture(scope="session")
def client(served):
    with instep.Client(served.grpc_target) as client:
        yield client


@pytest.fixture(params=["llm", "client"])
def api(request):
    return request.getfixturevalue(request.param)
