"""LangChain's agent, over each of the three APIs."""

import pytest
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

from tests.support.answers import call, result, thought


@pytest.fixture(params=["chat", "responses", "messages"])
def connect(request):
    def connect(server, **options):
        options |= {"model": server.model, "api_key": "unused"}
        if request.param == "messages":
            return ChatAnthropic(base_url=server.url, **options)
        responses = request.param == "responses"
        return ChatOpenAI(base_url=f"{server.url}/v1", use_responses_api=responses, **options)

    return connect


def weather(city: str) -> str:
    """The forecast for a city."""
    return f"Rain in {city}."


@pytest.mark.parametrize("streaming", [False, True])
def test_an_agent_completes_a_loop(scripted, connect, streaming):
    scripted.say(thought("I must look.") + call("weather", city="Oslo"), "It rains.")
    agent = create_agent(connect(scripted, streaming=streaming), [weather], system_prompt="Help.")
    state = agent.invoke({"messages": [{"role": "user", "content": "The weather in Oslo?"}]})

    assert state["messages"][-1].text == "It rains."
    assert result("Rain in Oslo.") in scripted.prompts[1]


def test_a_real_model_fills_a_class(real, connect):
    class Answer(BaseModel):
        """Whether it rains."""

        raining: bool

    model = connect(real, temperature=0).with_structured_output(Answer)
    assert isinstance(model.invoke("It rains. Does it rain?"), Answer)
