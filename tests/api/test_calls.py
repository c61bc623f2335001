"""LLM, Client and AsyncClient have the same methods, and give the same bits."""

import asyncio
import inspect
import json
import re

import httpx
import pytest

import instep
from instep._api.messages import read_messages
from instep_router.frontends.http.completions.messages import ChatMessage
from tests.support.local import serve_local
from tests.support.pictures import image_part, noise, saved

HI = [{"role": "user", "content": "Hi"}]
SCORED = {"seed": 2**63 + 5, "temperature": 0.9, "max_tokens": 12, "logprobs": 2, "n": 2}
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Cairo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
CALLS = {
    "chat": ((HI,), {"top_k": 50, "logit_bias": {7: 2.5}, "stop": "never"}),
    "generate": (("Once upon a time",), {"echo": True}),
    "infill": (("def f():\n", "\nf()\n"), {"files": {"g.py": "G = 1\n"}}),
}


def public(kind):
    return {name: getattr(kind, name) for name in dir(kind) if not name.startswith("_")}


@pytest.mark.parametrize(
    ("one", "other"), [("LLM", "Client"), ("LLM", "AsyncClient"), ("Context", "AsyncContext")]
)
def test_the_methods_are_the_same(one, other):
    ours, theirs = public(getattr(instep, one)), public(getattr(instep, other))
    assert ours.keys() == theirs.keys()
    for name, method in ours.items():
        assert method.__doc__
        assert inspect.signature(method).parameters == inspect.signature(theirs[name]).parameters


@pytest.mark.parametrize("name", CALLS)
def test_all_three_give_the_same_bits_whole_and_streamed(llm, client, served, name):
    arguments, options = CALLS[name][0], CALLS[name][1] | SCORED

    async def through_asyncio():
        async with instep.AsyncClient(served.grpc_target) as remote:
            stream = getattr(remote, f"stream_{name}")(*arguments, **options)
            return await getattr(remote, name)(*arguments, **options), [c async for c in stream]

    results = [asyncio.run(through_asyncio())]
    for api in (llm, client):
        stream = getattr(api, f"stream_{name}")(*arguments, **options)
        results.append((getattr(api, name)(*arguments, **options), list(stream)))

    expected = results[0][0].choices
    assert expected[0].token_ids != expected[1].token_ids
    assert [len(score.alternatives) for score in expected[0].logprobs] == [2] * 12
    for whole, chunks in results:
        assert whole.choices == expected
        assert "".join(chunk.text for chunk in chunks) == whole.text != ""
        second = [choice for chunk in chunks for choice in chunk.choices if choice.index == 1]
        assert sum((piece.logprobs for piece in second), ()) == expected[1].logprobs
        assert [chunk.usage for chunk in chunks[:-1]] == [None] * (len(chunks) - 1)
        assert chunks[-1].usage.completion_tokens == whole.usage.completion_tokens == 24


def test_options_mean_what_they_mean_over_http(llm, served):
    options = {
        "seed": 3,
        "max_tokens": 16,
        "temperature": 1.2,
        "top_k": 900,
        "top_p": 0.9,
        "min_p": 0.01,
        "presence_penalty": 0.5,
        "repetition_penalty": 1.3,
    }
    body = {"messages": HI, "return_token_ids": True, **options}
    answer = httpx.post(f"{served.url}/v1/chat/completions", json=body, trust_env=False).json()
    assert list(llm.chat(HI, **options).choices[0].token_ids) == answer["choices"][0]["token_ids"]


def test_a_drawn_seed_repeats_the_answer(api):
    first = api.generate("Once", temperature=1, seed=None)
    assert api.generate("Once", temperature=1, seed=first.seed).choices == first.choices


def test_tokens_are_those_that_the_model_reads(api, model):
    assert api.detokenize(api.tokenize("naïve 🙂")) == "naïve 🙂"
    tokens = api.tokenize(HI, tools=TOOLS)
    assert "weather" in api.detokenize(tokens)
    assert api.chat(HI, tools=TOOLS, echo=True, max_tokens=1).choices[0].prompt.token_ids == (
        tuple(tokens)
    )
    assert api.generate(tokens, max_tokens=1).usage.prompt_tokens == len(tokens)
    assert (api.info().name, api.info().max_context) == (str(model), 8192)


def test_structures_bind_the_answer(api):
    def answer(**structure):
        return api.chat(HI, seed=1, max_tokens=64, **structure).text

    assert json.loads(answer(json_schema=CITY))["city"] in ("Oslo", "Cairo")
    assert re.fullmatch(r"\d{3}", answer(regex="[0-9]{3}"))
    assert answer(choice=["yes", "no"], json_object=False) in ("yes", "no")
    assert answer(grammar='root ::= "ok"') == "ok"
    assert answer(json_object=True).lstrip().startswith("{")


def test_a_tool_call_goes_back_into_the_conversation(api):
    named = {"type": "function", "function": {"name": "weather"}}
    (choice,) = api.chat(HI, tools=TOOLS, tool_choice=named, seed=1, max_tokens=99).choices
    (call,) = choice.tool_calls
    city = json.loads(call.arguments)["city"]
    assert (call.name, choice.finish_reason) == ("weather", "tool_calls")

    result = {"role": "tool", "tool_call_id": call.id, "content": "4 degrees"}
    prompt = api.detokenize(api.tokenize([*HI, choice.message, result]))
    assert re.search(f"<tool_call>.*weather.*{city}.*4 degrees", prompt, re.DOTALL)


def test_a_message_may_have_every_key_that_http_takes():
    said = {"role": "assistant", "content": "Hello", "reasoning": "A greeting."}
    blank = {key: [] for key in (*ChatMessage.model_fields, *ChatMessage.harmless)}
    texts = dict.fromkeys(["name", "tool_call_id", "reasoning_content"], "Mine.")
    for message in (said, blank | said | texts):
        [read] = read_messages([message])
        assert read.reasoning_content == ChatMessage(**message).to_message().reasoning_content != ""


def test_a_context_answers_as_its_tokens_do(api):
    options = {"seed": 4, "max_tokens": 6, "logprobs": 0}
    with api.create_context() as context:
        length = context.append(messages=HI, tools=TOOLS)
        tokens = api.tokenize(HI, tools=TOOLS)
        with context.fork("copy") as copy:
            (answer,) = context.generate(expected_length=length, **options).choices
            streamed = "".join(chunk.text for chunk in copy.stream_generate(**options))
            assert api.context("copy").read().tokens == context.read().tokens
        assert answer.logprobs == api.generate(tokens, **options).choices[0].logprobs
        assert streamed == answer.text
        assert context.read().tokens == (*tokens, *answer.token_ids)

        with pytest.raises(instep.ConflictError, match=f"holds {length + 6} tokens"):
            context.append("x", expected_length=length)
        context.truncate(2)
        assert context.append(tokens=[9], expected_length=2) == 3
        assert context.read().tokens == (*tokens[:2], 9)
    for gone in (context, copy):
        with pytest.raises(instep.NotFoundError):
            gone.read()


def test_an_async_context_is_the_same_context(served, client):
    async def use():
        async with (
            instep.AsyncClient(served.grpc_target) as remote,
            await remote.create_context("shared") as context,
        ):
            await context.append("Once upon")
            return (await context.generate(seed=1)).choices, client.context("shared").read().length

    choices, length = asyncio.run(use())
    assert choices == client.generate("Once upon", seed=1).choices
    assert length == len(client.tokenize("Once upon")) + 16


def test_an_image_is_bytes_a_path_or_a_data_url(vision_model, tmp_path):
    data, path = saved(noise()), tmp_path / "image.png"
    path.write_bytes(data)
    url = image_part(data)["image_url"]["url"]

    def answer(api, part):
        content = [part, {"type": "text", "text": "What is this?"}]
        return api.chat([{"role": "user", "content": content}], **SCORED).choices

    def appended(api, image):
        with api.create_context() as context:
            context.append(images=[image])
            assert context.read().images
            return context.generate(seed=1, max_tokens=2, logprobs=0).choices

    with (
        instep.LLM(vision_model, threads=1, cache_tokens=2048) as llm,
        serve_local(vision_model) as served,
        instep.Client(served.grpc_target) as client,
    ):
        expected = answer(client, image_part(data))
        assert answer(llm, image_part(noise(seed=1))) != expected
        for image in (data, path, url):
            assert answer(llm, {"type": "image", "image": image}) == expected
            assert appended(llm, image) == appended(client, data)
        with pytest.raises(instep.InvalidRequestError, match=r"pathlib\.Path"):
            answer(llm, {"type": "image", "image": str(path)})
        fields = set()
        for api in (llm, client):
            with pytest.raises(instep.InvalidRequestError) as refused:
                answer(api, {"type": "image", "image": b"no image"})
            fields.add((refused.value.field, str(refused.value)))
        ((field, _),) = fields
        assert field.startswith("messages[0].content[0]")
