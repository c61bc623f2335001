"""A strict tool is held to its schema although the model is free not to call it."""

import json
from dataclasses import replace

import jsonschema
import pytest

from instep._api.messages import _tool
from instep_proto.v1 import inference_pb2 as pb
from instep_router.frontends.grpc.output_spec import read_tool_use
from instep_router.types.messages import Tool, ToolCall
from instep_router.types.output_spec import ToolUse
from tests.support.grammar_walks import accepts, walks
from tests.support.tool_templates import WEATHER, parse_tokens

LOOSE = Tool("loose", parameters={"properties": {"a": {"type": "array", "uniqueItems": True}}})
STRICT = ToolUse((replace(WEATHER, strict=True), LOOSE))


def written(family, name, **arguments):
    return family.written([ToolCall("a", name, json.dumps(arguments))])


def test_only_a_strict_tool_brings_a_grammar(family):
    assert family.plan(ToolUse((WEATHER,))).grammar is None
    assert family.plan(replace(STRICT, choice="none")).grammar is None


def test_text_is_free_and_a_strict_call_is_not(family):
    plan = family.plan(STRICT, enable_thinking=False)
    before = "I will look.\n\n" if plan.output_format.calls.open else ""
    good, bad = (written(family, "weather", days=days) for days in (2, 20))
    loose = written(family, "loose", b=[1, 1], c="red")
    for text in ("", "a < b {c} [d]", '{"name": "Ada"}', before + good, loose, f"{loose}\n{good}"):
        assert accepts(plan, text), text
    for text in (before + bad, f"{loose}\n{bad}", written(family, "weather", city="Oslo")):
        assert not accepts(plan, text), text


@pytest.mark.parametrize("name", ["hermes", "xml", "nemotron", "lfm2", "gemma"])
def test_a_call_that_is_opened_comes_out_valid(families, name):
    family = families[name]
    plan = family.plan(replace(STRICT, parallel=False), enable_thinking=False)
    start = "".join(written(family, "weather", days=1).partition("weather")[:2])
    for reply in walks(plan, 4, start):
        assert reply.finish == "tool_calls"
        jsonschema.validate(reply.objects[0][1], WEATHER.parameters)


def test_the_slips_that_the_parser_repairs_are_held_too(families):
    family = families["xml"]
    plan = family.plan(STRICT)
    good, bad = (written(family, "weather", days=days) for days in (2, 20))
    for start, opening in [("Hm.", ""), ("Hm.</think>\n\n", "<tool_call>\n")]:
        text = start + good.removeprefix(opening)
        assert accepts(plan, text)
        assert parse_tokens(plan, family.tokens(text)).objects == [("weather", {"days": 2})]
        assert not accepts(plan, start + bad.removeprefix(opening))


def test_gemma_may_think_first(families):
    family = families["gemma"]
    text = "<|channel>thought\nHm.<channel|>" + written(family, "weather", days=2)
    assert accepts(family.plan(STRICT), text)


@pytest.mark.parametrize("strict", [True, False, None])
def test_the_python_api_passes_strict_on(strict):
    tool = _tool("tools[0]", {"function": {"name": "clock", "strict": strict}})
    assert read_tool_use(pb.ChatRequest(tools=[tool])).strict == bool(strict)


def test_a_tool_that_is_not_allowed_cannot_be_called(family):
    plan = family.plan(ToolUse((WEATHER, LOOSE), allowed=("weather",)))
    allowed, other = written(family, "weather", days=2), written(family, "loose")
    assert accepts(plan, "Rain.") and accepts(plan, allowed)
    # A format without an opening marker cannot tell a call from text until it has the name.
    assert not accepts(plan, other) or not plan.output_format.calls.open
    assert not parse_tokens(plan, family.tokens(other)).calls


@pytest.mark.parametrize("marker", ["<|tool_call|>", "<tool_call>"])
def test_granite_is_held_after_either_marker(granite, marker):
    plan, call = granite.plan(STRICT), marker + '[{"name": "weather", "arguments": {"days": 2}}]'
    assert accepts(plan, call) and not accepts(plan, call.replace("2", "20"))
    assert parse_tokens(plan, granite.tokens(call)).objects == [("weather", {"days": 2})]
