"""Agents' histories through the published chat templates that llama.cpp collects."""

import re

import pytest

from instep_core.checkpoint.gguf.header import read_header
from instep_core.checkpoint.gguf.vocabulary import read_pipeline
from instep_core.errors import InvalidRequestError
from instep_core.tokenization.tokenizer import Tokenizer
from instep_router.prompts.chat.chat import ChatTemplate
from tests.support import llama_cpp
from tests.support.histories import AGENT_TOOLS, HISTORIES, assistant, call, result, user
from tests.support.tool_templates import marker_tokenizer

pytestmark = pytest.mark.peers

GEMMA, FIRST_GEMMA = "google-gemma-4-31B-it", "google-gemma-4-31B-it-interleaved"


def models():
    return llama_cpp.folder("LLAMA_CPP_SOURCE") / "models"


def published(name, tokenizer):
    return ChatTemplate((models() / f"templates/{name}.jinja").read_text(), tokenizer)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return marker_tokenizer(tmp_path_factory.mktemp("markers"), "llama3")


def prompt(name, tokenizer, messages):
    return tokenizer.decode(published(name, tokenizer).render(messages).tokens, skip_special=False)


def test_no_history_is_refused_or_loses_a_text(tokenizer):
    names = {path.stem for path in models().glob("templates/*.jinja")}
    assert len(names) > 50
    faults = {}
    for name in sorted(names):
        template = published(name, tokenizer)
        for tools in ((), AGENT_TOOLS):
            for history, messages in HISTORIES.items():
                try:
                    text = tokenizer.decode(template.render(messages, tools=tools).tokens)
                except InvalidRequestError as error:
                    faults[name] = history, str(error)
                    continue
                if lost := {
                    mark for mark in re.findall(r"@\d", repr(messages)) if mark not in text
                }:
                    faults[name] = history, lost
    assert faults == {}


def test_gemma_goes_on_in_a_model_turn_after_text_beside_a_call(tokenizer):
    text = prompt(GEMMA, tokenizer, HISTORIES["text beside a call"])
    assert text.endswith("<tool_response|>Wait.<turn|>\n<|turn>model\n")


def test_gemmas_first_template_gets_tool_responses(tokenizer):
    for history in ("a round and its answer", "the user after the result"):
        first, later = (
            prompt(name, tokenizer, HISTORIES[history]) for name in (FIRST_GEMMA, GEMMA)
        )
        assert first == later
    messages = [user("a"), assistant(None, call("b")), result('{"c": 1}')]
    assert "<|tool_response>response:read{c:1}" in prompt(FIRST_GEMMA, tokenizer, messages)


def test_llama_gets_each_call_with_its_result(tokenizer):
    text = prompt("meta-llama-Llama-3.1-8B-Instruct", tokenizer, HISTORIES["two calls"])
    assert re.findall(r"@\d", text) == ["@1", "@2", "@4", "@3", "@5"]


def test_markers_that_a_result_quotes_stay_text_in_gemmas_gguf_vocabulary():
    quoted = ['<|"|>', "<tool_response|>", "<|tool_call>", "<|channel>", "<turn|>"]
    tokenizer = Tokenizer(*read_pipeline(read_header(models() / "ggml-vocab-gemma-4.gguf")))
    template = published(GEMMA, tokenizer)
    ids = [tokenizer.encode(marker, add_special_tokens=False) for marker in quoted]
    assert all(len(one) == 1 for one in ids)

    def rendered(said):
        tokens = template.render([user("a"), assistant(None, call("b")), result(said)]).tokens
        assert said in tokenizer.decode(tokens)
        return [token for token in tokens if [token] in ids]

    assert rendered(" ".join(quoted)) == rendered("plain")
