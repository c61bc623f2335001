"""Messages with the keys and spellings that clients and agent frameworks leave on them."""

import json
import logging

import pytest

from instep._api.messages import read_messages
from instep_core.errors import InvalidRequestError
from tests.support.fake_worker import FakeWorker, serve, wait_until
from tests.support.router_client import HELLO, RouterClient

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}({{ m.mood }}{{ m.reasoning_content }}/{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}){% endfor %}"
)
FUNCTION = {"name": "f", "arguments": '{"a": 1}'}
CALL = {"role": "assistant", "tool_calls": [{"type": "function", "function": FUNCTION}]}
ANSWER = {"role": "assistant", "content": "b"}
REASONED = ANSWER | {"reasoning_content": "a"}
PARTS = ANSWER | {"content": [{"type": "text", "text": "b"}]}
SAME = {
    "bookkeeping": (
        ANSWER | {"id": "m1", "metadata": {"a": 1}, "provider_specific_fields": {"refusal": None}},
        ANSWER,
    ),
    "empty media": (ANSWER | {"images": [], "audio": None, "annotations": []}, ANSWER),
    "refusal": ({"role": "assistant", "refusal": "b"}, ANSWER),
    "reasoning": (ANSWER | {"reasoning": "a", "reasoning_details": [{"text": "a"}]}, REASONED),
    "thinking": (ANSWER | {"thinking": "a"}, REASONED),
    "thinking part": (
        ANSWER | {"content": [{"type": "thinking", "thinking": "a"}, "b"]},
        PARTS | {"reasoning_content": "a"},
    ),
    "output text": (ANSWER | {"content": [{"type": "output_text", "text": "b"}]}, PARTS),
    "keys of a call": (
        CALL | {"tool_calls": [{"index": 0, "extra_content": {}, "function": FUNCTION | {"x": 1}}]},
        CALL,
    ),
    "function call": ({"role": "assistant", "function_call": FUNCTION}, CALL),
    "function role": (
        {"role": "function", "name": "f", "content": {"a": 1}},
        {"role": "tool", "name": "f", "content": '{"a": 1}'},
    ),
}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "template.jinja"
    path.write_text(TEMPLATE)
    with serve(FakeWorker(), chat_template=str(path)) as served, RouterClient(served) as client:
        yield client


def prompt(client, message):
    response = client.post("/tokenize", json={"messages": [*HELLO, message]})
    assert response.status_code == 200, response.text
    return client.post("/detokenize", json={"tokens": response.json()["tokens"]}).json()["prompt"]


@pytest.mark.parametrize("name", SAME)
def test_other_spellings_mean_the_same(client, name):
    sent, clean = SAME[name]
    assert prompt(client, sent) == prompt(client, clean)
    in_python, expected = read_messages([sent, clean])
    in_python.ClearField("extra_json")
    assert in_python == expected


def test_a_key_that_the_template_reads_reaches_it(client):
    assert prompt(client, ANSWER | {"mood": "calm"}).endswith("assistant(calm/b)")
    assert read_messages([ANSWER | {"mood": "calm"}])[0].extra_json == '{"mood": "calm"}'


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("contnet", "'content'"),
        ("toolCalls", "'tool_calls'"),
        ("images", "in 'content'"),
        ("text", "in 'content'"),
        ("prompt", "in 'content'"),
        ("image_url", "in 'content'"),
    ],
)
def test_a_key_that_would_lose_its_meaning_is_refused(client, key, words):
    messages = [{"role": "user", key: "a"}]
    error = client.chat(messages).json()["error"]
    assert (error["param"], words in error["message"]) == (f"messages[0].{key}", True)
    with pytest.raises(InvalidRequestError, match=words):
        read_messages(messages)


@pytest.mark.parametrize(
    "message", [ANSWER | {"prefix": True}, {"role": "user", "content": None, "Content": "a"}]
)
def test_an_unread_request_to_go_on_or_a_second_content_is_refused(client, message):
    assert client.chat([*HELLO, message]).status_code == 400


@pytest.mark.parametrize(
    "result", [[{"type": "file", "name": "a"}], [{"type": "text", "text": "b", "path": "a"}]]
)
def test_a_result_whose_records_have_a_type_is_data(client, result):
    assert json.dumps(result) in prompt(client, {"role": "tool", "content": result})


def test_an_ignored_key_takes_none_of_the_context(client):
    message = {"role": "user", "content": "a", "metadata": "ж" * 120_000}
    assert client.chat([message], max_tokens=1).status_code == 200


def test_a_whole_float_is_an_integer_unless_it_has_lost_digits(client):
    reply = client.complete(max_tokens=2.0, seed=7.0).json()
    assert (reply["usage"]["completion_tokens"], repr(reply["seed"])) == (2, "7")
    for field, value in (("max_tokens", 2.5), ("seed", 2.0**53)):
        assert client.complete(**{field: value}).json()["error"]["param"] == field


@pytest.mark.parametrize(
    ("options", "logged"),
    [({"stream_options": {"usage": True}}, "stream_options.usage"), ({"my secret": 1}, None)],
)
def test_a_refusals_log_line_names_the_field(client, caplog, options, logged):
    def lines():
        return [r for r in caplog.records if getattr(r, "code", "") == "invalid_request"]

    with caplog.at_level(logging.INFO, "instep_router.observability.access_log"):
        request_id = client.complete(**options).headers["x-request-id"]
        wait_until(lambda: any(line.request_id == request_id for line in lines()))
    assert getattr(lines()[-1], "param", None) == logged
