"""Tools for a model whose template knows none."""

from dataclasses import replace

import pytest

from instep_core.errors import InvalidRequestError
from instep_router.types.messages import Tool
from instep_router.types.output_spec import ToolUse
from tests.support import format_checks
from tests.support.histories import assistant, call, result, system, user
from tests.support.more_templates import NO_CALLS
from tests.support.written_replies import TOOLS, InProcessCompiler, Model, Reply

UNENFORCEABLE = Tool("f", parameters={"properties": {"a": {"type": "array", "uniqueItems": True}}})


@pytest.fixture(scope="module")
def model(tokenizer):
    return Model(NO_CALLS, tokenizer, InProcessCompiler())


def reply(name, arguments):
    return Reply(
        "", f'Wait.\n<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
    )


@pytest.mark.parametrize("check", format_checks.CHECKS_WITHOUT_CALLS)
def test_the_format(model, check):
    check(model)


def test_every_call_is_held_to_its_schema(model):
    use = ToolUse((*TOOLS, UNENFORCEABLE))
    good = reply("get_weather", '{"city": "Oslo"}')
    assert model.read(good).objects == [("get_weather", {"city": "Oslo"})]
    assert all(model.accepts(one, use) for one in (good, Reply("", "Hi"), reply("f", '{"a": 1}')))
    assert not model.accepts(reply("get_weather", '{"city": 1}'), use)
    assert not model.accepts(reply("absent", "{}"), use)


def test_a_schema_that_cannot_be_enforced_is_refused_only_for_a_strict_tool(model):
    with pytest.raises(InvalidRequestError, match="uniqueItems"):
        model.plan("", ToolUse((replace(UNENFORCEABLE, strict=True),)))


@pytest.mark.parametrize("start", [[], [system("Be brief.")]])
def test_each_turn_extends_the_prompt_before_it(model, start):
    history = [*start, user("a"), assistant("Wait.", call("b")), result("c")]
    first, later = (model.template.render(chat, tools=TOOLS) for chat in (history[:-2], history))
    assert later.tokens[: len(first.tokens)] == first.tokens
    assert later.message_ends[: len(start) + 1] == first.message_ends
    text = model.tokenizer.decode(later.tokens, skip_special=False)
    assert text.startswith("<|im_start|>system\n" + "Be brief.\n\n" * len(start) + "# Tools")
    assert reply("read", '{"path": "b"}').text in text
    assert "<|im_start|>user\nResult of the tool read:\nc" in text
