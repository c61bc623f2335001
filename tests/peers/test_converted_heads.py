"""A head that llama.cpp's converter wrote makes the guesses of the folder that it came from."""

import pytest

from instep_workers.check.models.heads import add_mtp, add_numbered_mtp, save_assistant, save_eagle3
from tests.support import llama_cpp
from tests.support.engines import random_prompt
from tests.support.models import copy_tokenizer, save_random_model
from tests.support.proposals import assert_agree, drafting_engine, record

pytestmark = pytest.mark.peers


def convert(folder, *flags):
    path = folder.with_suffix(".gguf")
    llama_cpp.convert([folder, "--outtype", "f32", "--outfile", path, *flags])
    return path


def assert_same_guesses(converted, original):
    ours, theirs = (
        record(drafting_engine(*pair, dtype="float32"), random_prompt(29))[1]
        for pair in (converted, original)
    )
    rows = iter(theirs)
    assert_agree(ours, lambda proposal: next(rows).logits)


@pytest.mark.parametrize("table", [False, True])
def test_eagle3(tmp_path, table):
    target = save_random_model(tmp_path / "target")
    flags = {"norm_before_fc": table, "norm_before_residual": not table}
    head = save_eagle3(tmp_path / "head", target, table=table, **flags)
    assert_same_guesses((target, convert(head, "--target-model-dir", target)), (target, head))


def test_mtp(tmp_path):
    kinds = ["linear_attention", "full_attention"] * 2
    target = save_random_model(
        tmp_path / "target", "qwen3_5", num_hidden_layers=4, layer_types=kinds
    )
    assert_same_guesses((convert(add_mtp(target)), "mtp"), (target, "mtp"))
    head = convert(target, "--mtp").rename(tmp_path / "mtp-target.gguf")
    assert_same_guesses((target, head), (target, "mtp"))


@pytest.mark.parametrize("family", ["glm4_moe", "glm4_moe_lite"])
def test_glms_mtp(tmp_path, family):
    """The converter drops DeepSeek's own layer."""
    target = add_numbered_mtp(save_random_model(tmp_path / "target", family))
    assert_same_guesses((convert(target), "mtp"), (target, "mtp"))
    head = convert(target, "--mtp").rename(tmp_path / "mtp-target.gguf")
    assert_same_guesses((target, head), (target, "mtp"))


def test_the_assistant(tmp_path):
    target = save_random_model(tmp_path / "target", "gemma4")
    head = save_assistant(tmp_path / "head", target)
    copy_tokenizer(head)
    assert_same_guesses((target, convert(head)), (target, head))
