import pytest

from tests.support.ranks import Groups


@pytest.fixture(scope="session")
def _groups():
    groups = Groups()
    yield groups
    groups.close()


@pytest.fixture
def groups(_groups):
    yield _groups
    _groups.info = None
    assert _groups.close_engines() == []
