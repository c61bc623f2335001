import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from instep_router.outputs.parsing.parser import OutputParser
from instep_router.types.deltas import join_calls, join_deltas
from instep_router.types.messages import ToolCall
from instep_router.types.output_spec import ToolUse
from tests.support.tool_templates import TOOLS, Parsed, parse_tokens

seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)
AUTO = ToolUse(TOOLS)
ARGUMENTS = {"city": 'São "Paulo"\\\n<b>', "days": 3, "unit": "C", "hours": [7, 19]}
CALLS = [ToolCall("a", "weather", json.dumps(ARGUMENTS)), ToolCall("b", "clock", "{}")]
OBJECTS = [("weather", ARGUMENTS), ("clock", {})]

texts = st.text(st.sampled_from("a1 \n\"'\\{}[],:=()<>é🙂"), max_size=8)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xy"), inner),
    max_leaves=6,
)


def parse(family, text, use=AUTO, reason="stop", **kwargs):
    plan = family.plan(use, **({"enable_thinking": False} | kwargs))
    return parse_tokens(plan, family.tokens(text), reason)


def test_calls_come_back_as_the_template_wrote_them(family):
    reply = parse(family, family.written(CALLS))
    assert (reply.objects, reply.content, reply.finish) == (OBJECTS, "", "tool_calls")


@seeded
@given(city=texts, hours=st.lists(values, max_size=3))
def test_any_arguments_survive(family, city, hours):
    if family.plan(AUTO).output_format.calls.syntax == "raw_python":
        city = city.replace("'", "")  # With no escapes, an apostrophe may end the string.
    arguments = {"city": city, "hours": hours}
    text = family.written([ToolCall("a", "weather", json.dumps(arguments))])
    assert parse(family, text).objects == [("weather", arguments)]


def test_the_name_comes_first_and_strings_arrive_in_pieces(family):
    stream, deltas = family.plan(AUTO, enable_thinking=False).processor(), []
    for token in family.tokens(family.written([ToolCall("a", "weather", '{"city": "QXZ"}')])):
        stream.push(token)
        deltas += stream.read().calls
    assert deltas[0].name == "weather" and deltas[0].id.startswith("call_")
    assert all(delta.name is None and delta.id is None for delta in deltas[1:])
    assert "X" in [delta.arguments for delta in deltas]


@seeded
@given(data=st.data(), cut=st.booleans(), thinking=st.booleans())
def test_any_split_of_any_text_gives_the_same_result(family, data, cut, thinking):
    layout = family.plan(AUTO, enable_thinking=thinking).output_format
    good = family.written(CALLS)
    places = st.integers(0, len(good))
    fragments = st.one_of(
        st.just(good),
        places.map(lambda at: good[:at]),
        places.map(lambda at: good[:at] + good[at + 1 :]),
        st.sampled_from(["<think>", "</think>", "<|channel>thought", "<channel|>", "\n", " a "]),
    )
    text = "".join(data.draw(st.lists(fragments, max_size=4)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))

    def result(pieces):
        parser, deltas = OutputParser(layout), []
        for piece in pieces:
            parser.push(piece)
            deltas.append(parser.read())
        parser.finish(cut=cut)
        deltas.append(parser.read())
        whole = join_deltas(deltas)
        sent = join_calls(call for delta in deltas for call in delta.calls)
        if parser.made_calls:
            assert all(isinstance(json.loads(call.arguments), dict) for call in sent)
        calls = [(call.name, call.arguments) for call in (*sent, *whole.calls)]
        return whole.content, whole.reasoning, calls, parser.made_calls

    split = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert result(split) == result(text) == result([text])


def test_a_reply_cut_anywhere_finishes_with_length(family):
    plan = family.plan(AUTO, enable_thinking=False)
    tokens = family.tokens(family.written(CALLS[:1]))
    ((_, whole),) = parse_tokens(plan, tokens).calls
    partial = 0
    for count in range(len(tokens) + 1):
        reply = parse_tokens(plan, tokens[:count], "length")
        assert reply.finish == "length"
        if reply.calls:
            assert reply.content == ""
            assert whole.startswith(reply.calls[0][1].rstrip("\ufffd"))
            partial += reply.calls[0][1] != whole
        else:
            assert reply.content == family.tokenizer.decode(tokens[:count], skip_special=False)
    assert partial > 20


@pytest.mark.parametrize(
    ("old", "new"), [("weather", "unknown"), ("weather", "wea ther"), ("days", 'da\n>{ys"')]
)
def test_a_malformed_call_is_content_with_nothing_lost(family, old, new):
    text = " \n" + family.written(CALLS[:1]).replace(old, new) + " Done. "
    text = text.lstrip() if family.plan(AUTO).output_format.reasoning_open else text
    assert parse(family, text) == Parsed(text, "", [], "stop")


def test_a_call_that_the_model_abandons_is_content(family):
    text = family.written(CALLS[:1]).partition("Paulo")[0]
    assert parse(family, text) == Parsed(text, "", [], "stop")


def test_a_good_call_outlives_a_malformed_one(families):
    good = families["hermes"].written(CALLS[1:])
    bad = '<tool_call>{"name": "weather", "arguments": {"days": }}</tool_call>'
    reply = parse(families["hermes"], bad + good)
    assert reply == Parsed(bad, "", [("clock", "{}")], "stop")


@pytest.mark.parametrize("use", [ToolUse(), ToolUse(TOOLS, "none"), None])
def test_markers_are_text_when_no_tools_are_offered(family, use):
    text = family.written(CALLS)
    shown = family.tokenizer.decode(family.tokens(text))
    assert parse(family, text, use) == Parsed(shown, "", [], "stop")


@pytest.mark.parametrize("name", ["hermes", "xml", "nemotron", "lfm2", "gemma"])
def test_text_around_calls_is_content(families, name):
    reply = parse(families[name], f"a < b.\n\n{families[name].written(CALLS)}\n Done. ")
    assert (reply.content, reply.objects) == ("a < b.\n\nDone. ", OBJECTS)


def test_without_parallel_calls_the_reply_stops_after_the_first(family):
    use = ToolUse(TOOLS, parallel=False)
    reply = parse(family, family.written(CALLS), use, "length")
    assert (reply.objects, reply.content, reply.finish) == (OBJECTS[:1], "", "tool_calls")


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("hermes", '<tool_call>{"arguments": {"days": 1}, "name": "weather"}', {"days": 1}),
        ("hermes", '<tool_call>{"name": "weather", "arguments": "{\\"days\\": 1}"}', {"days": 1}),
        ("hermes", '<tool_call>{"name": "weather"}</tool_call>', {}),
        ("llama", '{"type": "function", "name": "weather", "parameters": {}}', {}),
        ("lfm2", "<|tool_call_start|>[weather(city='\\'\\xe9', x=None)", {"city": "'é", "x": None}),
        (
            "xml",
            "<tool_call><function=weather><parameter=city>12</parameter>"
            "<parameter=days>soon</parameter><parameter=x>True</parameter></function>",
            {"city": "12", "days": "soon", "x": True},
        ),
    ],
)
def test_other_spellings_of_a_call(families, name, text, arguments):
    reply = parse(families[name], text)
    assert (reply.objects, reply.content) == ([("weather", arguments)], "")


@pytest.mark.parametrize(
    "text", ['{"name": "Ada", "age": 3}', '{"a": 1}', 'Use {"name": "clock", "parameters": {}}']
)
def test_other_json_from_llama_is_content(families, text):
    assert parse(families["llama"], text) == Parsed(text, "", [], "stop")


def test_arguments_nested_past_the_limit_are_content(families):
    text = '<tool_call>{"name": "weather", "arguments": {"hours": ' + "[" * 2000
    assert parse(families["hermes"], text) == Parsed(text, "", [], "stop")


@pytest.mark.parametrize(
    ("name", "text", "reasoning", "content"),
    [
        ("hermes", "<think>\nred\n\ntea\n</think>\n\n Hi", "red\n\ntea", " Hi"),
        ("hermes", "<think>\nred </thi", "red </thi", ""),
        ("hermes", " Say <think>a</think>", "", " Say <think>a</think>"),
        ("xml", "red <tool_call>\n</think>\n\nHi", "red <tool_call>", "Hi"),
        ("gemma", "<|channel>thought\nred\n<channel|>Hi", "red", "Hi"),
        ("llama", "<think>a</think>", "", "<think>a</think>"),
    ],
)
def test_reasoning_is_split_from_the_content(families, name, text, reasoning, content):
    reply = parse(families[name], text, enable_thinking=True)
    assert reply == Parsed(content, reasoning, [], "stop")


def test_a_prompt_that_closes_the_reasoning_leaves_only_content(families):
    assert parse(families["xml"], "Hi", enable_thinking=False) == Parsed("Hi", "", [], "stop")
