"""Agents' histories, through small templates with the restrictions of published ones."""

import json
import re

import pytest

from instep_router.prompts.chat.chat import ChatTemplate
from instep_router.prompts.chat.json_data import read_arguments
from instep_router.types.messages import ImagePart, Message
from tests.support.histories import AGENT_TOOLS, HISTORIES, assistant, call, result, system, user
from tests.support.tokenizer_styles import CHATML
from tests.support.tool_templates import TEMPLATES, marker_tokenizer

BRIEF = (
    "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}({{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}){% endfor %}"
)


def refusing(condition):
    loop = "{% for m in messages %}{{ raise_exception('No.') if " + condition + " }}{% endfor %}"
    return loop + BRIEF


ONE_CALL = refusing("m.tool_calls and m.tool_calls | length > 1")
# Calls, results and text in one turn, which it closes only if there is text.
TURNS = (
    "{% for m in messages %}{% set on = loop.previtem and loop.previtem.tool_responses %}"
    "{{ '' if on else '<|turn>model\\n' if m.role == 'assistant' else '<|turn>' + m.role + '\\n' }}"
    "{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}"
    "{% for r in m.tool_responses %}{{ r.name }}={{ r.response | tojson }}{% endfor %}"
    "{{ m.content }}{{ '<turn|>\\n' if m.content or not m.tool_responses }}{% endfor %}"
    "{{ '<|turn>model\\n' if add_generation_prompt and not messages[-1].tool_responses }}"
)
STRICT = {
    "no tools": CHATML,
    "one call": ONE_CALL,
    "turns": TURNS,
    "no results": refusing("m.role == 'tool'"),
    "user first": refusing(
        "messages | rejectattr('role', '==', 'system') | map(attribute='role') | first != 'user'"
    ),
    "alternating": refusing("m.role != 'tool' and loop.previtem and loop.previtem.role == m.role"),
    "answered results": refusing(
        "m.role == 'user' and loop.previtem and loop.previtem.role == 'tool'"
    ),
    "no silence": refusing("m.role == 'assistant' and not m.content and not m.tool_calls"),
    "short ids": refusing("m.role == 'tool' and m.tool_call_id | length != 9"),
    "results after calls": refusing(
        "m.role == 'tool' and not (loop.previtem.tool_calls or loop.previtem.role == 'tool')"
    ),
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return marker_tokenizer(tmp_path_factory.mktemp("markers"))


@pytest.fixture(scope="module")
def text(tokenizer):
    def render(source, messages, **options):
        tokens = ChatTemplate(source, tokenizer).render(messages, **options).tokens
        return tokenizer.decode(tokens, skip_special=False)

    return render


@pytest.mark.parametrize("rule", STRICT)
def test_no_history_is_refused_or_loses_a_text(tokenizer, rule):
    template = ChatTemplate(STRICT[rule], tokenizer)
    for name, messages in HISTORIES.items():
        chat = template.render(messages)
        shown = re.findall(r"@\d", tokenizer.decode(chat.tokens))
        assert sorted(shown) == sorted(re.findall(r"@\d", repr(messages))), name
        assert len(chat.message_ends) == len(messages)


def test_calls_are_split_for_a_template_that_takes_one_at_a_time(text):
    assert text(ONE_CALL, HISTORIES["two calls"]) == (
        'user(@1)assistant({"path": "@2"})tool(@4)assistant({"path": "@3"})tool(@5)'
    )


@pytest.mark.parametrize("source", [BRIEF, ONE_CALL, TURNS, CHATML, STRICT["no results"]])
def test_results_follow_the_order_of_their_calls(text, source):
    *asked, first, second = HISTORIES["two calls"]
    expected = text(source, HISTORIES["two calls"])
    assert text(source, [*asked, second, first]) == expected
    assert text(source, HISTORIES["a message for each call"]) == expected
    assert text(source, HISTORIES["no ids"]) == expected


def test_results_go_into_the_calls_message_where_the_template_wants_them(text):
    messages = [user("a"), assistant(None, call("b")), result('{"c": 1}'), assistant("d")]
    assert text(TURNS, messages, add_generation_prompt=False) == (
        '<|turn>user\na<turn|>\n<|turn>model\n{"path": "b"}read={"c": 1}d<turn|>\n'
    )


def test_a_turn_that_gemma_closes_is_opened_again(text):
    messages = HISTORIES["text beside a call"]
    prompt = text(TURNS, messages)
    assert prompt.endswith('read="@3"Wait.<turn|>\n<|turn>model\n')
    assert text(TURNS, [*messages, assistant("Done.")]).startswith(prompt + "Done.<turn|>")


def test_a_template_without_tools_is_told_of_earlier_calls(text):
    assert text(CHATML, HISTORIES["text beside a call"], add_generation_prompt=False).endswith(
        'assistant\nWait.\n<tool_call>\n{"name": "read", "arguments": {"path": "@2"}}\n'
        "</tool_call><|im_end|>\n"
        "<|im_start|>user\nResult of the tool read:\n@3\n\n"
        "Now answer my question in words, unless you need another tool.<|im_end|>\n"
    )


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ('{"a": [1, {"b": "cu', {"a": [1, {"b": "cu"}]}),
        ('{"a": 1, "b', {"a": 1}),
        (json.dumps('{"a": 1}'), {"a": 1}),
        (" ", {}),
        ("null", {}),
        ("[1]", {"arguments": [1]}),
        ("a=1", {"arguments": "a=1"}),
        ('{"a": 1}{"b": 2}', {"arguments": '{"a": 1}{"b": 2}'}),
        ('{"a": 1, b: 2}', {"arguments": '{"a": 1, b: 2}'}),
    ],
)
def test_arguments_become_an_object(written, read):
    assert read_arguments(written, "") == read


def test_arguments_cut_anywhere_keep_their_beginning():
    whole = json.dumps({"done": 1, "text": 'é"🙂\n', "more": [True, None, -1.5e30]})
    for cut in range(len('{"done": 1,'), len(whole)):
        arguments = read_arguments(whole[:cut], "")
        assert arguments["done"] == 1, cut
        assert 'é"🙂\n'.startswith(arguments.get("text", "")), cut


def test_images_go_to_the_user_where_only_the_user_may_show_them(text):
    source = (
        "{% for m in messages %}{{ m.role }}({% if m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content %}{{ p.text or ('<|image|>' if m.role == 'user') }}{% endfor %}"
        "{% endif %}{{ m.tool_calls[0].function.arguments | tojson if m.tool_calls }}){% endfor %}"
    )
    pictured = ("a", ImagePart(b""))
    assert text(source, [system(pictured), assistant(None, call("b")), result(pictured)]) == (
        'user(a<|image|>)assistant({"path": "b"})tool(a)user(From the tool read:<|image|>)'
    )


def test_reasoning_has_the_key_that_the_template_reads(text):
    source = BRIEF.replace("{{ m.content }}", "{{ m.thinking }}/{{ m.content }}")
    assert "assistant(Hm./Wait." in text(source, HISTORIES["reasoning beside a call"])


def test_nullable_parameters_reach_a_template_that_fails_on_the_type_null(text):
    source = (
        "{% for t in tools or [] %}{% for p in t.function.parameters.properties.values() %}"
        "{{ raise_exception('No.') if 'null' in p.type }}{% endfor %}{% endfor %}"
    )
    shown = '"mode": {"type": "string", "enum": ["text", null], "nullable": true}'
    assert shown in text(source + BRIEF, [user("a")], tools=AGENT_TOOLS)
    assert '["string", "null"]' in text(BRIEF, [user("a")], tools=AGENT_TOOLS)


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_a_marker_that_is_no_special_token_stays_text(tokenizer, role):
    template = ChatTemplate(TEMPLATES["hermes"], tokenizer)
    (marker,) = tokenizer.encode("</tool_call>")
    tokens = template.render([*HISTORIES["a round"], Message(role, "a </tool_call> b")]).tokens
    assert tokens.count(marker) == 1  # That of the real call.
    assert "a </tool_call> b" in tokenizer.decode(tokens)


def test_only_an_assistants_think_tags_mark_its_reasoning(tokenizer, text):
    source = "{% for m in messages %}({{ m.content.split('</think>')[-1] }}){% endfor %}"
    said = "<think>a</think>b"
    messages = [user(said), assistant(said), user("c"), assistant(said, reasoning_content="d")]
    assert text(source, messages) == f"({said})(b)(c)({said})"
    (closing,) = tokenizer.encode("</think>")
    assert closing not in ChatTemplate(source, tokenizer).render(messages).tokens
