"""A request to /v1/responses makes the job of the equal chat, or an error that names its field."""

import pytest

from tests.support.answers import call, result, thought
from tests.support.responses import RESPONSES, WEATHER, refused

CLOCK = {"type": "function", "name": "clock"}
CHAT_TOOLS = [
    {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}
    for tool in (WEATHER, CLOCK)
]
ASKED = {"role": "user", "content": "Hello"}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}


def assert_same_job(script, client, response, chat):
    client.respond(seed=3, **response)
    assert client.chat(seed=3, **chat).status_code == 200
    one, other = script.jobs
    assert (one.prompt, one.sampling) == (other.prompt, other.sampling)


def test_items_make_the_prompt_of_the_equal_messages(script, client):
    def called(id_):
        return {"type": "function_call", "call_id": id_, "name": "clock", "arguments": "{}"}

    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "No lists."}]},
        ASKED,
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Twice."}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait.", "parsed": 1}]},
        called("a"),
        called("b"),
        {"type": "function_call_output", "call_id": "a", "output": "noon"},
        {"type": "function_call_output", "call_id": "b", "output": [{"type": "text", "text": "1"}]},
    ]
    calls = [{"id": id_, "function": {"name": "clock", "arguments": "{}"}} for id_ in "ab"]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": "No lists."},
        ASKED,
        {"role": "assistant", "content": "Wait.", "reasoning": "Twice.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "noon"},
        {"role": "tool", "tool_call_id": "b", "content": "1"},
    ]
    response = {"input": items, "instructions": "Be brief."}
    response["tools"] = [WEATHER, {"type": "web_search"}, CLOCK]
    assert_same_job(script, client, response, {"messages": messages, "tools": CHAT_TOOLS})
    assert thought("Twice.") in script.prompts[0]
    counted = client.openai.responses.input_tokens.count(**response)
    assert counted.input_tokens == len(script.jobs[0].prompt)


def allowed(mode):
    only = {"mode": mode, "tools": [{"type": "function", "function": {"name": "clock"}}]}
    return (
        {"tool_choice": {"type": "allowed_tools", "mode": mode, "tools": [CLOCK]}},
        {"tool_choice": {"type": "allowed_tools", "allowed_tools": only}},
    )


@pytest.mark.parametrize(
    ("response", "chat"),
    [
        ({"tool_choice": "none"},) * 2,
        ({"tool_choice": "required", "parallel_tool_calls": False},) * 2,
        ({"tool_choice": CLOCK}, {"tool_choice": CHAT_TOOLS[1]}),
        allowed("auto"),
        allowed("required"),
        ({"reasoning": {"effort": "none", "summary": "auto"}}, {"reasoning_effort": "none"}),
        ({"max_output_tokens": 9, "top_k": 5}, {"max_tokens": 9, "top_k": 5}),
        ({"include": ["message.output_text.logprobs"]}, {"logprobs": True}),
        (
            {"text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        ),
    ],
)
def test_options_make_the_job_of_the_equal_chat(script, client, response, chat):
    tools = {"tools": [WEATHER, CLOCK]}
    assert_same_job(script, client, response | tools, chat | {"tools": CHAT_TOOLS})


@pytest.mark.parametrize("kept", ["content", "encrypted_content"])
def test_output_comes_back_as_the_model_wrote_it_with_nothing_stored(script, client, kept):
    tools = [{"type": "namespace", "name": "mcp__fs", "tools": [{"type": "custom", "name": "run"}]}]
    tools[0]["description"] = "Files."
    answer = thought("List it.") + call("mcp__fs__run", input="ls 'å'\n")
    script.say(answer)
    options = {"tools": tools, "store": False, "include": ["reasoning.encrypted_content"]}
    first = client.respond(**options)
    reasoning, called = first["output"]
    reasoning = {"type": "reasoning", "summary": [], kept: reasoning[kept]}
    done = {"type": "custom_tool_call_output", "call_id": called["call_id"], "output": "a.txt"}
    client.respond([ASKED, reasoning, called, done], **options)

    before, after = script.prompts
    assert after.startswith(f"{before}{answer}<|im_end|>\n{result('a.txt')}")
    assert client.get(f"{RESPONSES}/{first['id']}").status_code == 404


def test_tools_in_the_input_join_the_others_and_are_stored(script, client):
    added = {"type": "additional_tools", "role": "developer", "tools": [WEATHER, CLOCK]}
    first = client.respond([added, ASKED], tools=[CLOCK | {"description": "Replaced."}])
    client.respond(tools=[WEATHER, CLOCK])
    client.respond(previous_response_id=first["id"])
    assert script.prompts[0] == script.prompts[1]
    assert script.prompts[2].startswith(script.prompts[0])


def test_truncation_drops_the_oldest_turns_and_keeps_instructions(script, client):
    long = {"role": "user", "content": "word " * 66_000}
    items = [long, {"role": "assistant", "content": "Noted."}, ASKED]
    reply = client.ask(items, instructions="Be brief.")
    refused(reply, 400, "input")
    assert reply.json()["error"]["code"] == "context_length_exceeded"
    client.respond(items, instructions="Be brief.", truncation="auto")
    client.respond([ASKED], instructions="Be brief.")
    assert script.prompts[0] == script.prompts[1]
    refused(client.ask([long], truncation="auto"), 400, "input")


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def custom(**form):
    return [{"type": "custom", "name": "a", "format": {"type": "grammar", **form}}]


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"input": None}, "input"),
        ({"input": 4}, "input"),
        ({"input": [4]}, "input[0]"),
        ({"input": [ASKED, {"type": "compaction"}]}, "input[1].type"),
        ({"input": [{"role": "tool", "content": "a"}]}, "input[0].role"),
        ({"input": [{"type": "function_call", "name": "a"}]}, "input[0].call_id"),
        ({"input": user({"type": "input_file"})}, "input[0].content[0].type"),
        ({"input": user({"type": "input_image", "file_id": "f"})}, "input[0].content[0].image_url"),
        ({"input": [ASKED] * 20_000}, "input"),
        ({"tools": [{"type": "fucntion"}]}, "tools[0].type"),
        ({"tools": [{"type": "web_search"}, CLOCK | {"name": "a b"}]}, "tools[1].name"),
        ({"tools": [{"type": "namespace", "name": "n", "tools": [{}]}]}, "tools[0].tools[0].type"),
        ({"tools": custom(syntax="lark")}, "tools[0].format"),
        ({"tools": custom(syntax="regex", definition="(")}, "tools"),
        ({"tools": [CLOCK], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tools": [CLOCK], "tool_choice": WEATHER}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}},
            "text.format.schema",
        ),
        ({"max_output_tokens": -5}, "max_output_tokens"),
        ({"max_tokens": 5}, "max_tokens"),
        ({"top_logprobs": 99}, "top_logprobs"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"n": 2}, "n"),
    ],
)
def test_bad_input_is_refused_by_its_own_name(script, client, body, param):
    assert refused(client.ask(**body), 400, param).startswith(param)
    assert not script.jobs


def test_half_a_character_is_refused_or_repeated_but_never_crashes(script, client):
    text = b'{"instructions": "a", "input": [{"role": "user", "content": "\\ud83d"}]}'
    refused(client.post(RESPONSES, content=text), 400, "input[0].content")
    odd = b'{"input": "a", "metadata": {"a": "\\ud83d", "b": 100000000000000000000}}'
    assert client.post(RESPONSES, content=odd).json()["metadata"] == {"a": "\ud83d", "b": 10**20}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"input": {"role": "user"}}, "expected a string or an array of items"),
        ({"input": [{"role": "user", "content": 5}]}, "input[0].content is 5; expected a string"),
        (
            {"input": [{"type": "function_call_output", "call_id": "a", "output": {}}]},
            "input[0].output is {}; expected a string",
        ),
        ({"messages": []}, "messages is called input here"),
        ({"reasoning_effort": "low"}, "is called reasoning.effort here"),
    ],
)
def test_an_error_says_what_this_api_takes(client, fields, words):
    refusal = client.post("/v1/responses", json={"input": "Hi", **fields})
    assert (refusal.status_code, words in refusal.json()["error"]["message"]) == (400, True)
