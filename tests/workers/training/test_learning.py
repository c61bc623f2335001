from dataclasses import replace

import pytest
from safetensors.torch import load_file

from instep_workers.training import student
from instep_workers.training.examples import split_prompts
from tests.support.engines import GREEDY, SMALL_VOCAB, fresh_engine

WHOLE_CONTEXT = 40


def serve(target, prompts, head=None):
    """The answers, and the share of steps that kept each draft."""
    driver = fresh_engine(target, draft=head, draft_tokens=student.DEPTH)
    answers = [
        driver.generate(prompt, replace(GREEDY, max_tokens=WHOLE_CONTEXT - len(prompt)))
        for prompt in prompts
    ]
    load = driver.engine.load()
    assert load.drafter_failures_total == 0
    kept = load.accepted_drafts_total[: student.DEPTH]
    return [answer.bits for answer in answers], [n / load.proposed_drafts_total[0] for n in kept]


def test_a_served_head_is_accepted_as_often_as_the_trainer_says(
    train, target, prompts, tmp_path, monkeypatch
):
    monkeypatch.setattr(student, "DRAFT_VOCAB_SIZE", 192)
    score = train(tmp_path / "trained", seconds=70)
    train(tmp_path / "untrained", seconds=1)

    held_out = split_prompts(prompts)[1]
    answers, trained = serve(target, held_out, tmp_path / "trained")
    untrained = serve(target, held_out, tmp_path / "untrained")[1]
    assert answers == serve(target, held_out)[0]
    assert untrained[0] < 0.05
    assert trained[0] > 0.5 and trained[1] > 0.25 and trained[2] > 0.1
    # The saved weights are rounded, and serving drafts less at an answer's end.
    assert trained == pytest.approx(score.by_position, abs=0.07)

    weights = load_file(tmp_path / "trained" / "model.safetensors")
    assert weights["t2d"].shape == (SMALL_VOCAB,) and weights["d2t"].any()
    ids = [index + offset for index, offset in enumerate(weights["d2t"].tolist())]
    assert ids == weights["t2d"].nonzero()[:, 0].tolist() and len(ids) == 192


def test_a_head_learns_on_a_processor_without_bfloat16(train, tmp_path, monkeypatch):
    monkeypatch.setattr(student, "has_bfloat16", lambda: False)
    assert train(tmp_path, seconds=30).by_position[0] > 0.25


def test_prompts_are_held_out_whatever_their_order_or_repeats(prompts):
    learnt, held_out = split_prompts(prompts)
    assert sorted(learnt + held_out) == sorted(prompts) and len(held_out) == 12
    assert split_prompts(prompts[::-1] * 2) == (learnt, held_out)
