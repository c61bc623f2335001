"""The malformed tool calls and reasoning that real models write."""

from dataclasses import replace

import pytest

from instep_router.outputs.format import OutputFormat
from instep_router.prompts.chat.formats.description import ReasoningFormat
from instep_router.prompts.chat.formats.known import CHANNEL, GRANITE_3
from instep_router.types.messages import Tool
from tests.support.tool_arguments import parse_pieces
from tests.support.tool_templates import TEMPLATES, TOOLS, Parsed, format_of

GEMMA, HERMES, LFM2, LFM2_RAW, XML = (
    format_of(TEMPLATES[name]).calls for name in ("gemma", "hermes", "lfm2", "lfm2_raw", "xml")
)
THINK = ReasoningFormat("<think>", "</think>")
XML_CALL = "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
JSON_CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
GEMMA_CALL = 'call:weather{city:<|"|>Oslo<|"|>}<tool_call|>'
OSLO = [("weather", '{"city": "Oslo"}')]
THINKING = {"reasoning": THINK, "reasoning_open": True}


def parse(form, text, tools=TOOLS, cut=False, **layout):
    layout = OutputFormat(calls=form, tools=tools, **layout)
    reply = parse_pieces(layout, text, cut=cut)
    assert reply == parse_pieces(layout, [text], cut=cut)
    return reply


def xml_value(schema, text):
    tools = (Tool("f", parameters={"properties": {"a": schema}}),)
    call = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>"
    ((_, arguments),) = parse(XML, call, tools).objects
    return arguments["a"]


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "minLength": 1},
        {"anyOf": [{"type": "string"}, {"type": "null"}]},
        {"type": ["array", "string"]},
        {"format": "path"},
        {},
    ],
)
@pytest.mark.parametrize(
    "text", ["    'use\\tstrict'", '"a"', " 12", "1.10", "{a: 1}", "a\n\n", "x</parameter>y", ""]
)
def test_a_string_in_xml_is_its_characters_under_any_schema_that_allows_one(schema, text):
    assert xml_value(schema, text) == text


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": ["string", "null"]}, "None", None),
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"anyOf": [{"type": "string"}, {"type": "integer", "maximum": 9}]}, "12", "12"),
        ({"enum": ["None", None]}, "None", "None"),
        ({"type": "array"}, " ['a', True,] ", ["a", True]),
        ({"anyOf": [{"$ref": "#/properties/a"}, {"type": "string"}]}, "12", "12"),
    ],
)
def test_the_schema_tells_other_values_from_text(schema, text, value):
    assert xml_value(schema, text) == value


@pytest.mark.parametrize(
    ("form", "call"),
    [
        (XML, XML_CALL),
        (XML, XML_CALL.removesuffix("</tool_call>")),
        (HERMES, JSON_CALL),
        (HERMES, '<tool_call>{{"name": "weather", "arguments": {"city": "Oslo"}}}</tool_call>'),
        (GEMMA, GEMMA_CALL),
        (LFM2, '[weather(city="Oslo")]<|tool_call_end|>'),
    ],
)
def test_a_call_with_a_slip_in_its_opening_is_the_call(form, call):
    assert parse(form, f"I will look.\n\n{call}") == Parsed("I will look.", "", OSLO, "tool_calls")


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (XML, "#include <functional>, <function=other> and <function=weather> like so."),
        (XML, "```\n<function=clock>\n</function>\n```"),
        (HERMES, 'Write {"name": "clock", "arguments": {}} for that.'),
        (LFM2, "See [1], or [clock()]"),
        (GEMMA, "I call:clock{} a lot."),
    ],
)
def test_text_that_only_shows_a_call_is_text(form, text):
    assert parse(form, text) == Parsed(text, "", [], "stop")


def test_a_strict_call_that_no_grammar_has_checked_is_text():
    strict = tuple(replace(tool, strict=True) for tool in TOOLS)
    assert parse(HERMES, JSON_CALL, strict) == Parsed(JSON_CALL, "", [], "stop")


def test_a_call_in_the_arguments_of_a_broken_call_is_text():
    text = (
        "<tool_call>\n<parameter=city>\n<tool_call>\n<function=clock>\n</function>\n</tool_call>"
        "\n</parameter>\n</function>\n</tool_call>"
    )
    assert parse(XML, text) == Parsed(text, "", [], "stop")


def test_an_argument_that_spells_the_end_of_its_call_is_not_cut_short():
    text = "<tool_call>\n" + XML_CALL.replace("Oslo", f"The end:\n{XML_CALL[41:]}\nAnd more.")
    assert parse(XML, text) == Parsed(text, "", [], "stop")


@pytest.mark.parametrize("city", ["it's C:\\new", "print('a', end='')", "[f('a')]"])
def test_a_template_that_escapes_nothing_means_its_strings_as_written(city):
    reply = parse(LFM2_RAW, f"{LFM2.open}[weather(city='{city}', days=2)]{LFM2.close}")
    assert reply.objects == [("weather", {"city": city, "days": 2})]


@pytest.mark.parametrize(
    ("form", "call"),
    [(XML, f"<tool_call>\n{XML_CALL}"), (XML, XML_CALL), (HERMES, f"<tool_call>\n{JSON_CALL}")],
)
def test_a_call_in_reasoning_counts_only_if_the_reasoning_never_ends(form, call):
    thought = f"Use <tool_call> here.\n{call}"
    assert parse(form, thought, **THINKING) == Parsed(
        "", "Use <tool_call> here.", OSLO, "tool_calls"
    )
    assert parse(form, f"{thought}\n</think>\n\nHi", **THINKING) == Parsed(
        "Hi", thought, [], "stop"
    )
    assert parse(form, thought, cut=True, **THINKING) == Parsed("", thought, [], "stop")
    drafts = f"{call}\nNo, rather:\n{call}"
    assert parse(form, drafts, **THINKING) == Parsed(drafts, "", [], "stop")


def test_doubled_reasoning_markers_are_stripped():
    reply = parse(None, "<think>\n<think>\nred</think>\n</think>\n\nHi", **THINKING)
    assert reply == Parsed("Hi", "red", [], "stop")


@pytest.mark.parametrize("form", [None, GEMMA])
@pytest.mark.parametrize(
    ("text", "reasoning"),
    [
        ("Hi<|channel>thought\n<channel|>", ""),
        ("<|channel>thought\na\n<channel|>H<|channel>thought\nb\n<channel|>i", "a\nb"),
        ("Hi<channel|>", ""),
        ("<channel|>Hi", ""),
        ("<|channel><|channel>thought\na<channel|>Hi", "a"),
    ],
)
def test_gemmas_channels_never_reach_the_content(form, text, reasoning):
    assert parse(form, text, reasoning=CHANNEL) == Parsed("Hi", reasoning, [], "stop")


def test_gemma_may_call_from_a_channel_that_it_leaves_open():
    reply = parse(GEMMA, f"Hi<|channel>thought\na<|tool_call>{GEMMA_CALL}", reasoning=CHANNEL)
    assert reply == Parsed("Hi", "a", OSLO, "tool_calls")


def test_structured_content_keeps_the_markers_that_it_spells():
    text = '{"a": "<channel|>"}'
    assert parse(None, text, reasoning=CHANNEL, structured=True).content == text


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (LFM2_RAW, "<|tool_call_start|>[w(text='open(f'a', mode='r')')]<|tool_call_end|>"),
        (
            XML,
            "<tool_call>\n<function=w>\n<parameter=text>\na\n<parameter=n>3\n</parameter>\n"
            "</function>\n</tool_call>",
        ),
    ],
)
def test_an_argument_that_may_end_in_two_places_is_text(form, text):
    schema = {"properties": {"text": {"type": "string"}, "n": {"type": "integer"}}}
    assert parse(form, text, (Tool("w", parameters=schema),)).finish == "stop"


def test_granite_may_spell_its_marker_without_bars():
    reply = parse(GRANITE_3, '<tool_call>[{"name": "weather", "arguments": {"city": "Oslo"}}]')
    assert reply == Parsed("", "", OSLO, "tool_calls")
    mention = "Calls start with <tool_call> here."
    assert parse(GRANITE_3, mention).content == mention
