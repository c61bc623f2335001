import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from instep_core.errors import ConfigError, InvalidRequestError
from instep_core.tokenization.tokenizer import load_tokenizer
from tests.support.tokenizer_styles import STYLES, save_tokenizer

FRAGMENTS = [
    *[
        "the",
        " red",
        " ",
        "  ",
        "\n",
        "\r\n",
        "12",
        " 345",
        "café",
        "cafe\u0301",
        "🙂",
        "日本",
        "'s",
    ],
    *["<s>", "</s>", "[/INST]", "<|im_end|>", "<|eot_id|>", "<think>", "<", "\0"],
]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=16).map("".join)
seeded = settings(derandomize=True, deadline=None, max_examples=80, database=None)


@pytest.fixture(scope="module", params=STYLES)
def pair(request, tmp_path_factory):
    files = save_tokenizer(tmp_path_factory.mktemp("tokenizer"), request.param)
    return load_tokenizer(files), AutoTokenizer.from_pretrained(files.folder)


@seeded
@given(text=texts, flag=st.booleans())
def test_ids_and_text_equal_those_of_transformers(pair, text, flag):
    ours, theirs = pair
    ids = ours.encode(text, add_special_tokens=flag)
    assert ids == theirs.encode(text, add_special_tokens=flag)
    assert ours.decode(ids, skip_special=flag) == theirs.decode(ids, skip_special_tokens=flag)


def test_size_and_end_token_equal_those_of_transformers(pair):
    ours, theirs = pair
    assert ours.size == len(theirs)
    assert ours.end_token_ids == {theirs.eos_token_id}


def test_token_bytes_spell_the_text(pair):
    ours, _ = pair
    text = "tea 🙂 日本\n\tcafé <think>"
    data = b"".join(map(ours.token_bytes, ours.encode(text, add_special_tokens=False)))
    assert data == b" " * ours.strips_first_space + text.encode()
    assert ours.token_bytes(ours.size) == ours.token_bytes(-1) == ours.token_bytes(2**40) == b""


def test_special_spellings_can_be_read_as_text(pair):
    ours, _ = pair
    text = "x" + "".join(ours.special_tokens)
    ids = ours.encode(text, add_special_tokens=False, parse_special=False)
    assert ours.special_ids.isdisjoint(ids)
    assert ours.decode(ids) == text


def test_threads_may_mix_both_readings(tmp_path):
    files = save_tokenizer(tmp_path, "qwen2")
    shared, alone = load_tokenizer(files), load_tokenizer(files)
    text, flags = "tea<|im_end|>" * 50, [True, False] * 50
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda flag: shared.encode(text, parse_special=flag), flags))
    assert results == [alone.encode(text, parse_special=flag) for flag in flags]
    assert results[0] != results[1]


@pytest.mark.parametrize(
    ("generation", "config", "expected"),
    [
        ([8, 9], {"eos_token_id": 1}, {1, 2, 8, 9}),
        ([8, 9], {"eos_token_id": 7}, {2, 8, 9}),  # 7 is an ordinary token.
        (None, {"eos_token_id": 7, "text_config": {"eos_token_id": 8}}, {2, 7}),
        (None, {"text_config": {"eos_token_id": [7, 8]}}, {2, 7, 8}),
    ],
)
def test_end_tokens_come_from_the_tokenizer_and_the_settings(
    tmp_path, generation, config, expected
):
    files = save_tokenizer(tmp_path, "mistral")
    settings = {"config": files.config | config, "generation_config": {"eos_token_id": generation}}
    assert load_tokenizer(replace(files, **settings)).end_token_ids == expected


def test_an_end_token_that_is_no_id_is_refused(tmp_path):
    files = save_tokenizer(tmp_path, "mistral")
    with pytest.raises(ConfigError, match="eos_token_id in generation_config"):
        load_tokenizer(replace(files, generation_config={"eos_token_id": "</s>"}))


def test_half_a_surrogate_pair_is_refused(pair):
    with pytest.raises(InvalidRequestError, match="D83D"):
        pair[0].encode("a\ud83d")


def test_byte_order_marks_and_crlf_change_nothing(tmp_path):
    files = save_tokenizer(tmp_path, "llama2")
    clean = load_tokenizer(files).encode("red tea</s>")
    for path in tmp_path.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert load_tokenizer(files).encode("red tea</s>") == clean


def test_a_damaged_or_missing_tokenizer_is_named(tmp_path):
    files = save_tokenizer(tmp_path, "llama3")
    (tmp_path / "tokenizer.json").write_text('{"model": ')
    with pytest.raises(ConfigError, match=r"tokenizer\.json is not valid JSON"):
        load_tokenizer(files)
    (tmp_path / "tokenizer.json").write_text('{"model": 1}')
    with pytest.raises(ConfigError, match="tokenizer of 'llama3' cannot be loaded"):
        load_tokenizer(files)
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(ConfigError, match=r"has no tokenizer\.json"):
        load_tokenizer(files)


def test_a_vocabulary_and_merges_serve_without_tokenizer_json(tmp_path):
    files = save_tokenizer(tmp_path, "smollm2")
    expected = load_tokenizer(files).encode("café 12 🙂<|im_end|>")
    model = json.loads((tmp_path / "tokenizer.json").read_text())["model"]
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "vocab.json").write_text(json.dumps(model["vocab"]))
    (tmp_path / "merges.txt").write_text("\n".join(["#version: 0.2", *model["merges"], ""]))
    assert load_tokenizer(files).encode("café 12 🙂<|im_end|>") == expected
