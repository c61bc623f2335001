import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from instep_core.tokenization.tokenizer import load_tokenizer
from instep_router.outputs.detokenizer import Detokenizer
from tests.support.tokenizer_styles import save_tokenizer

seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)


@pytest.fixture(scope="module", params=["smollm2", "llama2"])
def tokenizer(request, tmp_path_factory):
    return load_tokenizer(save_tokenizer(tmp_path_factory.mktemp("tokenizer"), request.param))


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def pieces(stream, tokens):
    return [*map(stream.push, tokens), stream.finish()]


@pytest.mark.parametrize(
    ("stop", "expected"),
    [(" green blue", "café 🙂 red"), (" green tea", "café 🙂 red green blue")],
)
def test_a_stop_string_over_several_tokens_is_withheld(tokenizer, stop, expected):
    stream = Detokenizer(tokenizer, stop=[stop])
    assert "".join(pieces(stream, encode(tokenizer, "café 🙂 red green blue"))) == expected
    assert stream.stopped == (stop == " green blue")


def test_text_leaves_as_soon_as_it_cannot_start_a_stop(tokenizer):
    stream = Detokenizer(tokenizer, stop=[" green tea"])
    sent = [stream.push(token) for token in encode(tokenizer, "red green blue green")]
    assert sent == ["red", "", " green blue", ""]
    assert stream.finish() == " green"


@seeded
@given(data=st.data(), stop=st.lists(st.text("ab é\ufffd", min_size=1, max_size=4), max_size=3))
def test_pieces_join_to_the_whole_text_cut_at_the_earliest_stop(tokenizer, data, stop):
    words = ["a", "b", "ab", "bab", " a", " ", "é", "🙂", "語"]
    likely = sorted({token for word in words for token in encode(tokenizer, word)})
    token = st.sampled_from(likely) | st.sampled_from([0, 1, 2, 200, tokenizer.size + 1])
    tokens = data.draw(st.lists(token, max_size=20))
    whole = tokenizer.decode(tokens)
    cut = min((whole.index(text) for text in stop if text in whole), default=None)

    stream = Detokenizer(tokenizer, stop=stop)
    assert "".join(pieces(stream, tokens)) == whole[:cut]
    assert stream.stopped == (cut is not None)


@pytest.mark.parametrize(("text", "expected"), [("xabcd", "x"), ("xabce", "xa"), ("xabc", "xa")])
def test_the_stop_that_starts_first_wins(tokenizer, text, expected):
    stream = Detokenizer(tokenizer, stop=["bc", "abcd"])
    assert "".join(pieces(stream, encode(tokenizer, text))) == expected
    assert stream.stopped


def test_an_answer_continues_its_prompt_wherever_that_ends(tokenizer):
    text = "red 🙂 green 語 tea"
    tokens = tokenizer.encode(text)
    for cut in range(len(tokens) + 1):
        shown = tokenizer.decode(tokens[:cut]).rstrip("\ufffd")
        stream = Detokenizer(tokenizer, prompt=tokens[:cut])
        assert shown + "".join(pieces(stream, tokens[cut:])) == text


def test_a_character_left_incomplete_becomes_a_replacement(tokenizer):
    sent = pieces(Detokenizer(tokenizer), encode(tokenizer, "a🙂")[:-1])
    assert ("".join(sent[:-1]), sent[-1]) == ("a", "\ufffd")
