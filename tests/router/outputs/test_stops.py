"""Where a chat's stop strings apply."""

import pytest

from instep_router.outputs.stops import StopMatcher
from instep_router.types.deltas import join_deltas
from instep_router.types.output_spec import ToolUse


def stopped_reply(family, text, stop):
    """The reasoning, the content, the stop string that was found, and the text never asked for."""
    stream, tokens, deltas = family.plan(ToolUse()).processor(stop=stop), family.tokens(text), []
    while tokens and not stream.stopped:
        stream.push(tokens.pop(0))
        deltas.append(stream.read())
    assert stream.finish("length") == ("stop" if stream.stopped else "length")
    whole = join_deltas([*deltas, stream.read()])
    return whole.reasoning, whole.content, stream.stop_string, family.tokenizer.decode(tokens)


@pytest.mark.parametrize(
    ("text", "stop", "expected"),
    [
        ("Problem: a\n</think>\n\nHi.Problem: b", "Problem:", ("Problem: a", "Hi.", " b")),
        ("a\nb\n</think>\n\nHi\nthere", "\n", ("a\nb", "Hi", "there")),
        ("a</think>Hi<|im_start|>user", "<|im_start|>", ("a", "Hi", "user")),
        ("a<|im_start|>user", "<|im_start|>", ("a", "", "user")),
        ("a</think>Hi", "</think>", ("a", "", "Hi")),
    ],
)
def test_only_stops_that_name_a_marker_apply_in_reasoning(families, text, stop, expected):
    reasoning, content, found, rest = stopped_reply(families["xml"], text, [stop])
    assert (reasoning, content, rest) == expected
    assert found == stop


def test_a_later_thought_channel_is_skipped_too(families):
    text = "Hi<|channel>thought\nQ<channel|> you Q."
    assert stopped_reply(families["gemma"], text, ["Q"]) == ("Q", "Hi you ", "Q", ".")


@pytest.mark.parametrize(
    ("text", "stop", "content", "found"),
    [
        ("a\n<|im_start|>user b", ["\n<|im_start|>user"], "a", "\n<|im_start|>user"),
        ("a<|im_start|>tea", ["<|im_start|>user"], "atea", None),
        ("a<|im_start|>", ["<|im_start|>user", "start"], "a", None),
    ],
)
def test_a_special_token_matches_whole_and_stays_out_of_the_text(
    families, text, stop, content, found
):
    assert stopped_reply(families["llama"], text, stop)[1:3] == (content, found)


@pytest.mark.parametrize(
    ("stop", "before", "after", "text"),
    [(["ab"], "xab", "yabz", "xaby"), (["ab"], "xa", "bz", "x"), (["abc", "b"], "ab", "xb", "abx")],
)
def test_a_stop_string_counts_only_if_it_ends_once_armed(stop, before, after, text):
    matcher = StopMatcher(stop)
    matcher.armed = False
    sent = matcher.push(before)
    matcher.armed = True
    assert sent + matcher.push(after) == text and matcher.found
