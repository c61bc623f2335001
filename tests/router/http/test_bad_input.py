import codecs
import json
import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from instep_router.frontends.http.completions.schemas import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)
from tests.support.router_client import CHAT, COMPLETIONS, HELLO

VALID = {
    CHAT: {"messages": HELLO, "max_tokens": 1},
    COMPLETIONS: {"prompt": "Hello", "max_tokens": 1},
    "/tokenize": {"prompt": "Hello"},
    "/detokenize": {"tokens": [1]},
}


def said(content, role="user"):
    return {"messages": [{"role": role, "content": content}]}


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert len(error["message"]) < 500
    return error


@pytest.mark.parametrize(
    ("path", "change", "field", "words"),
    [
        (COMPLETIONS, {"prompt": ""}, "prompt", "empty"),
        (COMPLETIONS, {"prompt": []}, "prompt", "empty"),
        (COMPLETIONS, {"prompt": ["a", []]}, "prompt", "empty"),
        (COMPLETIONS, {"prompt": None}, "prompt", "required"),
        (COMPLETIONS, {"prompt": [1, 49152]}, "prompt", "0 to 49151"),
        (COMPLETIONS, {"prompt": [-1]}, "prompt", "0 to 49151"),
        (COMPLETIONS, {"prompt": [10**400]}, "prompt", "0 to 49151"),
        (COMPLETIONS, {"prompt": [True]}, "prompt", "token ids"),
        (COMPLETIONS, {"prompt": "a\ud83d"}, "prompt", "surrogate"),
        (COMPLETIONS, {"prompt": ["a"] * 65, "n": 2}, "prompt", "128"),
        (COMPLETIONS, {"prompt": "a " * 500_000}, "prompt", "1000000 characters"),
        (COMPLETIONS, {"temperature": math.nan}, "temperature", "0 to 2"),
        (COMPLETIONS, {"temperature": math.inf}, "temperature", "0 to 2"),
        (COMPLETIONS, {"temperature": -0.1}, "temperature", "0 to 2"),
        (COMPLETIONS, {"temperature": True}, "temperature", "a number"),
        (COMPLETIONS, {"temperature": "1"}, "temperature", "a number"),
        (COMPLETIONS, {"temperature": 10**400}, "temperature", "expected"),
        (COMPLETIONS, {"top_p": 0}, "top_p", "above 0"),
        (COMPLETIONS, {"top_k": -2}, "top_k", "from -1"),
        (COMPLETIONS, {"min_p": 1.5}, "min_p", "0 to 1"),
        (COMPLETIONS, {"repetition_penalty": 0}, "repetition_penalty", "0.01 to 10"),
        (COMPLETIONS, {"seed": 2**64}, "seed", str(2**64 - 1)),
        (COMPLETIONS, {"max_tokens": -2}, "max_tokens", "from -1"),
        (COMPLETIONS, {"max_tokens": True}, "max_tokens", "an integer"),
        (COMPLETIONS, {"n": 0}, "n", "1 to 128"),
        (COMPLETIONS, {"logprobs": 21}, "logprobs", "0 to 20"),
        (COMPLETIONS, {"stop": ""}, "stop", "empty"),
        (COMPLETIONS, {"stop": ["a"] * 33}, "stop", "32"),
        (COMPLETIONS, {"stop": ["a", 1]}, "stop[1]", "a string"),
        (COMPLETIONS, {"stop_token_ids": [49152]}, "stop_token_ids", "0 to 49151"),
        (COMPLETIONS, {"logit_bias": {"a": 1}}, "logit_bias", "token id"),
        (COMPLETIONS, {"logit_bias": {"49152": 1}}, "logit_bias", "0 to 49151"),
        (COMPLETIONS, {"logit_bias": {"1": math.nan}}, "logit_bias", "-100 to 100"),
        (COMPLETIONS, {"temprature": 1}, "temprature", "Did you mean 'temperature'?"),
        (COMPLETIONS, {"\ud83d": 1}, "\\ud83d", "not a supported option"),
        (COMPLETIONS, {"best_of": 2}, "best_of", "not supported"),
        (COMPLETIONS, {"stream_options": {"usage": True}}, "stream_options.usage", "supported"),
        (CHAT, {"messages": []}, "messages", "empty"),
        (CHAT, {"messages": HELLO * 4097}, "messages", "4096"),
        (CHAT, said("Hi", "assisstent"), "messages[0].role", "'assistant'"),
        (CHAT, said(7), "messages[0].content", "a string or an array"),
        (CHAT, said("\udc00"), "messages[0].content", "surrogate"),
        (CHAT, said([{"type": "image_url"}]), "messages[0].content", "image_url"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools[0].function", "required"),
        (CHAT, {"response_format": {"type": "yaml"}}, "response_format.type", "json_schema"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs", "logprobs to be true"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs", "0 to 20"),
        (CHAT, {"max_completion_tokens": 2}, "max_completion_tokens", "differs"),
        (CHAT, {"max_tokens": None, "max_completion_tokens": 512}, "max_completion_tokens", "512"),
        ("/tokenize", {"content": "Hi"}, "prompt", "exactly one"),
        ("/detokenize", {"tokens": [49152]}, "tokens", "0 to 49151"),
    ],
)
def test_refusals_name_the_field_and_the_limit(client, worker, path, change, field, words):
    error = refusal(client.post(path, content=json.dumps(VALID[path] | change)))

    assert error["param"] == field
    assert field in error["message"]
    assert words in error["message"]
    assert worker.jobs == []


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("length", "max_tokens", "numbers"),
    [(600, None, ["600", "512"]), (512, None, ["512"]), (500, 13, ["500", "13", "513", "512"])],
)
def test_a_prompt_past_the_context_is_refused_before_any_stream_opens(
    client, worker, stream, length, max_tokens, numbers
):
    error = refusal(client.complete([100] * length, max_tokens=max_tokens, stream=stream))

    assert error["code"] == "context_length_exceeded"
    assert all(number in error["message"] for number in numbers)


def test_the_default_length_shrinks_to_fit_the_context(client, worker):
    assert client.complete([100] * 510).json()["usage"]["total_tokens"] == 512


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "a",}', "line 1 column 16"),
        (b'{"prompt": "\xff"}', "byte 12 is not UTF-8"),
        (b"[1]", "expected a JSON object"),
        (b'{"seed": %s}' % (b"9" * 5000), "64 bits"),
        (b'{"metadata": %s%s}' % (b"[" * 32, b"]" * 32), "32 levels"),
        (b"[" * 50_000, "32 levels"),
        (b'{"metadata": [%s1]}' % (b"[]," * 70_000), "70002 arrays and objects"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_bodies(client, worker, body, words):
    assert words in refusal(client.post(COMPLETIONS, content=body))["message"]


def test_a_byte_order_mark_and_the_deepest_allowed_nesting_are_read(client, worker):
    body = b'{"prompt": "a",\r\n"metadata": %s%s}\r\n' % (b"[" * 31, b"]" * 31)
    assert client.post(COMPLETIONS, content=codecs.BOM_UTF8 + body).status_code == 200


def test_brackets_inside_strings_are_not_nesting(client, worker):
    assert client.complete(user='"[{\\' * 70_000).status_code == 200


@pytest.mark.parametrize("declared", [True, False])
def test_a_body_past_the_size_limit(client, worker, declared):
    pieces = [b" " * 2**20] * 5
    response = client.post(COMPLETIONS, content=b"".join(pieces) if declared else iter(pieces))

    assert ("content-length" in response.request.headers) == declared
    assert "the limit is 4194304" in refusal(response, 413)["message"]
    assert client.complete().status_code == 200


def test_wrong_routes_get_the_same_kind_of_error(client):
    assert "'/v1/completions'" in refusal(client.post("/v1/completion"), 404)["message"]
    response = client.get(CHAT)
    assert "expected POST" in refusal(response, 405)["message"]
    assert response.headers["allow"] == "POST"


TEXTS = st.text(st.characters(), max_size=5) | st.sampled_from(["user", "text", "1", "\ud800"])
KEYS = TEXTS | st.sampled_from(["role", "content", "name", "type", "text", "include_usage"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize(
    ("path", "schema"),
    list(zip(VALID, [ChatBody, CompletionBody, TokenizeBody, DetokenizeBody], strict=True)),
)
@settings(
    max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(data=st.data())
def test_no_input_gives_a_server_error(client, worker, path, schema, data):
    field = data.draw(st.sampled_from([*schema.model_fields, *schema.neutral]))
    response = client.post(path, content=json.dumps(VALID[path] | {field: data.draw(VALUES)}))

    conflict = (409,) if field == "system_fingerprint" else ()
    assert response.status_code in (200, 400, 404, *conflict), response.text
