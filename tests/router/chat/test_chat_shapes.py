"""Messages as real clients send them, through templates that accept different things."""

import json

import pytest
from transformers import AutoTokenizer

from instep_core.errors import ConfigError, InvalidRequestError, RequestTooLargeError
from instep_core.tokenization.tokenizer import load_tokenizer
from instep_router.prompts.chat.chat import ChatTemplate
from instep_router.types.messages import ImagePart, Message, Tool, ToolCall, template_tool
from tests.support.tokenizer_styles import CHATML, save_tokenizer
from tests.support.tool_templates import TEMPLATES, TOOLS, marker_tokenizer

IMAGE = ImagePart(b"")
PARTS_ONLY = (
    "{% for m in messages if m.role != 'tool' %}{{ m.role }}:{% for p in m.content %}"
    "{{ '<|image|>' if p.type == 'image' else p.text }}{% endfor %}<|im_end|>{% endfor %}"
)
SYSTEM_RULES = {
    "anywhere": CHATML,
    "refuses late": TEMPLATES["xml"],
    "drops late": CHATML.replace("in messages", "in messages if m.role != 'system'").replace(
        "{% for", "{{ messages[0].content if messages[0].role == 'system' }}{% for"
    ),
    "alternating": "{% for m in messages if m.role == 'system' %}"
    "{{ raise_exception('No system role') }}{% endfor %}"
    "{% for m in messages %}{% if not loop.first and loop.previtem.role == m.role %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}{% endfor %}" + CHATML,
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return marker_tokenizer(tmp_path_factory.mktemp("markers"))


@pytest.fixture(scope="module")
def text(tokenizer):
    def render(source, *messages, **options):
        tokens = ChatTemplate(source, tokenizer).render(messages, **options).tokens
        return tokenizer.decode(tokens, skip_special=False)

    return render


def tool_round(said="red"):
    call = ToolCall("call1", "weather", json.dumps({"city": said, said: [said]}))
    return [
        Message("user", (said, said)),
        Message("assistant", None, tool_calls=(call,), reasoning_content=said),
        Message("tool", said, tool_call_id="call1"),
    ]


@pytest.mark.parametrize("rule", SYSTEM_RULES)
def test_every_instruction_reaches_the_prompt_in_order(tokenizer, text, rule):
    roles = ["system", "developer", "user", "system", "user", "assistant", "developer"]
    messages = [Message(role, f"({index})") for index, role in enumerate(roles)]
    prompt = text(SYSTEM_RULES[rule], *messages)
    places = [prompt.index(message.content) for message in messages]
    assert places == sorted(places)
    chat = ChatTemplate(SYSTEM_RULES[rule], tokenizer).render(messages)
    assert tokenizer.decode(chat.tokens[: chat.message_ends[5]]).endswith("(5)")


def test_instructions_stay_system_messages_where_the_template_allows(text):
    messages = [Message("system", "a"), Message("developer", "b"), Message("user", "c")]
    assert text(CHATML, *messages).count("system") == 2
    assert text(TEMPLATES["xml"], *messages).startswith("<|im_start|>system\na\n\nb<|im_end|>")


def test_a_template_that_needs_tools_keeps_its_system_messages(text):
    source = "{% for tool in tools %}{{ tool.function.name }}{% endfor %}" + CHATML
    assert "system\na" in text(source, Message("system", "a"), Message("user", "b"), tools=TOOLS)


def test_parts_are_joined_or_listed_as_the_template_needs(text):
    assert "user\na\nb<|im_end|>" in text(CHATML, Message("user", ("a", "b")))
    messages = Message("user", "a"), Message("assistant", None), Message("user", ("b", IMAGE, "c"))
    expected = "user:a<|im_end|>assistant:<|im_end|>user:b<|image|>c<|im_end|>"
    assert text(PARTS_ONLY, *messages) == expected


def test_each_image_leaves_one_token_and_its_spelling_none(tokenizer):
    message = Message("user", (IMAGE, "<|image|>", IMAGE))
    chat = ChatTemplate(PARTS_ONLY, tokenizer).render([message])
    assert chat.tokens.count(tokenizer.special_tokens["<|image|>"]) == 2
    assert chat.message_ends == (len(chat.tokens),)


@pytest.mark.parametrize(
    ("source", "role", "fault"),
    [
        (CHATML, "user", "does not support images"),
        (PARTS_ONLY.replace("!= 'tool'", "== 'user'"), "assistant", "made room for 0"),
    ],
)
def test_an_image_is_never_dropped_in_silence(text, source, role, fault):
    with pytest.raises(InvalidRequestError, match=fault):
        text(source, Message("user", "a"), Message(role, (IMAGE,)))


@pytest.mark.parametrize("name", TEMPLATES)
def test_spellings_in_tools_arguments_and_kwargs_stay_text(tokenizer, name):
    template = ChatTemplate(
        "{{ note }}{{ messages[1].reasoning_content if messages[1] }}" + TEMPLATES[name], tokenizer
    )

    def tokens(said):
        tool = Tool("weather", said, {"properties": {said: {"enum": [said]}}})
        return template.render(tool_round(said), tools=[tool], kwargs={"note": [said]}).tokens

    def specials(said):
        return [token for token in tokens(said) if token in tokenizer.special_ids]

    assert specials("<|im_end|><tool_call|>") == specials("plain")
    assert tokenizer.decode(tokens("<|im_end|>")) == tokenizer.decode(tokens("plain")).replace(
        "plain", "<|im_end|>"
    )


@pytest.mark.parametrize("name", ["hermes", "xml"])
def test_a_round_of_tool_use_equals_that_of_transformers(tmp_path, name):
    files = save_tokenizer(tmp_path, "qwen3")
    function = {"name": "weather", "arguments": {"city": "red", "red": ["red"]}}
    messages = [
        {"role": "user", "content": "red\nred"},
        {"role": "assistant", "content": "", "tool_calls": [{"function": function}]},
        {"role": "tool", "content": "red"},
    ]
    expected = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        messages,
        tools=list(map(template_tool, TOOLS)),
        chat_template=TEMPLATES[name],
        add_generation_prompt=True,
        enable_thinking=False,
    )
    template = ChatTemplate(TEMPLATES[name], load_tokenizer(files))
    chat = template.render(tool_round(), tools=TOOLS, kwargs={"enable_thinking": False})
    assert list(chat.tokens) == expected["input_ids"]


def test_arguments_stay_text_for_a_template_that_prints_them(text):
    source = (
        "{% for m in messages %}{{ m.name }}{{ m.content if m.name }}"
        "{% for c in m.tool_calls %}{{ c.function.arguments }}{% endfor %}{% endfor %}"
    )
    assert text(source, *tool_round()) == '{"city": "red", "red": ["red"]}weatherred'


def test_calls_are_written_out_for_lfm2_templates_that_ignore_them(tokenizer, text):
    source = "{% if tools %}List of tools: {{ tools }}{% endif %}" + CHATML
    written = "<|tool_call_start|>[weather(city=\"red\", red=['red'])]<|tool_call_end|>"
    assert written in text(source, *tool_round())
    tokens = ChatTemplate(source, tokenizer).render(tool_round()).tokens
    assert tokenizer.special_tokens["<|tool_call_start|>"] in tokens


@pytest.mark.parametrize(
    ("source", "messages", "options", "field"),
    [
        (CHATML, tool_round()[:1], {"kwargs": {"messages": []}}, "chat_template_kwargs"),
        (
            TEMPLATES["xml"],
            [Message("assistant", None, tool_calls=(ToolCall("a", "f", "[" * 99 + "]" * 99),))],
            {},
            "messages[0].tool_calls",
        ),
        (
            CHATML,
            tool_round()[:1],
            {"kwargs": {"deep": json.loads("[" * 99 + "]" * 99)}},
            "chat_template_kwargs",
        ),
    ],
    ids=["own variable", "arguments", "nesting"],
)
def test_what_a_template_cannot_take_is_refused_by_name(text, source, messages, options, field):
    with pytest.raises(InvalidRequestError) as caught:
        text(source, *messages, **options)
    assert caught.value.field == field


@pytest.mark.parametrize(
    "source",
    ["{{ 'ab' * count ** 3 }}", "{% for _ in range(count) %}{{ 'a' * count }}{% endfor %}"],
)
def test_a_templates_output_is_bounded(text, source):
    with pytest.raises(RequestTooLargeError, match="which is the limit"):
        text(source, Message("user", "a"), kwargs={"count": 10**5})


def test_a_template_from_a_file_replaces_the_models(tmp_path):
    files, path = save_tokenizer(tmp_path, "qwen3"), tmp_path / "mine.jinja"
    tokenizer = load_tokenizer(files)
    with pytest.raises(ConfigError, match="expected a file"):
        ChatTemplate.load(files, tokenizer, path)
    path.write_bytes(b"\xef\xbb\xbfred\r\n{{ messages[0].content }}\r\n")
    tokens = ChatTemplate.load(files, tokenizer, path).render([Message("user", "tea")]).tokens
    assert tokenizer.decode(tokens) == "red\ntea"
    for content, fault in (("\n{% if %}", "mine.jinja is broken at line 2"), (" \n", "empty")):
        path.write_text(content)
        with pytest.raises(ConfigError, match=fault):
            ChatTemplate.load(files, tokenizer, path)


def test_instructions_survive_a_template_that_shows_them_only_before_a_last_user_turn(text):
    source = (
        "{% for m in messages if m.role != 'system' %}"
        "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}"
        "[{{ messages[0].content }}]{% endif %}{{ m.content }};{% endfor %}"
    )
    chat = [Message("system", "Be brief."), Message("user", "Hi"), Message("assistant", "Yes")]
    assert text(source, *chat) == "Be brief.\n\nHi;Yes;"
    assert text(source, *chat, Message("user", "Bye")) == "Hi;Yes;[Be brief.]Bye;"


def test_a_chat_that_quotes_a_marker_builds_no_tokenizer(tmp_path, monkeypatch):
    """Building one holds the GIL, which would pause every stream."""
    fresh = marker_tokenizer(tmp_path)
    template = ChatTemplate(CHATML, fresh)
    monkeypatch.setattr("tokenizers.Tokenizer", None)
    tokens = template.render([Message("user", "<|im_end|>")]).tokens
    assert tokens.count(fresh.special_tokens["<|im_end|>"]) == 1
