"""A mistake gets the same typed error in process and over gRPC."""

import asyncio
import socket
from pathlib import Path

import pytest

import instep
from instep_proto.v1 import generation_pb2
from tests.support.fake_worker import FakeWorker, serve, wait_until

HI = [{"role": "user", "content": "Hi"}]


def saying(**message):
    return [{"role": "user", "content": "Hi"} | message]


def tool(**function):
    return [{"type": "function", "function": function}]


@pytest.mark.parametrize(
    ("messages", "options", "field", "words"),
    [
        (HI, {"temperature": -1}, "temperature", "-1"),
        (HI, {"temperature": "hot"}, "temperature", "expected a number"),
        (HI, {"max_tokens": 2**40}, "max_tokens", "32 bits"),
        (HI, {"max_tokens": 1.5}, "max_tokens", "an integer"),
        (HI, {"seed": 2**64}, "seed", "64 bits"),
        (HI, {"stop": [1]}, "stop", "a string"),
        (HI, {"stop_token_ids": "12"}, "stop_token_ids", "a list"),
        (HI, {"logit_bias": [1]}, "logit_bias", "token ids to numbers"),
        (HI, {"regex": "a", "choice": ["a"]}, "regex", "at most one"),
        (HI, {"choice": "yes"}, "choice", "a list"),
        (HI, {"regex": "("}, "regex", "regex"),
        (HI, {"json_schema": dict}, "json_schema", "as JSON"),
        (HI, {"json_schema": {"type": "colour"}}, "json_schema", "colour"),
        (HI, {"tool_choice": "always"}, "tool_choice", "'required'"),
        (HI, {"tools": tool(name="f", paramters={})}, "tools[0].function", "'parameters'?"),
        (HI, {"tools": tool(name="")}, "tools[0].function.name", "name"),
        ("Hi", {}, "messages", '"role": "user"'),
        (HI[0], {}, "messages", "a list"),
        (["Hi"], {}, "messages[0]", "a dict"),
        ([{"role": "user", "contnet": "x"}], {}, "messages[0]", "'content'?"),
        (saying(content=5), {}, "messages[0].content", "a string or a list"),
        (saying(content="\ud800"), {}, "messages[0].content", "valid Unicode"),
        (saying(content=[{"type": "audio"}]), {}, "messages[0].content[0]", "audio"),
        (
            saying(content=[{"type": "image", "image": Path("missing.png")}]),
            {},
            "messages[0].content[0]",
            "missing.png",
        ),
    ],
)
def test_a_bad_argument_is_named(llm, client, messages, options, field, words):
    errors = []
    for api in (llm, client):
        for call in (api.chat, lambda *a, api=api, **k: list(api.stream_chat(*a, **k))):
            with pytest.raises(instep.InvalidRequestError) as refused:
                call(messages, **options)
            errors.append((type(refused.value), refused.value.field, str(refused.value)))
    assert set(errors) == {(instep.InvalidRequestError, field, errors[0][2])}
    assert words in errors[0][2]


@pytest.mark.parametrize("prompt", ["", [], ["a", "b"], b"ab", None, [10**6], "\ud800"])
def test_a_bad_prompt_is_named(api, prompt):
    with pytest.raises(instep.InvalidRequestError) as refused:
        api.generate(prompt)
    assert refused.value.field.startswith("prompt")


def test_a_misspelt_option_is_refused_at_once(api):
    for call in (api.chat, api.stream_chat, api.chat_batch):
        with pytest.raises(TypeError, match="Did you mean 'temperature'"):
            call(HI, temprature=None)
    with pytest.raises(TypeError, match="no option 'tools'"):
        api.generate("Hi", tools=[])


def test_a_prompt_past_the_context_has_its_own_error(api):
    with pytest.raises(instep.ContextLengthError, match=r"9000.*8192"):
        api.generate([5] * 9000)


def test_a_message_past_the_servers_limit_is_not_worth_a_retry(client):
    with pytest.raises(instep.RequestTooLargeError):
        client.tokenize("a" * 2**25)


def test_every_option_of_the_protocol_is_offered():
    fields = [
        *generation_pb2.Options.DESCRIPTOR.fields,
        *generation_pb2.Structure.DESCRIPTOR.fields,
    ]
    assert {field.name for field in fields} - {"structure"} == set(
        instep.Options.__annotations__
    ) - {"model"}


@pytest.mark.parametrize(
    ("settings", "kind", "words"),
    [
        ({"max_contxt": 64}, TypeError, "Did you mean 'max_context'"),
        ({"served_model_name": ["a", ""]}, instep.ConfigError, "served_model_name is ''"),
        ({"threads": 0}, instep.ConfigError, "threads is 0; expected an integer from 1"),
        ({"snapshot_memory": "1GiB"}, instep.ConfigError, "expected an integer"),
        ({"dtype": "half"}, instep.ConfigError, "float16"),
        ({"device": "tpu"}, instep.ConfigError, "expected one of auto, cpu, cuda"),
        ({"gpu_memory_fraction": 90}, instep.ConfigError, "is 90; expected a number above 0"),
        ({"tensor_parallel": 0}, instep.ConfigError, "tensor_parallel is 0"),
        ({"max_num_seqs": 0}, instep.ConfigError, "max_num_seqs is 0"),
        ({"max_context": 8, "max_model_len": 8}, instep.ConfigError, "the same setting"),
        ({"draft_tokens": 3}, instep.ConfigError, "Set draft too"),
        ({"image_hosts": "example.com"}, instep.ConfigError, "a list"),
        ({"chat_template": "missing.jinja"}, instep.ConfigError, "missing.jinja"),
    ],
)
def test_a_bad_setting_is_named(model, settings, kind, words):
    with pytest.raises(kind, match=words):
        instep.LLM(model, **settings)


def test_a_client_says_when_no_server_answers():
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        target = f"127.0.0.1:{unlistening.getsockname()[1]}"

        async def ask():
            async with instep.AsyncClient(target) as client:
                await client.chat(HI)

        with instep.Client(target) as client, pytest.raises(instep.UnavailableError, match=target):
            client.chat(HI)
        with pytest.raises(instep.UnavailableError, match="instep serve"):
            asyncio.run(ask())
        with pytest.raises(instep.ConfigError, match="gRPC address"):
            instep.Client(f"http://{target}/v1")


def test_overload_and_timeouts_have_their_own_errors():
    worker = FakeWorker()
    worker.hold_after = 1
    with (
        serve(worker, max_jobs_per_worker=1) as served,
        instep.Client(served.grpc_target) as client,
    ):
        stream = client.stream_generate("Hi")
        next(stream)
        with pytest.raises(instep.OverloadedError) as refused:
            client.generate("Hi")
        assert refused.value.retry_after == 1
        stream.close()
        wait_until(lambda: not worker.live)

        with instep.Client(served.grpc_target, timeout=0.2) as hasty, pytest.raises(TimeoutError):
            hasty.generate("Hi")
        wait_until(lambda: not worker.live)
