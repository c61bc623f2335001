"""Walks each grammar at random, and parses what it allowed."""

import asyncio
import json
import re

import jsonschema
import pytest

from instep_core.errors import InvalidRequestError
from instep_core.runtime.deep_thread import deep_thread
from instep_router.outputs.grammar.structures import MAX_CHARACTERS, MAX_TERMINAL_DEPTH
from instep_router.outputs.planner import OutputPlanner
from instep_router.prompts.chat.chat import ChatTemplate
from instep_router.types.messages import Tool, ToolCall
from instep_router.types.output_spec import Structure, ToolUse
from tests.support.grammar_walks import accepts, allowed, constraint_for, walks
from tests.support.tool_templates import TOOLS, WEATHER

PAIR = {
    "type": "object",
    "properties": {"a": {"type": "boolean"}, "b": {"enum": ["<tool_call>", None]}},
    "required": ["a", "b"],
    "additionalProperties": False,
}


def test_a_required_call_is_always_whole_and_valid(family):
    replies = list(walks(family.plan(ToolUse(TOOLS, "required")), 12))
    for reply in replies:
        assert (reply.finish, reply.content) == ("tool_calls", "")
        for name, arguments in reply.objects:
            jsonschema.validate(
                arguments, WEATHER.parameters if name == "weather" else {"const": {}}
            )
    assert {name for reply in replies for name, _ in reply.calls} == {"weather", "clock"}


def test_a_named_tool_is_called_once(family):
    for reply in walks(family.plan(ToolUse(TOOLS, name="weather"))):
        assert [name for name, _ in reply.objects] == ["weather"]


def test_the_grammar_allows_what_the_model_was_trained_to_write(family):
    plan = family.plan(ToolUse(TOOLS, "required"), enable_thinking=False)
    arguments = {"city": "red tea", "days": 2, "unit": "C", "hours": [7]}
    call = ToolCall("a", "weather", json.dumps(arguments))
    assert accepts(plan, family.written([call]))
    assert accepts(plan, family.written([call, call]))
    assert not accepts(plan, family.written([ToolCall("a", "weather", '{"city": "tea"}')]))
    assert not accepts(plan, "Hello")


@pytest.mark.parametrize("name", ["hermes", "xml", "gemma", "llama"])
@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("json_schema", PAIR, r'\{"a": (true|false), "b": ("<tool_call>"|null)\}'),
        ("json_schema", json.dumps({"type": "boolean"}), "true|false"),
        ("regex", r"\d{2}/[a-c]", "[0-9]{2}/[a-c]"),
        ("choice", ['a"\\', " é🙂"], r'a"\\| é🙂'),
        ("grammar", 'start: "x" N\nN: /[0-3]/', "x[0-3]"),
        ("grammar", '\ufeffroot ::= "x" n\r\nn ::= [0-3]\r\n', "x[0-3]"),
    ],
)
def test_content_follows_the_structure_after_any_reasoning(families, name, kind, value, pattern):
    replies = list(walks(families[name].plan(ToolUse(), Structure(kind, value, "f")), 16))
    assert all(re.fullmatch(pattern, reply.content) for reply in replies), replies
    assert any(reply.reasoning for reply in replies) == (name != "llama")


def test_json_has_no_room_for_endless_white_space(families):
    loose = {"type": "object", "x-guidance": {"whitespace_flexible": True}}
    for structure in (Structure("json_object", None, "f"), Structure("json_schema", loose, "f")):
        plan = families["llama"].plan(None, structure)
        assert accepts(plan, '{"a": [1, 2]}')
        assert not any(accepts(plan, text) for text in ('{"a":  1}', "{\n}", " {}", "{} ", "[]"))


def test_with_tools_and_a_structure_the_reply_is_one_or_the_other(families):
    plan = families["hermes"].plan(ToolUse(TOOLS), Structure("json_schema", PAIR, "f"))
    replies = list(walks(plan, 16))
    assert {reply.finish for reply in replies} == {"stop", "tool_calls"}
    for reply in replies:
        if not reply.calls:
            jsonschema.validate(json.loads(reply.content), PAIR)


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("kind", "value", "fault"),
    [
        ("json_schema", {"type": "integr"}, "integr"),
        ("json_schema", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("json_schema", {"$ref": "#/$defs/absent"}, "absent"),
        ("json_schema", {"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ("json_schema", "{", "not valid JSON"),
        ("json_schema", [], "expected an object"),
        ("json_schema", nested(70), "more than 64 deep"),
        ("json_schema", {"title": "a" * MAX_CHARACTERS}, "the limit is 131072"),
        ("regex", "(a", "unclosed group"),
        ("regex", "a(?=b)", "look-around"),
        ("regex", "\ud800", "surrogate"),
        ("choice", [], "no choices"),
        ("choice", ["a", 1], r"f\[1\]"),
        ("grammar", "start: absent", "absent"),
        ("grammar", "root ::= (", "GBNF"),
        ("grammar", 'start: word\nword[stop=";"]: /a*/', "use suffix="),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_bad_structure_is_refused_with_its_fault(families, kind, value, fault):
    with pytest.raises(InvalidRequestError, match=fault) as caught:
        families["hermes"].plan(ToolUse(), Structure(kind, value, "f"))
    assert caught.value.field.startswith("f")


def chain_of(name, length, tail=""):
    links = "".join(f"{name}{i}: {name}{i + 1}{tail}\n" for i in range(length - 1))
    return f'start: {name}0\n{links}{name}{length - 1}: "a"'


def test_terminals_nested_past_the_limit_are_refused(families):
    grammar = chain_of("T", MAX_TERMINAL_DEPTH + 1, tail='* "T0" /T0/')
    with pytest.raises(InvalidRequestError, match="101 deep; the limit is 100"):
        families["llama"].plan(None, Structure("grammar", grammar, "f"))


@pytest.mark.parametrize(("name", "length"), [("r", 8000), ("R", MAX_TERMINAL_DEPTH)])
def test_a_long_chain_of_rules_does_not_overflow_the_stack(families, name, length):
    grammar = chain_of(name, length)
    plan = families["llama"].plan(None, Structure("grammar", grammar, "f"))
    with deep_thread("test") as thread:
        constraint = thread.submit(constraint_for, plan).result()
    assert allowed(constraint, []) == plan.tokenizer.encode("a")


@pytest.mark.parametrize(
    ("use", "field"),
    [
        (ToolUse((Tool("a b"),)), "tools[0].function.name"),
        (ToolUse((Tool("a"), Tool("a"))), "tools[1].function.name"),
        (ToolUse(TOOLS, name="absent"), "tool_choice"),
        (ToolUse((), "required"), "tool_choice"),
        (ToolUse((Tool("a", parameters={"properties": {"b": {"type": "x"}}}),), name="a"), "tools"),
        (ToolUse((Tool("a", parameters={"required": 3}),), name="a"), "tools"),
    ],
)
def test_bad_tools_are_refused(family, use, field):
    with pytest.raises(InvalidRequestError) as caught:
        family.plan(use)
    assert caught.value.field == field


def test_an_unknown_format_of_calls_is_refused(tokenizer):
    source = (
        "{{ tools }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
        "{{ c.function.name }} {{ c.function.arguments.values() | join(' ') }}"
        "{% endfor %}{% endfor %}"
    )
    planner = OutputPlanner(ChatTemplate(source, tokenizer), tokenizer)
    with pytest.raises(InvalidRequestError, match="format that this server cannot read"):
        asyncio.run(planner.plan((1,), tool_use=ToolUse(TOOLS)))
    planner.close()
