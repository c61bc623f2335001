"""How /v1/messages fails: in Anthropic's shape, naming the field as the caller wrote it."""

import json

import pytest

from instep_core.errors import EngineError
from instep_router.access.config import read_access
from instep_router.frontends.http.anthropic import routes
from tests.support.anthropic_api import MESSAGES, named_events
from tests.support.fake_worker import FakeWorker, wait_until
from tests.support.router_client import HELLO

GOOD = {"messages": HELLO, "max_tokens": 4}
HOSTED = {"type": "web_search_20250305", "name": "web_search"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def saying(*blocks, role="user"):
    return {"system": "Be brief.", "messages": [{"role": role, "content": list(blocks)}]}


def refusal(reply):
    body = reply.json()
    assert body["type"] == "error"
    assert body["request_id"] == reply.headers["request-id"]
    return reply.status_code, body["error"]["type"]


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"max_tokens": -5}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": ["Hello"]}, "messages[0]"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"system": 5}, "system"),
        ({"system": "\ud800"}, "system"),
        ({"stop": ["a"]}, "stop"),
        ({"stop_sequences": [""]}, "stop_sequences"),
        ({"temperature": -1}, "temperature"),
        ({"thinking": {"type": "enabled", "budget_tokens": -2}}, "thinking.budget_tokens"),
        ({"output_config": {"effort": "great"}}, "output_config.effort"),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"type": "word"}}}},
            "output_config.format.schema",
        ),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].type"),
        ({"tools": [{"name": "f", "input_schema": {"title": "\ud800"}}]}, "tools[0].input_schema"),
        ({"tools": [{"type": "cusotm", "name": "f", "input_schema": {}}]}, "tools[0].type"),
        (
            {"tools": [HOSTED, {"name": "f", "description": "\ud800", "input_schema": {}}]},
            "tools[1].description",
        ),
        (
            {"messages": [{"role": "assistant", "content": "a", "tool_calls": [{"id": "b"}]}]},
            "messages[0].tool_calls",
        ),
        ({"tools": [HOSTED], "tool_choice": {"type": "any"}}, "tool_choice"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        (saying({"type": "text", "text": "\ud800"}), "messages[0].content"),
        (saying({"type": "audio"}), "messages[0].content[0].type"),
        (saying({"type": ["text"]}), "messages[0].content[0].type"),
        (
            saying({"type": "tool_use", "id": "a", "name": "f", "input": {}}),
            "messages[0].content[0]",
        ),
        (saying({"type": "document", "source": IMAGE["source"]}), "messages[0].content[0]"),
        (
            saying(
                {"type": "tool_result", "tool_use_id": "a", "content": [IMAGE], "is_error": True}
            ),
            "messages[0].content[0].content[0]",
        ),
        (
            saying(
                {"type": "thinking", "thinking": "", "signature": "instep.text.!"}, role="assistant"
            ),
            "messages[0].content[0].signature",
        ),
    ],
)
def test_bad_input_names_its_field(client, worker, body, field):
    reply = client.post(MESSAGES, content=json.dumps(GOOD | body))
    assert refusal(reply) == (400, "invalid_request_error")
    assert reply.json()["error"]["param"] == field
    assert field in reply.json()["error"]["message"]
    assert not worker.jobs


def test_refusals_before_the_route_have_the_shape_too(client, worker):
    assert refusal(client.post(MESSAGES, content=b"{")) == (400, "invalid_request_error")
    assert refusal(client.get(MESSAGES)) == (405, "invalid_request_error")
    assert refusal(client.post(f"{MESSAGES}/batches")) == (404, "not_found_error")
    assert refusal(client.post(MESSAGES, json=GOOD | {"model": "x"})) == (404, "not_found_error")
    page = {"origin": "https://example.com"}
    assert refusal(client.post(MESSAGES, json=GOOD, headers=page)) == (403, "permission_error")
    document = {"type": "document", "source": {"type": "text", "data": "a " * 2**21}}
    assert refusal(client.post(MESSAGES, json=GOOD | saying(document))) == (
        413,
        "request_too_large",
    )


def test_an_overlong_prompt_is_refused_in_the_words_that_clients_look_for(client, worker):
    reply = client.post(MESSAGES, json=GOOD | {"system": "word " * 600})
    assert "prompt is too long" in reply.json()["error"]["message"]


def test_a_server_without_room_asks_for_a_retry(served, client):
    assert refusal(client.post(MESSAGES, json=GOOD)) == (503, "overloaded_error")
    served.attach("w0", worker := FakeWorker(cache_tokens=1024, max_context=1024))
    worker.hold_after = 0
    with client.open_request(prompt=[100] * 56, max_tokens=8, n=128):
        wait_until(lambda: worker.live)
        reply = client.post(MESSAGES, json=GOOD | {"stream": True})
    assert (*refusal(reply), reply.headers["retry-after"]) == (429, "rate_limit_error", "1")


def test_a_stream_that_breaks_ends_with_an_error_event(client, worker):
    worker.error = EngineError("The step failed.")
    [event] = named_events(client.post(MESSAGES, json=GOOD | {"stream": True}))
    assert event["error"] == {"type": "api_error", "message": "The step failed.", "param": None}


def test_a_waiting_stream_gets_pings_and_leaving_cancels_it(client, worker, monkeypatch):
    monkeypatch.setattr(routes, "PING_SECONDS", 0.01)
    worker.hold_after = 0
    before = client.metric("front_requests_total", front="http", code="cancelled")
    with client.stream("POST", MESSAGES, json=GOOD | {"stream": True}) as reply:
        assert next(reply.iter_lines()) == "event: ping"
    wait_until(lambda: worker.cancelled)
    wait_until(
        lambda: client.metric("front_requests_total", front="http", code="cancelled") > before
    )


def test_either_header_may_carry_the_key(own_server):
    _, client = own_server(worker := FakeWorker(), access=read_access(api_key="sk-ann,sk-bob"))

    def send(**headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return client.post(MESSAGES, json=GOOD, headers=headers)

    assert refusal(send()) == refusal(send(x_api_key="sk-no")) == (401, "authentication_error")
    assert send(x_api_key="sk-no", authorization="Bearer sk-no").status_code == 401
    send(x_api_key="sk-ann")
    send(x_api_key="sk-no", authorization="Bearer sk-ann")
    send(x_api_key="sk-ann", authorization="Bearer sk-no")
    send(x_api_key="sk-bob")
    *anns, bobs = (job.cache_salt for job in worker.jobs)
    assert anns == [anns[0]] * 3
    assert bobs != anns[0]
