"""A draft head's layers travel with the pages, and never reach a worker with another drafter."""

from dataclasses import replace

from instep_workers.check.models.pairs import HEAD_PAIRS
from instep_workers.kv_stores.host import HostStore
from tests.support.engines import fresh_engine, random_prompt
from tests.support.vision import SMALL_IMAGE_TOKEN
from tests.workers.speculation import test_matrix

PROMPT = random_prompt(90, vocab=SMALL_IMAGE_TOKEN)
SAMPLING = replace(test_matrix.SAMPLED, max_tokens=30)


def test_loaded_pages_give_the_same_drafts(saved_pair, pair_name):
    (target, draft), host = saved_pair(pair_name), HostStore(2**28)
    first, second = (
        fresh_engine(target, draft=draft, draft_tokens=3, stores=[host]) for _ in range(2)
    )
    cold, loaded = (driver.generate(PROMPT, SAMPLING) for driver in (first, second))
    assert second.loaded_tokens() == {"host": len(PROMPT) - 1}
    assert (loaded.accepted, loaded.rejected) == (cold.accepted, cold.rejected) != (0, 0)
    plain = fresh_engine(target, stores=[host]).generate(PROMPT, SAMPLING)
    assert plain.cached == (0 if pair_name in HEAD_PAIRS else len(PROMPT) - 1)
    assert loaded.bits == cold.bits == plain.bits
