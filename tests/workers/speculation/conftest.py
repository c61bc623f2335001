import importlib
from functools import cache
from pathlib import Path

import pytest

from tests.support import drafters

# From a name such as "ngram-vision" to a function that saves a target and names its drafter.
# The targets of names that end in "-vision" are Gemma 4 with its tower.
PAIRS = {
    name: save
    for path in sorted(Path(drafters.__path__[0]).glob("*.py"))
    for name, save in importlib.import_module(f"{drafters.__name__}.{path.stem}").PAIRS.items()
}


@pytest.fixture(scope="session")
def saved_pair(tmp_path_factory):
    return cache(lambda name: PAIRS[name](tmp_path_factory.mktemp(name)))


@pytest.fixture(params=PAIRS)
def pair_name(request):
    return request.param
