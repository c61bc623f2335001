"""With a q8_0 cache, too, an answer has the bits of a cold, lone run."""

from dataclasses import replace

import pytest

from instep_kernels.cpu.backend import supported_isas
from instep_workers.check.models.pairs import PAIRS
from tests.support.engines import SAMPLED, fresh_engine, random_prompt
from tests.support.vision import SMALL_IMAGE_TOKEN

# Longer than a block of keys, and than any small model's window.
PROMPT = random_prompt(150, vocab=SMALL_IMAGE_TOKEN)


def engine(model, **settings):
    return fresh_engine(model, kv_dtype="q8_0", **settings)


def test_chunks_neighbours_hits_and_threads_change_no_bit(model):
    expected = engine(model).generate(PROMPT, SAMPLED).bits
    assert expected != fresh_engine(model).generate(PROMPT, SAMPLED).bits

    driver = engine(model, step_tokens=23, threads=3, isa=supported_isas()[:2][-1])
    driver.generate((*PROMPT[:47], *[0] * 20), SAMPLED, message_ends=(47,))
    others = [random_prompt(3 + 7 * i, seed=i + 1) for i in range(4)]
    *_, crowded = driver.generate_all([*others, PROMPT], SAMPLED)
    again = driver.generate(PROMPT, SAMPLED)
    assert (crowded.cached, again.cached) == (47, len(PROMPT) - 1)
    assert crowded.bits == again.bits == expected


def test_preempted(llama):
    sampling = replace(SAMPLED, max_tokens=60)
    prompts = [random_prompt(5 + i, seed=i) for i in range(4)]
    driver = engine(llama, cache_tokens=160)
    answers = driver.generate_all(prompts, sampling)
    assert driver.engine.load().preemptions_total > 0
    assert [a.bits for a in answers] == [engine(llama).generate(p, sampling).bits for p in prompts]


@pytest.mark.parametrize(
    "pair", ["eagle3-sliding", "mtp-hybrid", "mtp-latent", "assistant-sliding", "model-dense"]
)
def test_a_drafter_changes_no_bit(pair, tmp_path):
    target, draft = PAIRS[pair](tmp_path)
    sampling = replace(SAMPLED, max_tokens=40, logit_bias=((5, 9.0), (6, 9.0), (7, 9.0)))
    drafted = engine(target, draft=draft, draft_tokens=3).generate(PROMPT, sampling)
    assert drafted.accepted and drafted.rejected
    assert drafted.bits == engine(target).generate(PROMPT, sampling).bits
