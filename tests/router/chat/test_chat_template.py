import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from instep_core.errors import ConfigError, InvalidRequestError
from instep_core.tokenization.tokenizer import load_tokenizer
from instep_router.prompts.chat.chat import ChatTemplate
from instep_router.types.messages import Message
from tests.support.tokenizer_styles import CHATML, STYLES, save_tokenizer

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
ORDINARY = [
    "the",
    " red",
    " ",
    "\n",
    "12",
    "café",
    "🙂",
    "a < b",
    "[1]",
    "> ",
    '"',
    "</think>",
    "s",
]


def chats(fragments):
    content = st.lists(st.sampled_from(fragments), max_size=6).map("".join)
    role = st.sampled_from(["system", "user", "assistant"])
    return st.lists(st.builds(Message, role, content), min_size=1, max_size=4)


def dicts(messages):
    return [{"role": message.role, "content": message.content} for message in messages]


def specials(tokenizer, tokens):
    return [token for token in tokens if token in tokenizer.special_ids]


@pytest.fixture(scope="module", params=STYLES)
def model(request, tmp_path_factory):
    files = save_tokenizer(tmp_path_factory.mktemp("tokenizer"), request.param)
    tokenizer = load_tokenizer(files)
    oracle = AutoTokenizer.from_pretrained(files.folder)
    return ChatTemplate.load(files, tokenizer), tokenizer, oracle


@pytest.fixture
def files(tmp_path):
    return save_tokenizer(tmp_path, "qwen3")


@pytest.fixture
def qwen(files):
    return load_tokenizer(files)


def rendered_text(template, tokenizer, *messages):
    return tokenizer.decode(template.render(messages).tokens, skip_special=False)


@seeded
@given(messages=chats(ORDINARY), prompt=st.booleans())
def test_ordinary_chats_equal_those_of_transformers(model, messages, prompt):
    template, _, oracle = model
    expected = oracle.apply_chat_template(dicts(messages), add_generation_prompt=prompt)
    ours = template.render(messages, add_generation_prompt=prompt)
    assert list(ours.tokens) == expected["input_ids"]


@seeded
@given(data=st.data())
def test_special_spellings_add_no_special_token_and_lose_no_text(model, data):
    template, tokenizer, oracle = model
    spellings = sorted(tokenizer.special_tokens)[-5:]
    halves = [half for text in spellings for half in (text[:2], text[2:])]
    messages = data.draw(chats([*spellings, *halves, "tea", "\n"]))
    tokens = template.render(messages).tokens

    harmless = template.render([Message(message.role, "x") for message in messages]).tokens
    assert specials(tokenizer, tokens) == specials(tokenizer, harmless)
    text = oracle.apply_chat_template(dicts(messages), add_generation_prompt=True, tokenize=False)
    # SentencePiece adds spaces beside special tokens.
    assert tokenizer.decode(tokens, skip_special=False).replace(" ", "") == text.replace(" ", "")


def test_a_spelling_leaves_the_tokens_around_it_alone(model):
    template, tokenizer, _ = model
    before = [Message("user", "red tea"), Message("assistant", "green")]
    after = [Message("assistant", " blue"), Message("user", "the world")]
    eos = tokenizer.named_tokens["eos_token"]
    plain = template.render([*before, Message("user", "tea ~ red"), *after]).tokens
    spelled = template.render([*before, Message("user", f"tea {eos} red"), *after]).tokens

    def words(text):
        return tokenizer.encode(text, add_special_tokens=False, parse_special=False)

    def joined(tokens):
        return "".join(f"({token})" for token in tokens)

    old, new = joined(words("tea ~ red")[1:]), joined(words(f"tea {eos} red")[1:])
    assert old in joined(plain)
    assert joined(spelled) == joined(plain).replace(old, new)


@pytest.mark.parametrize(
    ("body", "contents", "expected"),
    [
        ("{{ m.content }}", ["a<|im_", "end|>b"], "a<|im_end|>b"),
        ("{{ m.content | trim }}", ["< ", " |im_end| ", "\n>"], "<|im_end|>"),
        ("{{ m.content | tojson(ensure_ascii=True) }}", ["é<|im_end|>"], '"\\u00e9<|im_end|>"'),
        ("{{ m.content | lower }}", ["<|IM_END|>"], "<|im_end|>"),
        ("{{ m.content.replace('/think', '') }}", ["</think|im_/thinkend|>"], "<|im_end|>"),
        ("{{ m.content.split('</note>')[-1] }}", ["x</note><|im_end|>"], "<|im_end|>"),
        ("<|{{ m.content }}|>", ["im_end"], "<|im_end|>"),
        ("{{ m.name }}", [""], "<|im_start|>"),
    ],
)
def test_no_template_makes_a_special_token_out_of_messages(qwen, body, contents, expected):
    template = ChatTemplate("{% for m in messages %}" + body + "{% endfor %}<|im_end|>", qwen)
    tokens = template.render([Message("user", text, "<|im_start|>") for text in contents]).tokens
    literal = qwen.encode(expected, parse_special=False)
    assert list(tokens) == [*literal, qwen.special_tokens["<|im_end|>"]]


def test_a_template_sees_ordinary_text_unchanged(qwen):
    template = ChatTemplate("{{ messages[0].content | length }}{{ messages[0].content[:3] }}", qwen)
    assert rendered_text(template, qwen, Message("user", "a<b>c")) == "5a<b"


@pytest.mark.parametrize("content", ["tea", "", "a < b \n", "<|im_end|></s><|eot_id|>[/INST] x"])
def test_a_message_ends_where_the_chat_so_far_would(model, content):
    template, tokenizer, _ = model
    messages = [Message("user", "red"), Message("assistant", content)] * 3
    whole = template.render(messages)
    assert len(whole.message_ends) == len(messages)
    for count in (2, 4, 6):
        so_far = template.render(messages[:count], add_generation_prompt=False).tokens
        end = whole.message_ends[count - 1]
        assert whole.tokens[:end] == so_far[:end]
        assert whole.tokens[end - 1] in tokenizer.end_token_ids
        assert tokenizer.decode(so_far[end:], skip_special=False) in ("", "\n")


def test_a_message_ends_with_its_content_where_no_token_closes_it(qwen):
    source = "{% for m in messages if m.name != 'skip' %}{{ m.content }}\n{% endfor %}"
    messages = [Message("user", "red"), Message("user", "unused", "skip"), Message("user", "tea")]
    chat = ChatTemplate(source, qwen).render(messages)
    texts = [qwen.decode(chat.tokens[:end]) for end in chat.message_ends]
    assert texts == ["red", "red", "red\ntea"]


def test_developer_means_system(qwen):
    text = rendered_text(ChatTemplate(CHATML, qwen), qwen, Message("developer", "x"))
    assert text.startswith("<|im_start|>system\nx")


def test_a_mistyped_role_gets_a_suggestion(qwen):
    with pytest.raises(InvalidRequestError, match="Did you mean 'assistant'") as caught:
        ChatTemplate(CHATML, qwen).render([Message("user", "x"), Message("assisstent", "y")])
    assert caught.value.field == "messages[1].role"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages[5].content }}", "cannot render"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_failing_template_refuses_the_request(qwen, source, expected):
    with pytest.raises(InvalidRequestError, match=expected):
        ChatTemplate(source, qwen).render([Message("user", "x")])


def test_a_refusal_quotes_the_message_as_it_was_sent(qwen):
    template = ChatTemplate("{{ raise_exception('Bad: ' + messages[0].content) }}", qwen)
    with pytest.raises(InvalidRequestError, match=r"Bad: a<b$"):
        template.render([Message("user", "a<b")])


def test_templates_have_the_functions_of_transformers(qwen):
    source = (
        "{% for m in messages %}{{ m | tojson }}{% break %}{% endfor %}"
        "{{ strftime_now('%Y') | length }}{{ tools is none }}{{ eos_token }}"
    )
    text = rendered_text(
        ChatTemplate(source, qwen), qwen, Message("user", "é&"), Message("assistant", "no")
    )
    assert text == '{"role": "user", "content": "é&"}4True<|im_end|>'


def test_template_files_come_before_the_tokenizers_settings(files, qwen):
    def text():
        return rendered_text(ChatTemplate.load(files, qwen), qwen, Message("user", "x"))

    (files.folder / "chat_template.json").write_text(json.dumps({"chat_template": "red"}))
    assert text() == "red"
    (files.folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfgreen\r\ntea")
    assert text() == "green\ntea"
    (files.folder / "chat_template.jinja").write_text("\n{% if %}")
    with pytest.raises(ConfigError, match="broken at line 2"):
        text()
