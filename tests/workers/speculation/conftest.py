from functools import cache

import pytest

from instep_workers.check.models.pairs import PAIRS


@pytest.fixture(scope="session")
def saved_pair(tmp_path_factory):
    return cache(lambda name: PAIRS[name](tmp_path_factory.mktemp(name)))


@pytest.fixture(params=PAIRS)
def pair_name(request):
    return request.param
