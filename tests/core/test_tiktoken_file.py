"""Kimi's tokenizer is built from its ranks, and its own code is never run."""

import pytest

from instep_core.errors import ConfigError
from tests.support.tiktoken_files import kimi_tokenizer, write_kimi_tokenizer

# No merge makes "whole". Each of the last four spans a place where words are cut.
WORDS = ["bc", "ab", "whole", "你", "好", "你好", "12", "123", "34", "好a", "aB", "a "]
TOKENS = [bytes([byte]) for byte in range(256)] + [word.encode() for word in WORDS]
FIRST_ADDED = len(TOKENS)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return kimi_tokenizer(write_kimi_tokenizer(tmp_path_factory.mktemp("kimi"), TOKENS))


@pytest.mark.parametrize(
    "pieces",
    [("a", "bc"), ("whole",), ("123", "4"), ("你好", "a"), ("a", "B"), ("a", " ", "\0", "\x7f")],
)
def test_text_is_cut_and_merged_by_rank(tokenizer, pieces):
    ids = tokenizer.encode("".join(pieces))
    assert ids == [TOKENS.index(piece.encode()) for piece in pieces]
    assert tokenizer.decode(ids) == "".join(pieces)


def test_every_byte_has_its_rank(tokenizer):
    assert [tokenizer.token_bytes(i) for i in range(len(TOKENS))] == TOKENS


def test_added_and_reserved_tokens_follow_the_ranks(tokenizer):
    ids = tokenizer.encode(f"<|im_end|><|tool_call_begin|><|reserved_token_{FIRST_ADDED + 9}|>")
    assert ids == [FIRST_ADDED + 2, FIRST_ADDED + 3, FIRST_ADDED + 9]
    assert tokenizer.decode(ids, skip_special=True) == "<|tool_call_begin|>"
    assert (tokenizer.size, tokenizer.end_token_ids) == (FIRST_ADDED + 256, {FIRST_ADDED + 1})


def test_another_publishers_file_is_refused(tmp_path):
    write_kimi_tokenizer(tmp_path, TOKENS, auto_map={"AutoTokenizer": ["other.Tokenizer", None]})
    with pytest.raises(ConfigError, match="needs its publisher's code, which is never run"):
        kimi_tokenizer(tmp_path)


@pytest.mark.parametrize("ranks", [b"YQ== 0\nYg== 2\n", b"not ranks at all\n", b"!! 0\n"])
def test_a_damaged_file_is_refused(tmp_path, ranks):
    (write_kimi_tokenizer(tmp_path, TOKENS) / "tiktoken.model").write_bytes(ranks)
    with pytest.raises(ConfigError, match="The tokenizer of 'kimi' cannot be loaded"):
        kimi_tokenizer(tmp_path)
