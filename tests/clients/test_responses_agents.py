"""Libraries that speak the Responses API complete a loop of call, result and answer."""

import asyncio

import agents
import openai
import pydantic_ai
import pytest
from pydantic import BaseModel

from tests.support.answers import call, result, thought

CALLED = thought("I need the forecast.") + call("weather", city="Oslo")


def weather(city: str) -> str:
    """Gives the forecast for a city."""
    return f"Rain in {city}"


@pytest.fixture(scope="module")
def loop():
    """One for all tests, since the libraries keep their connections."""
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture
def model(scripted, monkeypatch):
    """The libraries find the server as a user would have them: by the environment."""
    monkeypatch.setenv("OPENAI_BASE_URL", f"{scripted.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    scripted.say(CALLED, "Take an umbrella.")
    yield scripted.model
    # The second prompt is the first, all that the model said, and the result.
    first, second = scripted.prompts
    assert second.startswith(f"{first}{CALLED}<|im_end|>\n{result('Rain in Oslo')}")


@pytest.mark.parametrize("way", ["whole", "streamed", "stored"])
def test_the_agents_sdk(model, loop, way):
    # It takes what stands before a name's first slash for the provider.
    tools = [agents.function_tool(weather)]
    agent = agents.Agent("Guide", instructions="Be brief.", model=f"openai/{model}", tools=tools)

    async def run():
        if way != "streamed":
            return await agents.Runner.run(
                agent, "Oslo?", auto_previous_response_id=way == "stored"
            )
        running = agents.Runner.run_streamed(agent, "Oslo?")
        async for _ in running.stream_events():
            pass
        return running

    assert loop.run(run()).final_output == "Take an umbrella."


@pytest.mark.parametrize("streamed", [False, True])
def test_pydantic_ai(model, loop, streamed):
    agent = pydantic_ai.Agent(f"openai:{model}", instructions="Be brief.", tools=[weather])

    async def run():
        if not streamed:
            return (await agent.run("Oslo?")).output
        async with agent.run_stream("Oslo?") as running:
            return await running.get_output()

    assert loop.run(run()) == "Take an umbrella."


def test_the_openai_library_streams_a_real_models_structured_answer(real):
    class Answer(BaseModel):
        yes: bool

    client = openai.OpenAI(base_url=f"{real.url}/v1", api_key="unused")
    with client.responses.stream(model=real.model, input="Is it?", text_format=Answer) as stream:
        text = "".join(e.delta for e in stream if e.type == "response.output_text.delta")
        first = stream.get_final_response()
    assert first.output_parsed == Answer.model_validate_json(text)
    second = client.responses.create(
        model=real.model, input="Why?", previous_response_id=first.id, max_output_tokens=4
    )
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens
