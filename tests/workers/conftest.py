import os
from collections import Counter, defaultdict
from functools import cache

import pytest

from instep_core.checkpoint.model_files import resolve_model
from instep_core.tokenization.tokenizer import load_tokenizer
from tests.support.engines import SMALL_VOCAB
from tests.support.models import FAMILIES, save_random_model
from tests.support.vision import save_vision_model

# One family of each kind of cache: pages alone, pages with windows, and recurrent state.
IN_BOTH_MODES = ("llama", "gemma4", "nemotron_h")


def pytest_collection_modifyitems(config, items):
    """In the exactness suite, the other families run every case, greedy and sampled by turns.

    The sampler is the same for all families. With INSTEP_EVERY_FAMILY=1, nothing is left out.
    """
    if os.environ.get("INSTEP_EVERY_FAMILY"):
        return
    modes = defaultdict(list)
    for item in items:
        params = dict(item.callspec.params) if hasattr(item, "callspec") else {}
        by_turns = item.path.name == "test_exact.py" and params.pop("sampling", None)
        if by_turns and params.get("model") not in (None, *IN_BOTH_MODES):
            modes[params["model"], item.originalname, repr(params)].append(item)
    turns, spare = Counter(), set()
    for (family, *_), runs in modes.items():
        turns[family] += 1
        spare |= set(runs) - {runs[turns[family] % len(runs)]}
    config.hook.pytest_deselected(items=list(spare))
    items[:] = [item for item in items if item not in spare]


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
def text_model(tmp_path_factory):
    """A random Llama with a row for each of its tokenizer's tokens, for tests that read text."""
    return save_random_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def tokenizer(text_model):
    return load_tokenizer(resolve_model(str(text_model)))


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    return cache(lambda family: save_vision_model(tmp_path_factory.mktemp(family), family))
