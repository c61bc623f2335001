"""Models that were trained to call tools and to reason do both through instep, at Q4_K_M."""

import json
from datetime import date
from unittest.mock import patch

import pytest

import instep
from instep_router.prompts.chat import jinja
from tests.support import llama_cpp

pytestmark = [pytest.mark.peers, pytest.mark.timeout(1200)]

GRANITE, SMOLLM3 = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"
WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}
TOOLS = {"tools": [{"type": "function", "function": WEATHER}], "reasoning_effort": "none"}
IN_OSLO = [{"role": "user", "content": "What is the current weather in Oslo?"}]
SUM = [{"role": "user", "content": "What is 17 + 25? Answer with the number alone."}]

reasoning_model = pytest.mark.parametrize("llm", [SMOLLM3], indirect=True)
both_models = pytest.mark.parametrize("llm", [SMOLLM3, GRANITE], indirect=True)


@pytest.fixture(scope="module")
def llm(request):
    path = llama_cpp.quantized(request.param, "Q4_K_M")
    # Both templates write today's date, which would change the answers from day to day.
    one_day = patch.object(jinja, "_strftime_now", date(2025, 7, 8).strftime)
    with one_day, instep.LLM(str(path), threads=1, cache_tokens=4096) as llm:
        yield llm


def ask(llm, messages, max_tokens=64, **options):
    reply = llm.chat(messages, temperature=0, max_tokens=max_tokens, **options)
    print(reply.choices[0].message, reply.usage)
    return reply.choices[0], reply.usage


def only_call(choice):
    assert choice.finish_reason == "tool_calls"
    [call] = choice.tool_calls
    return call.name, json.loads(call.arguments)


@both_models
def test_a_model_chooses_a_tool_and_answers_from_its_result(llm):
    choice, first = ask(llm, IN_OSLO, **TOOLS)
    assert only_call(choice) == ("get_weather", {"city": "Oslo"})

    result = {
        "role": "tool",
        "tool_call_id": choice.tool_calls[0].id,
        "content": '{"city": "Oslo", "celsius": 17, "sky": "sunny"}',
    }
    answer, second = ask(llm, [*IN_OSLO, choice.message, result], **TOOLS)
    assert "17" in answer.text and not answer.tool_calls
    assert second.cached_tokens >= first.prompt_tokens


@both_models
@pytest.mark.parametrize(
    "forced",
    ["required", {"type": "function", "function": {"name": "get_weather"}}],
    ids=["required", "named"],
)
def test_a_call_can_be_forced(llm, forced):
    chat = [{"role": "user", "content": "Say hello to my friend in Lima."}]
    choice, _ = ask(llm, chat, tool_choice=forced, parallel_tool_calls=False, **TOOLS)
    assert only_call(choice) == ("get_weather", {"city": "Lima"})


@reasoning_model
def test_reasoning_comes_apart_from_the_answer(llm):
    choice, usage = ask(llm, SUM, max_tokens=512)
    assert choice.finish_reason == "stop"
    assert "42" in choice.reasoning_content and "42" in choice.text
    assert "think>" not in choice.reasoning_content + choice.text
    assert 0 < usage.reasoning_tokens < usage.completion_tokens


@reasoning_model
@pytest.mark.parametrize("budget", [0, 1, 12, 30])
def test_a_budget_ends_reasoning_alike_in_a_stream(llm, budget):
    options = {"max_tokens": 96, "thinking_budget": budget}
    choice, usage = ask(llm, SUM, **options)
    assert usage.reasoning_tokens == budget
    assert "42" in choice.text and "think>" not in choice.text

    chunks = llm.stream_chat(SUM, temperature=0, **options)
    pieces = [piece for chunk in chunks for piece in chunk.choices]
    assert "".join(piece.reasoning_content or "" for piece in pieces) == (
        choice.reasoning_content or ""
    )
    assert "".join(piece.text for piece in pieces) == choice.text


@reasoning_model
@pytest.mark.parametrize(
    "off",
    [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}],
    ids=["effort", "template"],
)
def test_reasoning_can_be_turned_off(llm, off):
    choice, usage = ask(llm, SUM, **off)
    assert not choice.reasoning_content and not usage.reasoning_tokens
    assert "42" in choice.text and "think>" not in choice.text


@reasoning_model
def test_a_forced_call_follows_reasoning(llm):
    options = {"tool_choice": "required", "parallel_tool_calls": False, "thinking_budget": 12}
    choice, usage = ask(llm, IN_OSLO, tools=TOOLS["tools"], **options)
    assert choice.reasoning_content and usage.reasoning_tokens == 12
    assert only_call(choice) == ("get_weather", {"city": "Oslo"})
