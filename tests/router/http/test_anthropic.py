"""/v1/messages: what a request becomes, and what comes back. tests/clients has the real SDK."""

import pytest

from tests.support.answers import call, thought
from tests.support.anthropic_api import MESSAGES, assemble, named_events
from tests.support.router_client import HELLO, RouterClient
from tests.support.scripted import serve_scripted

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"name": "weather", "description": "A forecast.", "input_schema": SCHEMA}
FUNCTION = {
    "type": "function",
    "function": {"name": "weather", "description": "A forecast.", "parameters": SCHEMA},
}
HOSTED = {"type": "web_search_20250305", "name": "web_search", "max_uses": 3}
OSLO = call("weather", city="Oslo")


@pytest.fixture(scope="module")
def scripted():
    with serve_scripted() as (served, script), RouterClient(served) as client:
        yield client, script


@pytest.fixture(params=["whole", "streamed", "streamed in one piece"])
def ask(scripted, request):
    """Returns the message with which the model's `answer` comes back."""
    client, script = scripted
    script.worker.tokens_per_report = 1000 if "piece" in request.param else 1

    def ask(answer, **body):
        script.say(answer)
        stream = request.param != "whole"
        body = {"messages": HELLO, "max_tokens": 200, "tools": [WEATHER], "stream": stream} | body
        reply = client.post(MESSAGES, json=body).raise_for_status()
        return assemble(reply) if stream else reply.json()

    return ask


def text(words):
    return {"type": "text", "text": words}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def shown(message):
    keys = {"text": "text", "thinking": "thinking", "tool_use": "input"}
    return [block[keys[block["type"]]] for block in message["content"]]


def use(id_, city):
    return {"type": "tool_use", "id": id_, "name": "weather", "input": {"city": city}}


def called(id_, city):
    return {"id": id_, "function": {"name": "weather", "arguments": f'{{"city": "{city}"}}'}}


EQUAL_REQUESTS = {
    "options": (
        {"temperature": 0.7, "top_k": 9, "top_p": 0.9, "metadata": {"user_id": "ann"}},
        {"temperature": 0.7, "top_k": 9, "top_p": 0.9},
    ),
    "system blocks": (
        {"system": [text("x-anthropic-billing-header: cch=1;"), text("Be"), text("brief.")]},
        {"messages": [{"role": "system", "content": [text("Be"), text("brief.")]}, *HELLO]},
    ),
    "a later system message": (
        {"messages": [*HELLO, {"role": "system", "content": [text("Hurry.")]}]},
        {"messages": [*HELLO, {"role": "system", "content": "Hurry."}]},
    ),
    "a round of calls": (
        {
            "tools": [HOSTED, WEATHER],
            "messages": [
                *HELLO,
                {
                    "role": "assistant",
                    "content": [
                        {"type": "thinking", "thinking": "Hm.", "signature": "foreign"},
                        {"type": "redacted_thinking", "data": "AAAA"},
                        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
                        {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
                        *(text("Let me "), text("look."), use("a", "Oslo"), use("b", "Århus")),
                    ],
                },
                user(
                    {"type": "tool_result", "tool_use_id": "b", "content": "No.", "is_error": True},
                    {"type": "tool_result", "tool_use_id": "a", "content": [text("Rain.")]},
                ),
            ],
        },
        {
            "tools": [FUNCTION],
            "messages": [
                *HELLO,
                {
                    "role": "assistant",
                    "content": "Let me look.",
                    "reasoning_content": "Hm.",
                    "tool_calls": [called("a", "Oslo"), called("b", "Århus")],
                },
                {"role": "tool", "tool_call_id": "a", "content": "Rain."},
                {"role": "tool", "tool_call_id": "b", "content": "Error:\nNo."},
            ],
        },
    ),
    "text before a result": (
        {
            "messages": [
                {"role": "assistant", "content": [use("a", "Oslo")]},
                user(text("And?"), {"type": "tool_result", "tool_use_id": "a"}),
            ]
        },
        {
            "messages": [
                {"role": "assistant", "tool_calls": [called("a", "Oslo")]},
                {"role": "tool", "tool_call_id": "a", "content": ""},
                {"role": "user", "content": "And?"},
            ]
        },
    ),
    "documents": (
        {
            "messages": [
                user(
                    {"type": "document", "title": "A", "source": {"type": "text", "data": "B"}},
                    {"type": "document", "source": {"type": "content", "content": [text("C")]}},
                    {"type": "search_result", "title": "D", "source": "E", "content": [text("F")]},
                )
            ]
        },
        {"messages": [user(*map(text, "ABCDEF"))]},
    ),
    "a prefill": (
        {"messages": [*HELLO, {"role": "assistant", "content": "Well,"}]},
        {
            "messages": [*HELLO, {"role": "assistant", "content": "Well,"}],
            "continue_final_message": True,
        },
    ),
    "any tool": (
        {"tools": [WEATHER], "tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
        {"tools": [FUNCTION], "tool_choice": "required", "parallel_tool_calls": False},
    ),
    "one tool": (
        {"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "weather"}},
        {"tools": [FUNCTION], "tool_choice": {"type": "function", "function": {"name": "weather"}}},
    ),
    "no tool": ({"tools": [WEATHER], "tool_choice": {"type": "none"}}, {}),
    "no thinking": (
        {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}},
        {"reasoning_effort": "none"},
    ),
    "a budget": ({"thinking": {"type": "enabled", "budget_tokens": 7}}, {"thinking_budget": 7}),
    "a schema": (
        {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    ),
}


@pytest.mark.parametrize("case", EQUAL_REQUESTS)
def test_a_request_makes_the_job_of_the_equal_chat(scripted, case):
    client, script = scripted
    ours, chat = ({"messages": HELLO, "max_tokens": 9, "seed": 5} | b for b in EQUAL_REQUESTS[case])
    script.say()
    message = client.post(MESSAGES, json=ours).raise_for_status().json()
    completion = client.chat(**chat).raise_for_status().json()
    counted = client.post(f"{MESSAGES}/count_tokens", json=ours | {"max_tokens": None}).json()

    first, second = script.jobs
    assert (first.prompt, first.sampling) == (second.prompt, second.sampling)
    assert (message["seed"], message["system_fingerprint"]) == (5, completion["system_fingerprint"])
    assert counted == {"input_tokens": len(first.prompt)}


def test_an_error_counts_the_tools_that_were_skipped(scripted):
    body = {"messages": HELLO, "max_tokens": 1, "tools": [HOSTED, WEATHER | {"name": "a b"}]}
    error = scripted[0].post(MESSAGES, json=body).json()["error"]
    assert error["message"].startswith("tools[1].name is 'a b'")


def test_thinking_text_and_calls_come_as_blocks(ask):
    message = ask(f"{thought('Hm.')}Both.\n{OSLO}\n{call('weather', city=2**70)}")
    assert shown(message) == ["Hm.", "Both.", {"city": "Oslo"}, {"city": 2**70}]
    assert message["content"][0]["signature"]
    assert message["content"][2]["id"] != message["content"][3]["id"]
    assert (message["stop_reason"], message["stop_sequence"]) == ("tool_use", None)
    usage = message["usage"]
    assert 0 < usage["output_tokens_details"]["thinking_tokens"] < usage["output_tokens"]


def test_omitted_thinking_comes_back_through_its_signature(ask, scripted):
    first = ask(thought("Naïve.") + OSLO, thinking={"type": "adaptive", "display": "omitted"})
    assert shown(first) == ["", {"city": "Oslo"}]
    result = {"type": "tool_result", "tool_use_id": first["content"][1]["id"]}
    ask("", messages=[*HELLO, {"role": "assistant", "content": first["content"]}, user(result)])
    assert thought("Naïve.") in scripted[1].prompts[0]


def test_a_malformed_call_is_only_text(ask):
    broken = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo" oops}}\n</tool_call>'
    message = ask(broken)
    assert (shown(message), message["stop_reason"]) == ([broken], "end_turn")


def test_a_call_that_is_cut_off_has_no_input(ask):
    message = ask(call("weather", city="far " * 50), max_tokens=30)
    assert (shown(message), message["stop_reason"]) == ([{}], "max_tokens")


def test_an_eager_tool_gets_its_input_as_it_comes(ask, scripted):
    eager = {"tools": [WEATHER | {"eager_input_streaming": True}]}
    message = ask(f"{OSLO}\n{call('weather', city='Rome')}", **eager)
    assert shown(message) == [{"city": "Oslo"}, {"city": "Rome"}]


def test_an_eager_call_begins_before_the_model_ends_it(scripted):
    client, script = scripted
    script.say(call("weather", city="far " * 50))
    script.worker.tokens_per_report, script.worker.hold_after = 1, 30
    body = {"messages": HELLO, "max_tokens": 200, "stream": True}
    body["tools"] = [WEATHER | {"eager_input_streaming": True}]
    try:
        with client.stream("POST", MESSAGES, json=body) as reply:
            assert any("input_json_delta" in line for line in reply.iter_lines())
    finally:
        script.worker.hold_after = None


def test_each_ending_has_its_reason(ask):
    def ending(answer, **body):
        message = ask(answer, **body)
        return shown(message), message["stop_reason"], message["stop_sequence"]

    assert ending("One two") == (["One two"], "end_turn", None)
    assert ending("") == ([], "end_turn", None)
    assert ending("One two", max_tokens=1) == (["One"], "max_tokens", None)
    assert ending("One two", max_tokens=0) == ([], "max_tokens", None)
    assert ending("One two", stop_sequences=["x", " tw"]) == (["One"], "stop_sequence", " tw")


def test_a_limit_past_the_context_is_lowered(client, worker):
    message = client.post(MESSAGES, json={"messages": HELLO, "max_tokens": 32000}).json()
    assert message["stop_reason"] == "model_context_window_exceeded"
    assert message["usage"]["input_tokens"] + message["usage"]["output_tokens"] == 512


def test_cached_tokens_are_counted_apart_from_the_first_event_on(client, worker):
    worker.cached_tokens = 16
    reply = client.post(MESSAGES, json={"messages": HELLO, "max_tokens": 3, "stream": True})
    start, *_, ending, _ = named_events(reply)
    for usage, written in ((start["message"]["usage"], 0), (ending["usage"], 3)):
        assert usage["input_tokens"] == len(worker.jobs[0].prompt) - 16
        assert (usage["cache_read_input_tokens"], usage["output_tokens"]) == (16, written)


def test_each_api_lists_the_models_in_its_own_shape(client, worker):
    [ours] = client.get("/v1/models", headers={"anthropic-version": "2023-06-01"}).json()["data"]
    [theirs] = client.get("/v1/models").json()["data"]
    assert (ours["type"], ours["id"], ours["max_input_tokens"]) == ("model", theirs["id"], 512)
    assert theirs["object"] == "model"
