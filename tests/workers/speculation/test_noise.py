"""Noise is independent between prompts, and a function of the items alone."""

import random
from collections import Counter
from dataclasses import replace

from scipy.stats import chi2_contingency

from instep_kernels.noise import MASK, item_hash, items_hash
from tests.support.engines import GREEDY, fresh_engine, random_prompt
from tests.support.vision import SMALL_IMAGE_TOKEN, image_prompt

SAMPLED = replace(GREEDY, temperature=1.0, seed=3)


def test_one_seed_varies_templated_prompts_as_much_as_no_seed(llama):
    ending = random_prompt(12)
    prompts = [(5, 3 + i // 100, 3 + i % 100, *ending) for i in range(1000)]

    def first_tokens(seeds):
        driver = fresh_engine(llama)
        jobs = [
            driver.submit(prompt, replace(SAMPLED, max_tokens=1, seed=seed))
            for prompt, seed in zip(prompts, seeds, strict=True)
        ]
        driver.finish()
        return Counter(driver.answers[job].tokens[0] for job in jobs)

    seeded, unseeded = first_tokens([7] * 1000), first_tokens(range(1000, 2000))
    assert len(seeded) > 0.85 * len(unseeded) > 50
    # The test needs a fair count in each cell, so rare tokens share one.
    common = [token for token, count in (seeded + unseeded).items() if count >= 10]
    rows = [[counts[token] for token in common] for counts in (seeded, unseeded)]
    assert chi2_contingency([[*row, 1000 - sum(row)] for row in rows]).pvalue > 1e-3


def test_ten_tokens_and_ten_more_equal_twenty_with_every_drafter(saved_pair, pair_name):
    target, draft = saved_pair(pair_name)
    prompt, images = random_prompt(20, vocab=SMALL_IMAGE_TOKEN), ()
    if pair_name.endswith("-vision"):
        prompt, images = image_prompt("gemma4", images=(0,), text=4)
    # The bias gives a random drafter a fair chance.
    options = replace(SAMPLED, logit_bias=((5, 9.0), (6, 9.0), (7, 9.0)))

    def answer(driver, prompt, count):
        job = driver.submit(prompt, replace(options, max_tokens=count), images=images)
        driver.finish()
        return driver.answers[job]

    twenty = answer(fresh_engine(target), prompt, 20)
    first = answer(fresh_engine(target, draft=draft, draft_tokens=3), prompt, 10)
    more = answer(fresh_engine(target, draft=draft, draft_tokens=3), (*prompt, *first.tokens), 10)
    assert first.tokens + more.tokens == twenty.tokens
    assert first.scores + more.scores == twenty.scores
    assert first.accepted + first.rejected + more.accepted + more.rejected > 0


def test_the_hash_of_many_items_is_the_sum_of_each():
    chance = random.Random(0)
    # An image's items are large and negative.
    items = [chance.choice([chance.randrange(50000), -chance.getrandbits(256)]) for _ in range(99)]
    each = sum(item_hash(position, item) for position, item in enumerate(items, 7))
    assert items_hash(items, 7) == each & MASK
    assert items_hash([1, 2]) != items_hash([2, 1])
