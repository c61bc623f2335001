"""Formats that are worked out from a template, with no code of their own."""

from functools import cache

import pytest

from instep_core.errors import InvalidRequestError
from instep_router.types.messages import Message, Tool
from instep_router.types.output_spec import ToolUse
from tests.support.format_checks import CHECKS, STRICT
from tests.support.histories import assistant, call, result, user
from tests.support.more_templates import HARMONY, KIMI_WITH_IDS, MORE_TEMPLATES, NO_CALLS
from tests.support.tool_templates import Parsed
from tests.support.written_replies import CALLS, TOOLS, InProcessCompiler, Model, Reply

SOURCES = MORE_TEMPLATES | {"harmony": HARMONY}
OSLO = ("get_weather", '{"city": "Oslo"}')


@pytest.fixture(scope="module")
def model(tokenizer):
    return cache(lambda source: Model(SOURCES.get(source, source), tokenizer, InProcessCompiler()))


def prompt(model, messages, tools=()):
    tokens = model.template.render(messages, tools=tools).tokens
    return model.tokenizer.decode(tokens, skip_special=False)


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.parametrize("check", CHECKS)
def test_each_format(model, name, check):
    check(model(name))


@pytest.mark.parametrize("name", [name for name in MORE_TEMPLATES if name != "unmarked python"])
def test_text_before_calls_is_content(model, name):
    reply = model(name).writer.calls(CALLS, saying="I will look.")
    parsed = model(name).read(reply)
    assert (parsed.content, parsed.objects) == ("I will look.", CALLS)


@pytest.mark.parametrize("name", MORE_TEMPLATES)
def test_a_call_to_an_unknown_tool_is_content(model, name):
    parsed = model(name).read(model(name).writer.calls(CALLS[2:]), TOOLS[1:])
    assert (parsed.calls, parsed.finish) == ([], "stop")
    assert "get_weather" in parsed.content and "Oslo" in parsed.content


@pytest.mark.parametrize("name", ["kimi", "glm", "mistral ids"])
def test_a_name_may_have_dots_and_colons(model, name):
    calls = [("a.b:1", {})]
    tools = (Tool("a.b"), Tool("a.b:1"))
    assert model(name).read(model(name).writer.calls(calls), tools).objects == calls


def test_a_mark_in_the_tag_decides_the_type_where_the_schema_does_not(model):
    calls = [("f", {"a": "12", "b": 12, "c": "[1]", "d": None})]
    marked = model("deepseek marked types")
    assert marked.read(marked.writer.calls(calls), (Tool("f"),)).objects == calls


def test_nested_tags_are_typed_by_the_schema(model):
    row = {"type": "object", "properties": {"id": {"type": "string"}, "item": {"type": "integer"}}}
    rows = {"type": "array", "items": row}
    tools = (Tool("f", parameters={"properties": {"rows": rows, "none": rows, "one": row}}),)
    calls = [("f", {"rows": [{"id": "1", "item": 2}, {}], "none": [], "one": {"item": 3}})]
    reply = model("minimax nested").writer.calls(calls)
    assert model("minimax nested").read(reply, tools).objects == calls
    assert model("minimax nested").accepts(reply, ToolUse(tools, "required"))


def test_kimis_ids_name_the_tool_and_count_as_its_template_does(model):
    history = [user("a"), *(assistant(None, call("b")), result("c")) * 2]
    counted = prompt(model(KIMI_WITH_IDS), history)
    assert [counted.count(f"functions.read:{n}") for n in (0, 1)] == [2, 2]
    assert prompt(model("kimi"), history).count("functions.read:0") == 4
    assert model(KIMI_WITH_IDS).template.reply_format == model("kimi").template.reply_format


def test_tools_that_the_template_leaves_out_are_described_with_its_own_markers(model):
    deepseek = model("deepseek without tools")
    example = deepseek.writer.calls([("tool_name", {"parameter_name": "value"})]).text
    tokens = deepseek.template.render([user("a")], tools=TOOLS).tokens
    assert example in deepseek.tokenizer.decode(tokens, skip_special=False)
    assert deepseek.tokens(example)[0] in deepseek.tokenizer.special_ids & set(tokens)


@pytest.mark.parametrize(
    ("asks", "written"),
    [
        ("<|tool_call|>", '<|tool_call|>[{"name": "get_weather", "arguments": {"city": "Oslo"}}]'),
        ("<tool_call>", '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n'),
    ],
)
def test_a_format_that_a_template_only_asks_for(model, asks, written):
    asking = model(f"{{% if xml_tools %}}{{{{ xml_tools }}}} Use {asks}{{% endif %}}{NO_CALLS}")
    history = [user("a"), assistant(None, call("Oslo")), result("c")]
    text = prompt(asking, history, TOOLS)
    assert written.replace("get_weather", "read").replace("city", "path") in text
    assert "Takes nothing." in text and "# Tools" not in text
    assert asking.read(Reply("", written)).calls == [OSLO]


def test_a_template_may_keep_a_list_of_its_own_but_not_change_ours(model):
    own = "{% set seen = [] %}{% for m in messages %}{{ seen.append(m.content) or '' }}{% endfor %}"
    assert prompt(model(own + "{{ seen.pop(0) }}"), [user("a"), assistant("b")]) == "a"
    with pytest.raises(InvalidRequestError, match="unsafe"):
        prompt(model(own + "{{ [messages][0].pop() }}"), [user("a")])


@pytest.mark.parametrize(
    ("sign", "opening", "closing"),
    [
        ("<|inner_prefix|><|inner_suffix|>", "<|inner_prefix|>", "<|inner_suffix|>"),
        ("<beginning_of_sentence>ai name=", "<think>", "</think>"),
    ],
)
def test_reasoning_that_a_template_only_implies(model, sign, opening, closing):
    parsed = model(f"{{# {sign} #}}{NO_CALLS}").read(Reply("", f"{opening}Hm.{closing}Dry."))
    assert parsed == Parsed("Dry.", "Hm.", [], "stop")


def test_tools_are_refused_where_strings_have_quotes_that_we_do_not_know(model):
    """As in FunctionGemma. Reading its calls as another format's would give wrong arguments."""
    escaping = model(
        "{{ tools | tojson }}{% for m in messages %}<start_of_turn>{{ m.role }}\n{{ m.content }}"
        "{% for c in m.tool_calls or [] %}<start_function_call>call:{{ c.function.name }}{ "
        "{%- for key, value in c.function.arguments.items() %}{{ ',' if not loop.first }}{{ key }}:"
        "{{ '<escape>' ~ value ~ '<escape>' if value is string else value | tojson }}"
        "{%- endfor %}}<end_function_call>{% endfor %}<end_of_turn>\n{% endfor %}"
        "{% if add_generation_prompt %}<start_of_turn>assistant\n{% endif %}"
    )
    with pytest.raises(InvalidRequestError, match="cannot read") as refusal:
        escaping.plan("", ToolUse(TOOLS))
    assert refusal.value.field == "tools"
    assert escaping.read(Reply("", "Dry."), ()).content == "Dry."


NEXT = "<|end|><|start|>assistant"
ANALYSIS = f"<|channel|>analysis<|message|>Hm.{NEXT}"
CALL = "<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>"


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        (ANALYSIS + CALL + OSLO[1], Parsed("", "Hm.", [OSLO], "tool_calls")),
        (
            f"{ANALYSIS}<|channel|>commentary<|message|>Wait.{NEXT}{CALL}{OSLO[1]}",
            Parsed("Wait.", "Hm.", [OSLO], "tool_calls"),
        ),
        (f"{ANALYSIS}<|channel|>final<|message|>a to=b", Parsed("a to=b", "Hm.", [], "stop")),
    ],
)
def test_harmony_as_the_model_writes_it(model, text, parsed):
    reply = Reply("<|start|>assistant", text)
    assert model("harmony").read(reply) == parsed
    assert model("harmony").accepts(reply, STRICT)


def test_harmony_ends_at_a_call_or_a_return_but_not_at_the_end_of_a_message(model):
    harmony = model("harmony")
    for body, end in ((CALL + OSLO[1], "<|call|>"), ("<|channel|>final<|message|>a", "<|return|>")):
        processor = harmony.plan("<|start|>assistant", ToolUse(TOOLS)).processor()
        for token in harmony.tokens(ANALYSIS + body + end):
            assert not processor.stopped
            processor.push(token)
        assert processor.stopped


@pytest.mark.parametrize("name", ["harmony", "wrapped text", "glm"])
def test_a_message_that_is_continued_loses_no_space(model, name):
    for field, message in (
        ("content", Message("assistant", "It is")),
        ("reasoning", Message("assistant", None, reasoning_content="It is")),
    ):
        processor = model(name).plan("It is", ToolUse(), continued=message).processor()
        for token in model(name).tokens(" to=dry"):
            processor.push(token)
        processor.finish("stop")
        assert getattr(processor.read(), field) == " to=dry"
