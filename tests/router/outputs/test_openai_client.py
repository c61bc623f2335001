"""Tools and structured output through the real `openai` client."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pytest
from pydantic import BaseModel, Field

from instep_core.checkpoint.model_files import resolve_model
from instep_core.tokenization.tokenizer import load_tokenizer
from instep_router.types.messages import Tool, template_tool
from tests.support.fake_worker import END_TOKEN, MODEL, FakeWorker, serve
from tests.support.local import serve_local
from tests.support.models import save_random_model
from tests.support.router_client import HELLO, RouterClient
from tests.support.tool_templates import TEMPLATES, TOOLS

OFFERED = list(map(template_tool, TOOLS))
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


class Trip(BaseModel):
    days: int = Field(ge=1, le=9)
    by: Literal["train", "ferry"]
    city: str = Field(max_length=6)


TRIP = template_tool(Tool("trip", "Books a trip.", Trip.model_json_schema()))
TRIP["function"]["parameters"]["additionalProperties"] = False


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """It opens the reasoning block in the prompt, and allows one leading system message."""
    path = tmp_path_factory.mktemp("template") / "xml.jinja"
    path.write_text(TEMPLATES["xml"])
    return str(path)


@pytest.fixture(scope="module")
def words():
    return load_tokenizer(resolve_model(MODEL))


@pytest.fixture(scope="module")
def scripted(template):
    worker = FakeWorker(max_context=4096)
    with serve(worker, chat_template=template) as served, RouterClient(served) as client:
        yield worker, client.openai


@pytest.fixture(scope="module")
def real(template, tmp_path_factory):
    model = save_random_model(tmp_path_factory.mktemp("model"))
    engine = {"draft": "ngram", "draft_tokens": 4}
    with (
        serve_local(
            model, engine=engine, chat_template=template, served_model_name=MODEL
        ) as served,
        RouterClient(served) as client,
    ):
        yield client.openai


def streamed_and_whole(client, messages=HELLO, **options):
    """The reply's parts, which must not depend on how it was fetched."""
    request = {"model": MODEL, "messages": messages, "seed": 1, **options}
    content, reasoning, calls, finish = "", "", [], None
    for chunk in client.chat.completions.create(stream=True, **request):
        (choice,) = chunk.choices
        content += choice.delta.content or ""
        reasoning += getattr(choice.delta, "reasoning_content", "")
        finish = choice.finish_reason
        for call in choice.delta.tool_calls or ():
            if call.id:
                calls.append([call.function.name, ""])
            calls[call.index][1] += call.function.arguments

    (whole,) = client.chat.completions.create(**request).choices
    message = whole.message
    assert (content, reasoning, calls, finish) == (
        message.content or "",
        getattr(message, "reasoning_content", None) or "",
        [[call.function.name, call.function.arguments] for call in message.tool_calls or ()],
        whole.finish_reason,
    )
    return content, reasoning, calls, finish


def test_a_round_of_parallel_calls(scripted, words):
    worker, client = scripted
    answer = (
        "I need both.\n</think>\n\nOne moment.\n\n<tool_call>\n<function=weather>\n"
        "<parameter=city>\nTromsø\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>\n"
        "</tool_call>\n<tool_call>\n<function=clock>\n</function>\n</tool_call>"
    )
    worker.script = [*words.encode(answer), END_TOKEN]
    calls = [["weather", '{"city": "Tromsø", "days": 2}'], ["clock", "{}"]]
    expected = ("One moment.", "I need both.", calls, "tool_calls")
    assert streamed_and_whole(client, tools=OFFERED) == expected

    with client.chat.completions.stream(model=MODEL, messages=HELLO, tools=OFFERED) as stream:
        message = stream.get_final_completion().choices[0].message
    assert len({call.id for call in message.tool_calls}) == 2
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": f"from {call.function.name}"}
        for call in message.tool_calls
    ]
    client.chat.completions.create(model=MODEL, messages=[*HELLO, message, *results], tools=OFFERED)
    prompt = words.decode(worker.jobs[-1].prompt)
    assert answer[answer.index("<tool_call>") :] in prompt
    assert prompt.index("from weather") < prompt.index("from clock")


def test_a_marker_is_text_when_no_tools_are_offered(scripted, words):
    worker, client = scripted
    answer = "<tool_call>\n<function=clock>\n</function>\n</tool_call>"
    worker.script = [*words.encode(answer), END_TOKEN]
    assert streamed_and_whole(client, extra_body=NO_THINKING) == (answer, "", [], "stop")


def test_every_instruction_reaches_a_template_that_allows_one_system_message(scripted, words):
    worker, client = scripted
    roles = ["system", "developer", "user", "system", "user"]
    messages = [{"role": role, "content": f"({index})"} for index, role in enumerate(roles)]
    client.chat.completions.create(model=MODEL, messages=messages, max_tokens=1)
    assert re.findall(r"\((\d)\)", words.decode(worker.jobs[-1].prompt)) == list("01234")


def test_a_template_without_tools_gets_them_in_its_prompt_and_a_grammar(words):
    worker = FakeWorker(max_context=4096)
    with serve(worker) as served, RouterClient(served) as client:
        create = client.openai.chat.completions.create
        create(model=MODEL, messages=HELLO, tools=OFFERED, max_tokens=1)
    assert "The forecast for a city." in words.decode(worker.jobs[-1].prompt)
    assert "weather" in worker.jobs[-1].sampling.grammar


def test_a_forced_call_is_valid_and_a_cut_one_finishes_with_length(real):
    forced = {
        "tools": [*OFFERED, TRIP],
        "tool_choice": {"type": "function", "function": {"name": "trip"}},
        "extra_body": NO_THINKING,
    }
    content, _, [[name, arguments]], finish = streamed_and_whole(real, max_tokens=200, **forced)
    assert (content, name, finish) == ("", "trip", "tool_calls")
    Trip.model_validate_json(arguments)

    content, _, [[name, cut]], finish = streamed_and_whole(real, max_tokens=28, **forced)
    assert (content, name, finish) == ("", "trip", "length")
    assert '": ' in cut and cut != arguments and arguments.startswith(cut)


def test_parse_returns_the_model_class_and_a_tools_arguments(real):
    request = {"model": MODEL, "messages": HELLO, "seed": 3, "extra_body": NO_THINKING}
    message = real.chat.completions.parse(response_format=Trip, **request).choices[0].message
    assert isinstance(message.parsed, Trip)

    tools = [openai.pydantic_function_tool(Trip)]
    reply = real.chat.completions.parse(
        tools=tools, tool_choice="required", parallel_tool_calls=False, **request
    )
    (call,) = reply.choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Trip)


def test_concurrent_schemas_with_a_drafter_are_all_valid(real):
    number = {"type": "integer", "minimum": 0, "maximum": 999}
    schema = {"type": "array", "items": number, "minItems": 3, "maxItems": 3}

    def ask(seed):
        reply = real.chat.completions.create(
            model=MODEL,
            messages=[{"role": "user", "content": "[1, 2, 3, 4, 5] [no, 6]"}],
            response_format={"type": "json_schema", "json_schema": {"name": "n", "schema": schema}},
            seed=seed,
            extra_body=NO_THINKING,
        )
        return reply.choices[0].message.content

    with ThreadPoolExecutor(16) as threads:
        answers = list(threads.map(ask, range(16)))
    for answer in answers:
        jsonschema.validate(json.loads(answer), schema)
    assert len(set(answers)) > 8 and answers[5] == ask(5)


@pytest.mark.parametrize(
    ("body", "pattern"),
    [
        ({"structured_outputs": {"regex": r"\d{3}-[a-c]"}}, "[0-9]{3}-[a-c]"),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        ({"structured_outputs": {"grammar": 'start: "a" ("b" | "c")'}}, "ab|ac"),
        ({"grammar": 'root ::= "a" [bc]'}, "ab|ac"),
    ],
)
def test_completions_follow_each_kind_of_structure(real, body, pattern):
    (choice,) = real.post("/completions", cast_to=object, body={"prompt": "<think>", **body})[
        "choices"
    ]
    assert re.fullmatch(pattern, choice["text"]) and choice["finish_reason"] == "stop"


def test_an_invalid_schema_is_refused_before_a_stream_opens(real):
    wanted = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "integr"}}}
    with pytest.raises(openai.BadRequestError, match="integr") as caught:
        real.chat.completions.create(
            model=MODEL, messages=HELLO, response_format=wanted, stream=True
        )
    assert caught.value.param == "response_format.json_schema.schema"


def test_strict_reaches_the_grammar(scripted):
    worker, client = scripted
    for strict in (True, False):
        tool = {"type": "function", "function": TRIP["function"] | {"strict": strict}}
        client.chat.completions.create(model=MODEL, messages=HELLO, tools=[tool], max_tokens=1)
        assert ("ferry" in (worker.jobs[-1].sampling.grammar or "")) == strict
