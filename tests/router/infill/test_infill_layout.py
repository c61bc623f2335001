"""Infill prompts with the tokenizers that add to a text."""

import pytest

from instep_core.tokenization.tokenizer import load_tokenizer
from instep_router.infill.prompt import Gap, InfillPromptBuilder
from instep_router.infill.tokens import find_infill_tokens
from instep_router.prompts.continuation import encode_continuation
from tests.support.tokenizer_styles import STYLES, save_tokenizer


@pytest.mark.parametrize("style", STYLES)
def test_a_continuation_gains_no_space_and_loses_none(tmp_path, style):
    tokenizer = load_tokenizer(save_tokenizer(tmp_path, style))
    for text in ("ing", " the", "  two", "\n", ""):
        tokens = encode_continuation(tokenizer, text, parse_special=False)
        assert b"".join(map(tokenizer.token_bytes, tokens)) == text.encode()


def test_the_beginning_token_comes_just_before_the_prefix(tmp_path):
    tokenizer = load_tokenizer(save_tokenizer(tmp_path, "llama2"))
    tokenizer.named_tokens |= {"fim_pre_token": "{", "fim_suf_token": "|", "fim_mid_token": "}"}
    layout = InfillPromptBuilder(tokenizer, find_infill_tokens(tokenizer))
    prompt, _ = layout.build(Gap(prefix="a\n", line="  b", suffix="c"), 100)
    assert tokenizer.decode(prompt.tokens, skip_special=False) == "<s>{ a\n  b|c}"
