"""A head's own cache stays right through cache hits, chunks, crowds, images and failures."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from instep_core.config import EngineConfig
from instep_kernels.cache_layers import PAGE_TOKENS
from instep_kernels.reference.backend import ReferenceBackend
from instep_workers.check.models.pairs import HEAD_PAIRS
from instep_workers.check.models.text import save_target
from instep_workers.speculation.drafter import DraftSampler
from instep_workers.startup.build import start_engine
from tests.support.engines import Driver, fresh_engine, random_prompt
from tests.support.proposals import BIASED, assert_agree, drafting_engine, record
from tests.support.vision import SMALL_IMAGE_TOKEN, image_prompt, random_image

KINDS = ["eagle3-dense", "mtp-hybrid", "assistant-sliding"]
LONG = replace(BIASED, max_tokens=40, temperature=1.0)


def text(length, seed=0):
    return random_prompt(length, seed, vocab=SMALL_IMAGE_TOKEN)


def bits(proposals):
    return [proposal.bits for proposal in proposals]


@pytest.mark.parametrize("pair", HEAD_PAIRS)
@pytest.mark.parametrize("shared", [2 * PAGE_TOKENS, 2 * PAGE_TOKENS + 5])
def test_the_same_logits_cold_cached_chunked_and_crowded(saved_pair, pair, shared):
    target, draft = saved_pair(pair)
    prompt, other = text(shared) + text(7, seed=1), text(shared) + text(7, seed=2)
    assert prompt[shared] != other[shared]
    _, cold = record(drafting_engine(target, draft), prompt)

    warm = drafting_engine(target, draft)
    warm.generate(other, BIASED, message_ends=(shared,))
    answer, cached = record(warm, prompt)
    assert answer.cached == shared
    assert bits(cached) == bits(cold)

    for step_tokens in (5, PAGE_TOKENS):
        _, chunked = record(drafting_engine(target, draft, step_tokens=step_tokens), prompt)
        assert bits(chunked) == bits(cold)

    crowd = drafting_engine(target, draft)
    crowd.submit(text(9, seed=3), LONG)
    assert bits(record(crowd, prompt)[1]) == bits(cold)


@pytest.mark.parametrize("pair", KINDS)
def test_a_failed_round_is_asked_for_again(saved_pair, pair):
    target, draft = saved_pair(pair)
    prompts, sample, seen = [text(20), text(9, seed=1)], DraftSampler.__call__, []

    def failing(self, logits, sequences):
        if len(sequences) > 1:
            raise RuntimeError("not in company")
        if sequences[0].job.prompt == prompts[0]:
            seen.append(self.in_target_ids(logits)[0].clone())
        return sample(self, logits, sequences)

    with patch.object(DraftSampler, "__call__", failing):
        drafting_engine(target, draft).generate_all(prompts, BIASED)
    _, alone = record(drafting_engine(target, draft), prompts[0])
    for row, proposal in zip(seen, alone, strict=True):
        named = proposal.logits.isfinite()
        assert torch.equal(row[named], proposal.logits[named])


@pytest.mark.parametrize("pair", KINDS)
def test_the_reference_back_end_agrees(saved_pair, pair):
    target, draft = saved_pair(pair)
    settings = {"dtype": "float32", "cache_tokens": 256}
    config = EngineConfig(model=str(target), draft=str(draft), draft_tokens=3, **settings)
    _, expected = record(Driver(start_engine(config, ReferenceBackend())[0]), text(29))
    _, proposals = record(drafting_engine(target, draft, **settings), text(29))
    rows = iter(expected)
    assert_agree(proposals, lambda proposal: next(rows).logits)


@pytest.mark.parametrize("pair", KINDS)
def test_lower_precision_stays_close_and_changes_no_answer(saved_pair, pair):
    target, draft = saved_pair(pair)
    exact = record(drafting_engine(target, draft, dtype="float32"), text(29))[1][0]
    for settings, most in [({}, 0.03), ({"quantize": "q8_0"}, 0.3)]:
        answer, (first, *_) = record(drafting_engine(target, draft, **settings), text(29))
        assert answer.bits == fresh_engine(target, **settings).generate(text(29), BIASED).bits
        assert first.items == exact.items
        both = first.logits.isfinite() & exact.logits.isfinite()
        assert 0 < (first.logits - exact.logits)[both].abs().mean() < most


@pytest.mark.parametrize("pair", ["eagle3-vision", "assistant-vision"])
def test_an_image_that_ends_past_position_2390_and_then_again(saved_pair, pair):
    target, draft = saved_pair(pair)
    image = random_image("gemma4", start=2370)
    prompt = text(image.start) + (SMALL_IMAGE_TOKEN,) * image.length + text(5, seed=1)
    assert image.start + image.length > 2390
    expected = fresh_engine(target).generate(prompt, LONG, images=(image,))

    driver = drafting_engine(target, draft)
    cold, first = record(driver, prompt, LONG, images=(image,))
    again, second = record(driver, prompt, LONG, images=(image,))
    assert cold.bits == again.bits == expected.bits
    assert (cold.cached, again.cached) == (0, len(prompt) - 1)
    assert cold.accepted and cold.rejected
    assert bits(first) == bits(second)
    assert driver.engine.load().position_violations_total == 0


@pytest.mark.parametrize("drafter", ["eagle3", "assistant", "text-only"])
def test_drafting_goes_on_after_an_image_and_in_a_follow_up(saved_pair, tmp_path, drafter):
    if drafter == "text-only":
        target, draft = saved_pair("eagle3-vision")[0], save_target(tmp_path, "llama")
    else:
        target, draft = saved_pair(f"{drafter}-vision")
    prompt, images = image_prompt("gemma4", images=(0,))
    plain, driver = fresh_engine(target), drafting_engine(target, draft)
    for turn in range(2):
        expected = plain.generate(prompt, LONG, images=images)
        answer, _ = record(driver, prompt, LONG, images=images)
        assert answer.bits == expected.bits
        assert answer.accepted and answer.rejected
        assert answer.cached >= expected.cached - 1 and bool(answer.cached) == bool(turn)
        prompt = (*prompt, *answer.tokens, *text(6, seed=9))
