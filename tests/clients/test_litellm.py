"""LiteLLM, through each of its providers that fits."""

import json

import litellm
import pytest

from tests.support.answers import call, result, thought

litellm.telemetry = False
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("provider", ["openai", "hosted_vllm", "anthropic"])
def test_a_loop_completes(scripted, provider, stream):
    def complete():
        reply = litellm.completion(
            model=f"{provider}/{scripted.model}",
            api_base=scripted.url + ("" if provider == "anthropic" else "/v1"),
            api_key="unused",
            messages=messages,
            tools=TOOLS,
            stream=stream,
        )
        return (litellm.stream_chunk_builder(list(reply)) if stream else reply).choices[0].message

    scripted.say(thought("I must look.") + call("weather", city="Oslo"), "It rains.")
    messages = [{"role": "user", "content": "The weather in Oslo?"}]
    asking = complete()
    [called] = asking.tool_calls
    messages += [asking, {"role": "tool", "tool_call_id": called.id, "content": "Rain."}]

    assert json.loads(called.function.arguments) == {"city": "Oslo"}
    assert asking.reasoning_content == "I must look."
    assert complete().content == "It rains."
    assert result("Rain.") in scripted.prompts[1]


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_an_overlong_prompt_is_recognised(scripted, provider):
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(
            model=f"{provider}/{scripted.model}",
            api_base=scripted.url + ("" if provider == "anthropic" else "/v1"),
            api_key="unused",
            messages=[{"role": "user", "content": "word " * 70000}],
        )
