"""Ranks share a quantised checkpoint without changing a bit, act-order included."""

import pytest

from tests.support.engines import SAMPLED, SMALL_VOCAB, fresh_engine, random_prompt
from tests.support.models import save_random_model
from tests.support.packed import WIDE, awq, gptq, save_packed
from tests.support.ranks import LAYOUTS


@pytest.mark.parametrize(
    ("family", "shape", "settings", "layout"),
    [
        ("llama", {}, gptq(desc_act=True), "both"),
        ("qwen3_moe", {"moe_intermediate_size": 128}, gptq(desc_act=True), "tensor"),
        ("qwen3_moe", {"moe_intermediate_size": 128}, awq(), "tensor"),
    ],
)
def test_ranks_give_the_bits_of_one(groups, tmp_path, family, shape, settings, layout):
    source = save_random_model(tmp_path / "source", family, vocab_size=SMALL_VOCAB, **WIDE, **shape)
    model, _ = save_packed(source, tmp_path / "packed", settings)
    prompt = random_prompt(40)
    shared = groups.engine(model, **LAYOUTS[layout]).generate(prompt, SAMPLED)
    assert shared.bits == fresh_engine(model).generate(prompt, SAMPLED).bits
