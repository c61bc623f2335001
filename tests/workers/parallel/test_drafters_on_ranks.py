"""On several ranks a drafter changes no answer, and guesses as it does on one."""

from dataclasses import replace

import pytest

from instep_workers.check.models.pairs import PAIRS
from tests.support.engines import fresh_engine
from tests.support.ranks import LAYOUTS
from tests.workers.speculation import test_matrix
from tests.workers.speculation.test_matrix import one_by_one, requests, together

HEADS = [name for name in PAIRS if not name.startswith(("ngram", "model"))]
SAMPLED = replace(test_matrix.SAMPLED, max_tokens=40)
CASES = [
    *((name, layout) for name in HEADS for layout in ("tensor", "pipeline")),
    *((name, "both") for name in ("eagle3-hybrid", "mtp-hybrid", "ngram-hybrid")),
    ("ngram-dense", "tensor"),
    ("model-hybrid", "tensor"),
    ("model-vision", "pipeline"),
]


@pytest.mark.parametrize(("name", "layout"), CASES)
def test_cold_cached_crowded_and_preempted(groups, tmp_path, name, layout):
    target, draft = PAIRS[name](tmp_path)
    prompts = requests(name)[:3]
    settings = {"dtype": "float32", "max_context": 96}
    drafting = {"draft": draft, "draft_tokens": 3, **settings}
    expected = together(fresh_engine(target, **settings), prompts, SAMPLED)

    driver = groups.engine(target, cache_tokens=96, step_tokens=13, **drafting, **LAYOUTS[layout])
    cold, cached = (one_by_one(driver, prompts[:1], SAMPLED)[0] for _ in range(2))
    crowd = together(driver, prompts * 2, SAMPLED)
    assert cold.bits == cached.bits == expected[0].bits
    assert [answer.bits for answer in crowd] == [answer.bits for answer in expected * 2]
    load = driver.engine.load()
    assert cached.cached > 0 and load.preemptions_total > 0
    assert load.drafter_failures_total == 0
    assert sum(answer.accepted for answer in crowd) > 0

    # A head that read the wrong layers or slices would still give the right answer.
    alone = fresh_engine(target, cache_tokens=96, step_tokens=13, **drafting)
    assert guesses(driver, prompts[0]) == guesses(alone, prompts[0])


def guesses(driver, prompt):
    drafter, seen = driver.engine.speculator.drafter, []
    guess = drafter.propose
    drafter.propose = lambda sequences: seen.extend(made := guess(sequences)) or made
    driver.engine.reset_cache()
    one_by_one(driver, [prompt], replace(SAMPLED, max_tokens=12))
    assert any(seen)
    return [(made.token, made.confidence) for made in seen if made]
