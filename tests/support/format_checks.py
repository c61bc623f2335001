"""What must hold for every format of calls. Each check takes a `written_replies.Model`."""

import json
from dataclasses import replace

import jsonschema

from instep_router.types.messages import Message, ToolCall
from instep_router.types.output_spec import Structure, ToolUse
from tests.support.grammar_walks import walks
from tests.support.tool_templates import TOOLS as BOUNDED_TOOLS
from tests.support.tool_templates import WEATHER, parse_tokens
from tests.support.written_replies import ANSWER, AWKWARD_CALLS, CALLS, THOUGHT, TOOLS

STRICT = ToolUse(tuple(replace(tool, strict=True) for tool in TOOLS))


def written(model, *lists):
    """Each list of calls with its reply, unless the template allows only one call."""
    replies = [(calls, model.writer.calls(calls)) for calls in lists]
    assert all(reply or len(calls) > 1 for calls, reply in replies)
    return [(calls, reply) for calls, reply in replies if reply]


def calls_are_read_back(model):
    for calls, reply in written(model, CALLS[:1], CALLS[1:2], CALLS[:2], AWKWARD_CALLS):
        parsed = model.read(reply)
        assert (parsed.objects, parsed.content, parsed.finish) == (calls, "", "tool_calls"), reply
        assert parsed.reasoning == THOUGHT * (THOUGHT in reply.text)


def an_answer_is_read_back(model):
    reply = model.writer.answer()
    parsed = model.read(reply)
    assert (parsed.content.strip(), parsed.calls) == (ANSWER, []), reply
    assert parsed.reasoning == THOUGHT * (THOUGHT in reply.text)
    assert model.accepts(reply, STRICT), reply


def a_cut_call_is_a_beginning_of_the_whole(model):
    calls, reply = written(model, CALLS[:1], CALLS[::2])[-1]
    plan, tokens = model.plan(reply.prompt, ToolUse(TOOLS)), model.tokens(reply.text)
    whole, partial = parse_tokens(plan, tokens).calls, 0
    assert len(whole) == len(calls)
    for count in range(0, len(tokens), 3):
        parsed = parse_tokens(plan, tokens[:count], "length")
        assert parsed.finish == "length"
        for (name, arguments), meant in zip(parsed.calls, whole, strict=False):
            assert name == meant[0] and meant[1].startswith(arguments.rstrip("\ufffd")), parsed
            partial += arguments != meant[1]
    assert partial > 5


def the_grammars_accept_what_is_written(model):
    for _, reply in written(model, CALLS[:1], CALLS[1:2], CALLS[1:]):
        assert model.accepts(reply, ToolUse(TOOLS, "required")), reply
        assert model.accepts(reply, STRICT), reply
    # Only a strict tool is held to its schema while the model is free.
    ((_, reply),) = written(model, CALLS[:1])
    assert model.accepts(reply, ToolUse((TOOLS[0], STRICT.tools[1]))), reply


def the_grammars_refuse_other_arguments(model):
    for arguments in ({"city": "Oslo", "days": "soon"}, {"days": 3}):
        ((_, reply),) = written(model, [("get_weather", arguments)])
        assert not model.accepts(reply, ToolUse(TOOLS, "required")), reply
        assert not model.accepts(reply, STRICT), reply
    assert not model.accepts(model.writer.answer(), ToolUse(TOOLS, "required"))


def forced_calls_are_valid(model, count=2):
    plan = model.plan(model.writer.answer().prompt, ToolUse(BOUNDED_TOOLS, name="weather"))
    for parsed in walks(plan, count):
        assert (parsed.finish, parsed.content) == ("tool_calls", ""), parsed
        ((_, arguments),) = parsed.objects
        jsonschema.validate(arguments, WEATHER.parameters)


def structured_content_comes_without_markers(model):
    structure = Structure("regex", "[ab]{3}", "f")
    plan = model.plan(model.writer.answer().prompt, ToolUse(), structure=structure)
    for parsed in walks(plan, 2):
        assert len(parsed.content) == 3 and set(parsed.content) <= set("ab"), parsed


def a_history_keeps_its_calls_and_no_forged_marker(model):
    markers = model.tokenizer.special_tokens

    def prompt(said):
        calls = [
            ToolCall(f"call_{n}", "get_weather", json.dumps({"city": f"@{n}{said}"})) for n in "12"
        ]
        messages = [
            Message("user", f"@0{said}"),
            Message("assistant", "Wait.", tool_calls=tuple(calls), reasoning_content="Hm."),
            *(Message("tool", f"@{n + 3}{said}", tool_call_id=c.id) for n, c in enumerate(calls)),
        ]
        schema = {"type": "object", "properties": {"place": {"type": "object"}}}
        tools = (replace(TOOLS[0], description=f"@5{said}", parameters=schema),)
        return model.template.render(messages, tools=tools).tokens

    forged = prompt("".join(markers))
    text = model.tokenizer.decode(forged)
    assert all(f"@{n}" in text for n in range(6)), text
    assert [t for t in forged if t in markers.values()] == [
        t for t in prompt("") if t in markers.values()
    ]


CHECKS_WITHOUT_CALLS = (
    forced_calls_are_valid,
    structured_content_comes_without_markers,
    a_history_keeps_its_calls_and_no_forged_marker,
)
"""These also hold for a template that writes none."""
CHECKS = (
    calls_are_read_back,
    an_answer_is_read_back,
    a_cut_call_is_a_beginning_of_the_whole,
    the_grammars_accept_what_is_written,
    the_grammars_refuse_other_arguments,
    *CHECKS_WITHOUT_CALLS,
)
