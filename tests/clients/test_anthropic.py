"""Anthropic's own SDK."""

import anthropic
import openai
import pytest
from pydantic import BaseModel

from tests.support.answers import call, result, thought

ASK = [{"role": "user", "content": "What is the weather in Oslo?"}]


def connect(server):
    # Strictly: every reply must fit the SDK's own types.
    return anthropic.Anthropic(
        base_url=server.url, api_key="unused", _strict_response_validation=True
    )


@pytest.mark.parametrize("stream", [False, True])
def test_the_tool_runner_completes_a_loop(scripted, stream):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """The forecast for a city."""
        return f"Rain in {city}."

    scripted.say(thought("I must look.") + call("weather", city="Oslo"), "It rains.")
    runner = connect(scripted).beta.messages.tool_runner(
        model=scripted.model, max_tokens=1024, messages=ASK, tools=[weather], stream=stream
    )
    last = runner.until_done()

    assert ([block.text for block in last.content], last.stop_reason) == (["It rains."], "end_turn")
    assert thought("I must look.") in scripted.prompts[1]
    assert result("Rain in Oslo.") in scripted.prompts[1]


def test_a_stream_equals_the_whole_message_and_the_equal_chat(real):
    client = connect(real)
    asked = {"model": real.model, "messages": ASK, "max_tokens": 12}
    extra = {"extra_body": {"seed": 7, "temperature": 1.0}}
    whole = client.messages.create(**asked, **extra)
    with client.messages.stream(**asked, **extra) as stream:
        pieces, streamed = list(stream.text_stream), stream.get_final_message()
    chats = openai.OpenAI(base_url=f"{real.url}/v1", api_key="unused").chat.completions
    chat = chats.create(**asked, **extra)

    assert "".join(pieces) == whole.content[0].text == chat.choices[0].message.content
    assert (whole.seed, whole.system_fingerprint) == (7, chat.system_fingerprint)
    assert streamed.usage.input_tokens == 1  # The rest was in the cache.
    counted = client.messages.count_tokens(model=real.model, messages=ASK)
    assert counted.input_tokens == 1 + streamed.usage.cache_read_input_tokens


def test_output_is_parsed_into_a_class(real):
    class Answer(BaseModel):
        raining: bool

    message = connect(real).messages.parse(
        model=real.model, max_tokens=64, messages=ASK, output_format=Answer
    )
    assert isinstance(message.parsed_output, Answer)


def test_a_prefill_is_continued(real):
    messages = [
        {"role": "user", "content": "What is the capital of France?"},
        {"role": "assistant", "content": "The capital of France is"},
    ]
    message = connect(real).messages.create(
        model=real.model, max_tokens=1, messages=messages, extra_body={"temperature": 0}
    )
    assert message.content[0].text == " Paris"


def test_models_are_listed(scripted):
    client = connect(scripted)
    assert [model.id for model in client.models.list()] == [scripted.model]
    assert client.models.retrieve(scripted.model).max_input_tokens == 65536


def test_errors_become_the_exceptions_of_the_sdk(scripted):
    create = connect(scripted).messages.create
    with pytest.raises(anthropic.NotFoundError) as caught:
        create(model="other", max_tokens=1, messages=ASK)
    assert caught.value.request_id
    with pytest.raises(anthropic.BadRequestError, match="stop_sequences"):
        create(model=scripted.model, max_tokens=1, messages=ASK, stop_sequences=[""])
