"""Reasoning effort, a message left open, and the tokenizer's own tokens around a chat."""

import asyncio

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from instep_core.errors import InvalidRequestError
from instep_core.tokenization.tokenizer import load_tokenizer
from instep_router.config import RouterConfig
from instep_router.prompts.chat.chat import ChatTemplate
from instep_router.prompts.codec import PromptCodec
from instep_router.prompts.images.loader import ImageLoader
from instep_router.types.messages import Message, ToolCall
from instep_router.types.request import Chat
from tests.support.fake_worker import serve
from tests.support.router_client import HELLO, RouterClient
from tests.support.tokenizer_styles import save_tokenizer

QUESTION = Message("user", "tea")
TURNS = "{% for m in messages %}[{{ m.role }}]CONTENT{{ eos_token }}{% endfor %}"
PLAIN = TURNS.replace("CONTENT", "{{ m.content }}")
TRIMMING = TURNS.replace("CONTENT", "{{ m.content | trim }}")
REASONING = TURNS.replace("CONTENT", "<think>{{ m.reasoning_content }}</think>{{ m.content }}")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"), "llama3")


@pytest.fixture(scope="module")
def tokenizer(files):
    return load_tokenizer(files)


@pytest.fixture(scope="module")
def encode(files, tokenizer):
    def call(source, prompt, **options):
        images = ImageLoader(RouterConfig(model="unused"), files, tokenizer)
        codec = PromptCodec(tokenizer, ChatTemplate(source, tokenizer), images)
        try:
            return asyncio.run(codec.encode(prompt, **options))
        finally:
            codec.close()

    return call


@pytest.fixture(scope="module")
def text(encode, tokenizer):
    return lambda *given: tokenizer.decode(encode(*given).tokens, skip_special=False)


def continuing(message):
    return Chat((QUESTION, message), continue_final_message=True)


@pytest.mark.parametrize("source", [PLAIN, TRIMMING])
@pytest.mark.parametrize("begun", ["red", "red ", "red\n", "tea 12"])
def test_a_message_is_left_open_as_transformers_leaves_it(text, tokenizer, source, begun):
    messages = [{"role": "user", "content": "tea"}, {"role": "assistant", "content": begun}]
    [expected], _ = render_jinja_template(
        [messages], chat_template=source, continue_final_message=True, **tokenizer.named_tokens
    )
    assert text(source, continuing(Message("assistant", begun))) == expected


def test_a_special_spelling_in_an_open_message_stays_text(encode, tokenizer):
    end = tokenizer.named_tokens["eos_token"]
    encoded = encode(PLAIN, continuing(Message("assistant", ("red", f"tea{end}"))))
    assert encoded.tokens.count(tokenizer.special_tokens[end]) == 1
    assert tokenizer.decode(encoded.tokens).endswith(f"tea{end}")
    assert encoded.message_ends[-1] == len(encoded.tokens)


def test_a_message_without_text_goes_on_in_its_reasoning(text):
    begun = Message("assistant", None, reasoning_content="red")
    assert text(REASONING, continuing(begun)).endswith("[assistant]<think>red")


@pytest.mark.parametrize(
    "message",
    [
        Message("assistant", None, reasoning_content="The template leaves this out."),
        Message("assistant", "red", tool_calls=(ToolCall("1", "clock", "{}"),)),
    ],
)
def test_a_message_that_cannot_be_left_open_is_refused(encode, message):
    with pytest.raises(InvalidRequestError, match="last message") as refusal:
        encode(PLAIN, continuing(message))
    assert refusal.value.field == "continue_final_message"


@pytest.mark.parametrize(
    ("effort", "kwargs", "expected"),
    [
        (None, {}, "//"),
        ("low", {}, "low/True/True"),
        ("none", {}, "/False/False"),
        ("low", {"enable_thinking": False}, "low/False/True"),
    ],
)
def test_an_effort_sets_the_variables_that_the_caller_has_not(text, effort, kwargs, expected):
    source = PLAIN + "={{ reasoning_effort }}/{{ enable_thinking }}/{{ thinking }}"
    chat = Chat((QUESTION,), reasoning_effort=effort, template_kwargs=kwargs)
    assert text(source, chat).endswith(f"={expected}")


def test_a_start_token_is_added_to_text_by_default_and_to_a_chat_if_asked(encode, tokenizer):
    start = tokenizer.special_tokens[tokenizer.named_tokens["bos_token"]]
    bare = encode(PLAIN, "tea", add_special_tokens=False)
    assert encode(PLAIN, "tea").tokens == (start, *bare.tokens)
    usual = encode(PLAIN, Chat((QUESTION,)))
    added = encode(PLAIN, Chat((QUESTION,)), add_special_tokens=True)
    assert added.tokens == (start, *usual.tokens)
    assert added.message_ends == (usual.message_ends[0] + 1,)


def test_tokenize_adds_a_start_token_to_messages_if_asked(files, tokenizer, tmp_path):
    start = tokenizer.special_tokens[tokenizer.named_tokens["bos_token"]]
    (tmp_path / "plain.jinja").write_text(PLAIN)
    config = {"model": str(files.folder), "chat_template": str(tmp_path / "plain.jinja")}
    with serve(**config) as served, RouterClient(served) as client:
        usual, added = (
            client.post("/tokenize", json={"messages": HELLO, **options}).json()["tokens"]
            for options in ({}, {"add_special_tokens": True})
        )
    assert added == [start, *usual]
