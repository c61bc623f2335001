"""What `instep train-drafter` 0.1.0 stored still opens whole.

`released/head` is its output for `released/target` and PROMPTS, after 120 seconds of the clock
that the `train` fixture has. Never write these files again with newer code.
"""

import shutil
from dataclasses import replace
from pathlib import Path

from tests.support.engines import GREEDY, fresh_engine

TARGET, HEAD = (Path(__file__).with_name("released") / name for name in ("target", "head"))
PROMPTS = [(3 + i, 4 + i, 5, 6) for i in range(6)]


def test_it_drafts_as_it_was_trained_to():
    options = replace(GREEDY, max_tokens=16)
    plain, drafting = fresh_engine(TARGET), fresh_engine(TARGET, draft=HEAD, draft_tokens=1)
    answers = [drafting.generate(prompt, options) for prompt in PROMPTS]
    assert [a.bits for a in answers] == [plain.generate(p, options).bits for p in PROMPTS]
    # By chance, one draft in 32 would be right.
    assert sum(a.accepted for a in answers) > sum(a.rejected for a in answers)


def test_its_run_resumes_with_nothing_lost(train, tmp_path):
    folder, said = shutil.copytree(HEAD, tmp_path / "head"), []
    score = train(folder, 120, model=TARGET, prompts=PROMPTS, report=said.append)
    assert "resuming after step 118" in said[0]
    assert str(score) == "2.29 tokens a step (drafts accepted: 71%, 43%, 14%)"
    for name in ("model.safetensors", "training/answers-0.pt", "training/held-out.pt"):
        assert (folder / name).read_bytes() == (HEAD / name).read_bytes()

    train(folder, 125, model=TARGET, prompts=PROMPTS, report=said.append)
    assert "step 123," in said[-1]
