"""Tools, reasoning and structures mean the same on both frontends, streamed or whole."""

import json

import pytest
from google.rpc.error_details_pb2 import BadRequest
from grpc_status import rpc_status

from instep_proto.v1 import generation_pb2
from instep_proto.v1 import inference_pb2 as pb
from tests.support.fake_worker import END_TOKEN, serve
from tests.support.router_client import RouterClient

TEMPLATE = """\
{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}{{ mood }}
{% for message in messages %}<|im_start|>{{ message.role }} {{ message.tool_call_id }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{ message.content }}{% for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>{% endfor %}<|im_start|>assistant
"""
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"minimum": 1}}}
HTTP_TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
TOOLS = [{"name": "weather", "parameters": json.dumps(SCHEMA)}]
HELLO = [{"role": "user", "content": "Hello"}]
ARGUMENTS = ['{"city": "Oslo", "days": 2}', '{"city": "Lima"}']
ANSWER = "<think>Two places.</think>" + "".join(
    f'<tool_call>\n{{"name": "weather", "arguments": {text}}}\n</tool_call>' for text in ARGUMENTS
)


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "chat.jinja"
    path.write_text(TEMPLATE)
    with serve(chat_template=str(path)) as served:
        yield served


@pytest.fixture
def calling(frontend):
    frontend.worker.script = (*frontend.served.server.router.tokenizer.encode(ANSWER), END_TOKEN)
    frontend.worker.step_seconds = 0.002
    return frontend


def test_the_openai_client_reads_calls_and_sends_them_back(calling):
    asked = {"model": "", "messages": HELLO, "tools": HTTP_TOOLS}
    with RouterClient(calling.served) as client:
        chat = client.openai.chat.completions
        whole = chat.create(**asked).choices[0]
        with chat.stream(**asked) as stream:
            pieces = [e for e in stream if e.type == "tool_calls.function.arguments.delta"]
            streamed = stream.get_final_completion().choices[0]

        assert len(pieces) > 2
        assert whole.message.content is None
        for choice in (whole, streamed):
            message = choice.message
            assert (choice.finish_reason, message.reasoning_content) == (
                "tool_calls",
                "Two places.",
            )
            assert [call.function.arguments for call in message.tool_calls] == ARGUMENTS
            assert len({call.id for call in message.tool_calls}) == 2
            result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": None}
            for sent in (message, message.model_dump()):
                chat.create(**asked | {"messages": [*HELLO, sent, result]}, max_tokens=1)
                prompt = calling.served.server.router.tokenizer.decode(
                    calling.worker.jobs[-1].prompt
                )
                assert all(text in prompt for text in (*ARGUMENTS, "Two", result["tool_call_id"]))


def test_grpc_gives_calls_whole_and_in_pieces(calling):
    calling.worker.drafts_per_report = (2, 1)
    reply = calling.stub.Chat(pb.ChatRequest(messages=HELLO, tools=TOOLS))
    stream = calling.stub.StreamChat(pb.StreamChatRequest(messages=HELLO, tools=TOOLS))
    pieces = [choice for message in stream for choice in message.choices]

    for choices in (reply.choices, pieces):
        calls = [call for choice in choices for call in choice.tool_calls]
        assert ["".join(c.arguments for c in calls if c.index == i) for i in (0, 1)] == ARGUMENTS
        assert [call.name for call in calls if call.id] == ["weather"] * 2
        assert "".join(choice.reasoning_content for choice in choices) == "Two places."
        assert "".join(choice.text for choice in choices) == ""
        assert choices[-1].finish_reason == generation_pb2.FINISH_REASON_TOOL_CALLS
    usage = reply.usage
    assert usage.accepted_prediction_tokens == 2 * usage.completion_tokens
    assert usage.rejected_prediction_tokens == usage.completion_tokens

    one = calling.stub.Chat(pb.ChatRequest(messages=HELLO, tools=TOOLS, parallel_tool_calls=False))
    assert [call.arguments for call in one.choices[0].tool_calls] == ARGUMENTS[:1]


@pytest.mark.parametrize("strict", [True, False])
def test_strict_reaches_the_grammar(calling, strict):
    calling.stub.Chat(pb.ChatRequest(messages=HELLO, tools=[TOOLS[0] | {"strict": strict}]))
    assert ("days" in (calling.worker.jobs[-1].sampling.grammar or "")) == strict


def structured(**structure):
    return {"options": {"structure": structure}}


@pytest.mark.parametrize(
    ("http", "grpc"),
    [
        ({"tools": HTTP_TOOLS}, {"tools": TOOLS}),
        (
            {"tools": HTTP_TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
            {
                "tools": TOOLS,
                "tool_choice": {"mode": "TOOL_MODE_REQUIRED"},
                "parallel_tool_calls": False,
            },
        ),
        (
            {"tools": HTTP_TOOLS, "tool_choice": HTTP_TOOLS[0]},
            {"tools": TOOLS, "tool_choice": {"name": "weather"}},
        ),
        ({"chat_template_kwargs": {"mood": 1}}, {"chat_template_kwargs": '{"mood": 1}'}),
        ({"response_format": {"type": "json_object"}}, structured(json_object=True)),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
            structured(json_schema=json.dumps(SCHEMA)),
        ),
        ({"structured_outputs": {"json": SCHEMA}}, structured(json_schema=json.dumps(SCHEMA))),
        ({"structured_outputs": {"regex": "a+"}}, structured(regex="a+")),
        ({"structured_outputs": {"choice": ["a", "b"]}}, structured(choice={"values": ["a", "b"]})),
        ({"grammar": 'root ::= "a"'}, structured(grammar='root ::= "a"')),
        (
            {
                "messages": [
                    {
                        "role": "assistant",
                        "reasoning": "Hm",
                        "tool_calls": [{"function": {"name": "weather", "arguments": {"a": 1}}}],
                    },
                    {"role": "tool", "tool_call_id": "c1", "content": "Rain"},
                ]
            },
            {
                "messages": [
                    {
                        "role": "assistant",
                        "reasoning_content": "Hm",
                        "tool_calls": [{"name": "weather", "arguments": '{"a": 1}'}],
                    },
                    {"role": "tool", "tool_call_id": "c1", "parts": [{"text": "Rain"}]},
                ]
            },
        ),
    ],
)
def test_both_frontends_send_the_same_job(frontend, http, grpc):
    for change in ({}, http):
        frontend.post("/v1/chat/completions", {"messages": HELLO, "max_tokens": 1} | change)
    request = pb.ChatRequest(**{"messages": HELLO} | grpc)
    request.options.max_tokens = 1
    frontend.stub.Chat(request)

    plain, by_http, by_grpc = ((job.prompt, job.sampling.grammar) for job in frontend.worker.jobs)
    assert by_http == by_grpc != plain


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"tools": [{"name": "a b"}]}, "tools[0].name"),
        ({"tools": [{"name": "a", "parameters": "[" * 9999}]}, "tools[0].parameters"),
        ({"tools": [{}] * 513}, "tools"),
        ({"tools": TOOLS, "tool_choice": {"name": "other"}}, "tool_choice"),
        ({"tool_choice": {"mode": 9}}, "tool_choice.mode"),
        ({"chat_template_kwargs": "[]"}, "chat_template_kwargs"),
        (structured(regex="("), "options.structure.regex"),
        (structured(json_schema="{"), "options.structure.json_schema"),
        (structured(), "options.structure"),
    ],
)
def test_grpc_refusals_name_the_field(frontend, change, field):
    call = frontend.stub.Chat.future(pb.ChatRequest(messages=HELLO, **change))
    violations = BadRequest()
    assert any(detail.Unpack(violations) for detail in rpc_status.from_call(call).details)
    assert violations.field_violations[0].field == field
    assert frontend.worker.jobs == []


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"tool_choice": "any"}, "tool_choice"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"response_format": {"type": "json_object"}, "grammar": "a"}, "grammar"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs.choice"),
        ({"structured_outputs": {"json": {"type": "nothing"}}}, "structured_outputs.json"),
    ],
)
def test_http_refusals_name_the_field(frontend, change, field):
    with RouterClient(frontend.served) as client:
        reply = client.chat(**change)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)
