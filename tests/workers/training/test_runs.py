from itertools import count

import pytest
import torch

from instep_core.errors import ConfigError, EngineError
from instep_workers.training import run
from instep_workers.training.folder import open_folder
from tests.support.engines import SMALL_VOCAB
from tests.support.models import save_random_model


def interrupted_after(seconds):
    """Each second of work reads the clock twice."""
    ticks = count()

    def clock():
        if (now := next(ticks)) > 2 * seconds:
            raise KeyboardInterrupt
        return now

    return clock


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_resumed_run_gives_the_same_head(train, tmp_path):
    whole, pieces = tmp_path / "whole", tmp_path / "pieces"
    expected = train(whole, seconds=12)

    with pytest.raises(KeyboardInterrupt):
        train(pieces, seconds=12, cpu_clock=interrupted_after(2))
    assert not (pieces / "model.safetensors").exists()
    with pytest.raises(KeyboardInterrupt):
        train(pieces, seconds=12, cpu_clock=interrupted_after(7))
    unfinished = (pieces / "model.safetensors").read_bytes()
    (pieces / ".instep-partial").write_bytes(b"what a kill leaves")
    lines = []
    assert train(pieces, seconds=12, report=lines.append) == expected

    assert lines[0] == "0.1 of 0.2 minutes: resuming after step 4"
    finished = (pieces / "model.safetensors").read_bytes()
    assert unfinished != finished == (whole / "model.safetensors").read_bytes()


def test_a_run_resumes_only_with_its_own_model_and_prompts(train, prompts, tmp_path):
    output = tmp_path / "head"
    train(output, seconds=1)
    before = contents(output)
    with pytest.raises(ConfigError, match=r"in its prompts\."):
        train(output, seconds=2, prompts=prompts[1:])
    other = save_random_model(tmp_path / "other", vocab_size=SMALL_VOCAB)
    with pytest.raises(ConfigError, match=r"in its model or precision\."):
        train(output, seconds=2, model=other)
    assert contents(output) == before

    (output / "training" / "checkpoint.pt").write_bytes(b"cut")
    with pytest.raises(ConfigError, match=r"checkpoint\.pt is damaged"):
        train(output, seconds=2)


@pytest.mark.parametrize("name", ["config.json", "training.json"])
def test_a_folder_of_other_files_is_left_alone(train, tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(ConfigError, match=f"holds '{name}' and is not from train-drafter"):
        train(tmp_path, seconds=1)
    with pytest.raises(ConfigError, match="as the output folder"):
        train(tmp_path / name, seconds=1)
    assert contents(tmp_path) == {tmp_path / name: b'{"mine": 1}'}


def test_two_runs_cannot_share_a_folder(train, tmp_path):
    with open_folder(tmp_path), pytest.raises(ConfigError, match="Another run is using"):
        train(tmp_path, seconds=1)


def test_answers_stop_at_their_size_limit(train, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "MAX_ANSWER_BYTES", 1)
    train(tmp_path, seconds=8)
    assert [path.name for path in tmp_path.glob("training/answers-*")] == ["answers-0.pt"]


def test_a_run_needs_something_to_learn_from(train, prompts, tmp_path):
    with pytest.raises(ConfigError, match="Found 1 distinct prompts; expected at least 2"):
        train(tmp_path, seconds=1, prompts=prompts[:1] * 3)
    with pytest.raises(ConfigError, match="ended its answers at once"):
        train(tmp_path, seconds=1, end_tokens=frozenset(range(SMALL_VOCAB)))


def test_a_step_that_is_not_finite_never_replaces_a_saved_head(train, tmp_path):
    train(tmp_path, seconds=1)
    answers = torch.load(path := tmp_path / "training" / "answers-0.pt")
    for _, features, *_ in answers["examples"]:
        features.fill_(torch.nan)
    torch.save(answers, path)
    head = (tmp_path / "model.safetensors").read_bytes()
    with pytest.raises(EngineError, match="step 2 are not finite"):
        train(tmp_path, seconds=4)
    assert (tmp_path / "model.safetensors").read_bytes() == head
