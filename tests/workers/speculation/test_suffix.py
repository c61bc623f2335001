"""The suffix drafter: what it proposes, whose answers it draws on, and where it is the default."""

from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_core.messages import Job
from instep_workers.engine.sequence import Sequence
from instep_workers.kv_cache.table import PositionTable
from instep_workers.speculation import suffix
from instep_workers.speculation.sources import default_draft_source
from instep_workers.speculation.suffix import SuffixDrafter
from instep_workers.startup.build import start_engine
from tests.support.engines import GREEDY, SAMPLED, Driver, fresh_engine, random_prompt

# Noise makes an answer that nothing but the same answer predicts.
NOISY = replace(SAMPLED, temperature=50.0, top_p=1.0, max_tokens=40)
SHARED = {"cache_salt": "ann", "shares_answers": True}


def sequence_of(prompt, answer=(), name="job", namespace=(0, 0)):
    job = Job(id=name, prompt=tuple(prompt), sampling=GREEDY, shares_answers=True)
    table = PositionTable(SimpleNamespace(windows=()), [*prompt, *answer], namespace=namespace)
    return Sequence(job, table, 2**20, 0.0)


def chain(drafter, sequence, most):
    table, drafts = sequence.table, []
    while len(drafts) < most and (draft := drafter.propose([sequence])[0]):
        drafts.append(draft)
        table.items.append(draft.token)
        table.drafted += 1
    del table.items[len(table) - table.drafted :]
    table.drafted = 0
    return drafts


def tokens(drafts):
    return [draft.token for draft in drafts]


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        ([1, 2, 3, 4, 9, 2, 5, 1, 2], [3, 4, 9]),
        ([1, 7, 2, 1, 7, 3, 1, 8, 4, 1], [7, 3, 1]),
        ([5, 6, 5], [6, 5, 6]),
        ([1, 2, -77, -77, 3, 1], [2]),
        ([1, 2, 3], []),
        ([200_000, 0xD800, 200_000], [0xD800, 200_000, 0xD800]),
    ],
    ids=["longest", "commonest-then-latest", "past-the-end", "image", "new", "large-ids"],
)
def test_what_follows_a_match(items, expected):
    assert tokens(chain(SuffixDrafter(), sequence_of(items), 3)) == expected


def test_confidence_rises_with_a_matchs_length():
    drafts = chain(SuffixDrafter(), sequence_of([*range(100), 0]), 60)
    assert tokens(drafts) == [*range(1, 61)]
    confidences = [draft.confidence for draft in drafts]
    assert confidences == sorted(confidences) and confidences[0] < 0.4 < 0.9 < confidences[-1]


def test_a_match_goes_on_after_an_edit():
    # 21 also comes later, before 99, and a fresh search would take that.
    drafter, sequence = SuffixDrafter(), sequence_of([*range(30), 21, 99], range(19))
    for token in (19, 500, 21):
        chain(drafter, sequence, 4)
        sequence.table.items.append(token)
    assert tokens(chain(drafter, sequence, 3)) == [22, 23, 24]


def test_a_match_that_holds_needs_no_search(monkeypatch):
    drafter, sequence = SuffixDrafter(), sequence_of(range(100_000), range(4))
    chain(drafter, sequence, 1)
    monkeypatch.delattr(suffix, "_longest_matches")
    for token in range(4, 50):
        sequence.table.items.append(token)
        assert tokens(chain(drafter, sequence, 2)) == [token + 1, token + 2]


def test_the_oldest_answers_go_first(monkeypatch):
    monkeypatch.setattr(suffix, "KEPT_TOKENS", 400)
    monkeypatch.setattr(suffix, "KEPT_TOKENS_EACH", 100)
    drafter = SuffixDrafter()

    def knows(tenant, token):
        drafter.forget("job")
        return bool(chain(drafter, sequence_of([token], namespace=(0, tenant)), 1))

    for tenant in range(3):
        for start in (100, 200, 300):
            drafter.keep_answer(sequence_of([1], range(start, start + 48), namespace=(0, tenant)))
    assert [knows(tenant, 300) for tenant in range(3)] == [False, True, True]
    assert [knows(2, token) for token in (100, 200, 300)] == [False, True, True]
    assert not knows(2, 247), "one answer does not run on into the next"


@pytest.mark.parametrize(
    ("first", "second", "reset", "draws"),
    [
        (SHARED, SHARED, None, True),
        (SHARED, SHARED | {"cache_salt": "bob"}, None, False),
        ({}, {}, None, False),
        ({"cache_salt": "ann"}, SHARED, None, False),
        (SHARED, {"cache_salt": "ann"}, None, False),
        (SHARED, SHARED, "after", False),
        (SHARED, SHARED, "during", False),
    ],
)
def test_only_the_same_salt_draws_on_an_answer(llama, first, second, reset, draws):
    prompt, driver = random_prompt(9), fresh_engine(llama, draft="ngram", draft_tokens=4)
    earlier = driver.answers[driver.submit(prompt, NOISY, **first)]
    driver.step()
    if reset == "during":
        driver.engine.reset_cache()
    driver.finish()
    if reset == "after":
        driver.engine.reset_cache()
    if reset:
        assert not driver.engine.speculator.drafter._history.answers
    later = driver.generate(prompt, NOISY, **second)
    assert later.bits == earlier.bits == fresh_engine(llama).generate(prompt, NOISY).bits
    if draws:
        assert later.accepted > 25 > 5 > earlier.accepted
    else:
        assert (later.accepted, later.rejected) == (earlier.accepted, earlier.rejected)


@pytest.mark.parametrize("family", ["llama", "mistral", "nemotron_h"])
def test_the_default_drafts_and_changes_no_id_size_or_bit(small_model, family):
    looping = replace(GREEDY, max_tokens=80, logit_bias=((5, 100.0),))
    seen = {}
    for draft in (None, "none"):
        config = EngineConfig(
            model=str(small_model(family)),
            draft=draft,
            device="cpu",
            threads=1,
            cache_tokens=256,
            max_running=4,
        )
        engine, info = start_engine(config)
        with closing(engine):
            answer, slots = Driver(engine).generate([5] * 40, looping), engine.storage.slots
        assert bool(answer.accepted) == (draft is None)
        sizes = info.cache_tokens, info.cache_bytes, engine.limits, slots and slots.size
        seen[draft] = answer.bits, info.engine_id, info.block_scope, sizes
    assert seen[None] == seen["none"]


@pytest.mark.parametrize(
    ("settings", "drafts"),
    [
        ({"tensor_parallel": 2}, True),
        ({"pipeline_parallel": 2}, False),
        ({"device": "cuda"}, False),
        ({"device": "cuda", "gpu_layers": 1}, False),
    ],
)
def test_where_the_default_drafts(settings, drafts):
    config = EngineConfig(model="any", **{"device": "cpu"} | settings)
    assert bool(default_draft_source(config)) == drafts


def test_a_depth_without_a_drafter_is_refused():
    with pytest.raises(ConfigError, match="--draft-tokens is for a drafter"):
        EngineConfig(model="any", draft="none", draft_tokens=2)
