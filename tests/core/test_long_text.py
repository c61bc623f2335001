"""A text that is tokenized in windows gets the ids and places of one pass by `tokenizers`."""

import random

import pytest

from instep_core.tokenization.long_text import encode_in_windows, encode_long
from instep_core.tokenization.tokenizer import load_tokenizer
from tests.support.tokenizer_styles import STYLES, save_tokenizer

WINDOW = 3000
PIECES = (
    *("the red tea", " café", "hello world", "e\u0301", "1", "345", "a", "'s", "!", "Ab", "<s"),
    *(" ", "\n", "\r\n", "\t", "日本語", "สวัสดี", "नमस्ते", "🦜", "\0"),
)


def texts(specials, count):
    """With runs that are shorter and longer than a window and its margins."""
    draw = random.Random(0)
    for _ in range(count):
        pieces = draw.choices([*PIECES, *specials[:4]], k=3000)
        for at in draw.sample(range(len(pieces)), 6):
            pieces[at] = draw.choice(PIECES) * draw.choice((100, 500, 1100, 3500))
        yield "".join(pieces)
    yield "\n" + " " * 2500 + "\n" + "12345" * 2000


def check(tokenizer, count):
    pipeline, seams = tokenizer._pipeline, 0
    for text in texts(list(tokenizer.special_tokens), count):
        whole = pipeline.encode(text, add_special_tokens=False)
        runs = [(w.ids[own], w.starts[own]) for w, own in encode_in_windows(pipeline, text, WINDOW)]
        assert [token for ids, _ in runs for token in ids] == whole.ids
        assert [at for _, starts in runs for at in starts] == [at for at, _ in whole.offsets]
        seams += len(runs) - 1
    assert seams > count
    assert encode_long(pipeline, "hello world", True) == pipeline.encode("hello world").ids


@pytest.mark.parametrize("style", STYLES)
def test_windows_give_the_tokens_of_one_pass(tmp_path, style):
    check(load_tokenizer(save_tokenizer(tmp_path, style)), 4)
