"""An Eagle3 head reads the hidden states that transformers has, and changes no answer."""

import pytest

from instep_workers.check.models.heads import save_eagle3
from tests.support.engines import fresh_engine, random_prompt
from tests.support.proposals import BIASED, assert_agree, drafting_engine, record
from tests.workers.speculation.test_head_proposals import plain_eagle3

LAYERS = (1, 0, 1)


@pytest.mark.parametrize(
    "family",
    [
        "smollm3",
        "phi3",
        "mixtral",
        "granite",
        "granite_moe",
        "granite_hybrid",
        "lfm2_moe",
        "gemma3",
        "gpt_oss",
        "deepseek_v3",
        "glm4_moe",
        "glm4_moe_lite",
    ],
)
def test_eagle3(small_model, tmp_path, family):
    target, prompt = small_model(family), random_prompt(29)
    # The reference borrows the bare table, and Gemma's lookup includes a scale.
    head = save_eagle3(tmp_path / "head", target, ids=LAYERS, table=family == "gemma3")
    answer, proposals = record(drafting_engine(target, head, dtype="float32"), prompt)
    assert_agree(proposals[:6], plain_eagle3(target, head, LAYERS))
    assert answer.bits == fresh_engine(target, dtype="float32").generate(prompt, BIASED).bits
