"""No drafter changes an answer, on any model, with any option, in any state of the cache."""

from dataclasses import replace

import pytest

from tests.support.engines import GREEDY, fresh_engine, random_prompt
from tests.support.vision import SMALL_IMAGE_TOKEN, image_prompt

# A bias towards a few tokens makes a random model repeat itself now and then, and gives a random
# drafter, which sees the same bias, a fair chance.
FEW = replace(GREEDY, max_tokens=60, logit_bias=((5, 9.0), (6, 9.0), (7, 9.0)))
SAMPLED = replace(FEW, temperature=1.0, seed=3)
OPTIONS = {
    "greedy": FEW,
    "sampled": SAMPLED,
    "penalties": replace(SAMPLED, repetition_penalty=1.1, frequency_penalty=0.1),
    "stop": replace(SAMPLED, stop_token_ids=frozenset({8})),
    "edge": replace(SAMPLED, max_tokens=500),
}
CONTEXT = 128


def requests(pair_name):
    if pair_name.endswith("-vision"):
        prompts = [image_prompt("gemma4", images=(i,), text=4, seed=i) for i in range(5)]
        return [(tokens, tuple(images)) for tokens, images in prompts]
    return [(random_prompt(18 + 3 * i, i, vocab=SMALL_IMAGE_TOKEN), ()) for i in range(5)]


def together(driver, prompts, sampling):
    ids = [driver.submit(tokens, sampling, images=images) for tokens, images in prompts]
    driver.finish()
    return [driver.answers[job_id] for job_id in ids]


def one_by_one(driver, prompts, sampling):
    return [together(driver, [prompt], sampling)[0] for prompt in prompts]


@pytest.mark.parametrize("option", OPTIONS)
def test_cold_cached_crowded_and_preempted(saved_pair, pair_name, option):
    target, draft = saved_pair(pair_name)
    prompts, sampling = requests(pair_name), OPTIONS[option]
    plain = fresh_engine(target, max_context=CONTEXT)
    expected = one_by_one(plain, prompts, sampling)
    # Just enough bias towards the stop token that some answers reach it.
    biases = iter(range(8, 30))
    while option == "stop" and not any(answer.finish == "stop" for answer in expected):
        sampling = replace(sampling, logit_bias=(*FEW.logit_bias, (8, next(biases) / 2)))
        expected = one_by_one(plain, prompts, sampling)
    if option == "edge":
        assert len(prompts[0][0]) + len(expected[0].tokens) == CONTEXT

    def drafting(**settings):
        return fresh_engine(target, draft=draft, draft_tokens=3, max_context=CONTEXT, **settings)

    driver, small = drafting(), drafting(cache_tokens=CONTEXT)
    runs = {
        "cold": one_by_one(driver, prompts, sampling),
        "cached": one_by_one(driver, prompts, sampling),
        "crowd": together(drafting(step_tokens=13), prompts, sampling),
        "preempted": together(small, prompts * 2, sampling)[:5],
    }
    assert [answer.cached for answer in runs["cached"]] == [len(p) - 1 for p, _ in prompts]
    assert small.engine.load().preemptions_total > 0
    for engine in (driver.engine, small.engine):
        assert engine.load().drafter_failures_total == engine.load().position_violations_total == 0
    for state, answers in runs.items():
        assert [answer.bits for answer in answers] == [answer.bits for answer in expected], state
        assert sum(answer.accepted for answer in answers) > 0, state
        assert sum(answer.rejected for answer in answers) > 0, state


def test_an_adapting_depth_changes_nothing(saved_pair, pair_name):
    target, draft = saved_pair(pair_name)
    prompts = requests(pair_name)
    driver = fresh_engine(target, draft=draft)
    answers = one_by_one(driver, prompts, SAMPLED)
    assert driver.engine.load().drafter_failures_total == 0
    expected = one_by_one(fresh_engine(target), prompts, SAMPLED)
    assert [answer.bits for answer in answers] == [answer.bits for answer in expected]


def test_the_same_drafts_whatever_the_cache_or_chunks(saved_pair, pair_name):
    """A drafter whose own state went stale would still give the right answer, only slower."""
    target, draft = saved_pair(pair_name)
    prompts = requests(pair_name)[:2]
    driver = fresh_engine(target, draft=draft, draft_tokens=3)
    cold, cached = (one_by_one(driver, prompts, SAMPLED) for _ in range(2))
    crowd = together(fresh_engine(target, draft=draft, draft_tokens=3), prompts, SAMPLED)
    outcomes = [[(a.accepted, a.rejected) for a in answers] for answers in (cold, cached, crowd)]
    assert outcomes[0] == outcomes[1] == outcomes[2]
