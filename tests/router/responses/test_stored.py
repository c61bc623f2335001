"""Stored responses: going on from one, reading, deleting, and a store that is full or away."""

import asyncio
from types import SimpleNamespace

import openai
import pytest
from openai.types.responses import ResponseItemList

from instep_core.errors import UnavailableError
from instep_router.access.config import read_access
from instep_router.responses import store
from instep_router.responses.table import ResponseTable
from tests.support.answers import call, thought
from tests.support.contexts import ContextClient
from tests.support.fake_worker import END_TOKEN, FakeWorker, serve
from tests.support.responses import RESPONSES, WEATHER, ResponsesClient, refused, said

ASKED = {"role": "user", "content": "Hello"}
SHORT = (100, END_TOKEN)


@pytest.fixture
def turn(script, client):
    """A response with reasoning and a call, and that call's result."""
    script.say(thought("Look.") + call("weather", city="Oslo"), "Rain.")
    first = client.events(tools=[WEATHER], instructions="Old.")[-1]["response"]
    call_id = first["output"][1]["call_id"]
    return first, {"type": "function_call_output", "call_id": call_id, "output": "rain"}


def test_an_id_or_references_stand_for_the_items_but_not_the_instructions(script, client, turn):
    first, result = turn
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    client.respond([result], previous_response_id=first["id"])
    client.respond([ASKED, *references, result])
    client.respond([ASKED, *first["output"], result])
    assert script.prompts[1] == script.prompts[2] == script.prompts[3]
    assert "Look." in script.prompts[1]
    assert "Old." not in script.prompts[1]


def test_the_library_reads_lists_and_deletes(client, turn):
    first, result = turn
    second = client.respond([result], previous_response_id=first["id"], metadata={"a": "b"})
    api = client.openai.responses
    assert client.get(f"{RESPONSES}/{second['id']}").json() == second
    assert api.retrieve(second["id"]).output_text == "Rain."
    page = client.get(f"{RESPONSES}/{second['id']}/input_items").content
    newest_first = ResponseItemList.model_validate_json(page, strict=True).data
    types = [item.type for item in api.input_items.list(second["id"], limit=3, order="asc")]
    assert types == ["message", "reasoning", "function_call", "function_call_output"]
    assert types == [item.type for item in reversed(newest_first)]
    refused(client.get(f"{RESPONSES}/{second['id']}/input_items?limit=0"), 400, "limit")

    api.delete(first["id"])
    with pytest.raises(openai.NotFoundError):
        api.retrieve(first["id"])
    broken = client.ask(previous_response_id=second["id"])
    assert first["id"] in refused(broken, 404, "previous_response_id")


@pytest.mark.parametrize("id_", ["resp_" + "0" * 32, "chatcmpl-1"])
def test_an_unknown_id_gets_404(script, client, id_):
    refused(client.ask(previous_response_id=id_, stream=True), 404, "previous_response_id")
    refused(client.ask([{"id": f"msg_{id_[5:]}_0"}]), 404, "input[0].id")
    refused(client.delete(f"{RESPONSES}/{id_}"), 404, "response_id")
    assert not script.jobs


@pytest.fixture(scope="module")
def shared_pair():
    """Two routers with keys and one table, whose calls `before` can disturb."""
    pair = SimpleNamespace()

    async def call(method, *arguments):
        await pair.before()
        return getattr(pair.table, method)(*arguments)

    settings = {"shared_responses": call, "access": read_access(api_key="ann,bob")}
    settings |= {"response_memory": 100_000, "max_body_bytes": 50_000}
    with (
        serve(FakeWorker(SHORT, max_context=32768), **settings) as one,
        serve(FakeWorker(SHORT, max_context=32768), **settings) as other,
        ResponsesClient(one) as pair.one,
        ResponsesClient(other) as pair.other,
    ):
        yield pair


@pytest.fixture
def pair(shared_pair):
    shared_pair.table, shared_pair.before = ResponseTable(), lambda: asyncio.sleep(0)
    for client in (shared_pair.one, shared_pair.other):
        client.headers["Authorization"] = "Bearer ann"
    return shared_pair


def test_a_chain_crosses_routers_and_each_turn_takes_the_same_room(pair):
    previous, sizes = None, []
    for client in (pair.one, pair.other) * 5:
        response = client.respond("word " * 100, previous_response_id=previous, seed=1)
        previous = response["id"]
        sizes.append(pair.table.stored_bytes - sum(sizes))
    assert response["usage"]["input_tokens"] > 1000
    assert max(sizes) < 1.1 * min(sizes)


def test_a_response_belongs_to_its_key(pair):
    response = pair.one.respond()
    url = f"{RESPONSES}/{response['id']}"
    bob = pair.other
    bob.headers["Authorization"] = "Bearer bob"
    replies = [bob.get(url), bob.delete(url), bob.get(f"{url}/input_items")]
    replies += [bob.ask(previous_response_id=response["id"])]
    replies += [bob.ask([{"id": response["output"][0]["id"]}])]
    assert [reply.status_code for reply in replies] == [404] * 5
    assert pair.one.get(url).json() == response


def test_a_stored_conversation_is_bounded_as_a_body_is_and_a_full_store_still_answers(pair):
    wide = [{"type": "reasoning", "encrypted_content": "x" * 30_000}, ASKED]
    first = pair.one.respond(wide)
    second = pair.one.respond(wide, previous_response_id=first["id"])
    refused(pair.one.ask(previous_response_id=second["id"]), 413, "previous_response_id")
    assert all(pair.one.respond(wide)["store"] for _ in range(3))
    assert pair.one.get(f"{RESPONSES}/{second['id']}").status_code == 404
    assert pair.table.stored_bytes <= 100_000


def test_a_store_that_is_away_or_silent_fails_no_generation(pair, monkeypatch):
    async def away():
        raise UnavailableError("Away.")

    def saves():
        outcomes = ("stored", "no_room", "unavailable")
        return [pair.one.metric("response_saves_total", outcome=one) for one in outcomes]

    before = saves()
    stored = pair.one.respond()
    monkeypatch.setattr(store, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(store, "SAVE_SECONDS", 0.01)
    for pair.before in (asyncio.Event().wait, away):
        for response in (pair.one.respond(), pair.one.events()[-1]["response"]):
            assert (said(response), response["store"]) == (said(stored), False)
    assert pair.one.ask(previous_response_id=stored["id"]).status_code == 503
    assert [now - was for now, was in zip(saves(), before, strict=True)] == [1, 0, 4]


def test_a_response_that_does_not_fit_is_sent_and_counted():
    with serve(FakeWorker(SHORT), response_memory=600) as served, ResponsesClient(served) as client:
        assert client.respond()["store"] is False
        assert client.metric("response_saves_total", outcome="no_room") == 1


@pytest.mark.redis
def test_in_redis_they_outlive_a_router_and_give_way_to_contexts(redis):
    wide = [{"type": "reasoning", "encrypted_content": "x" * 3_000_000}, ASKED]
    with (
        serve(FakeWorker(SHORT), context_store=redis.url) as served,
        ResponsesClient(served) as client,
    ):
        old, new = client.respond(wide), client.respond()
    with (
        serve(FakeWorker(SHORT), context_store=redis.url) as served,
        ResponsesClient(served) as client,
        ContextClient(served) as contexts,
    ):
        later = client.respond(previous_response_id=new["id"])
        assert later["usage"]["input_tokens"] > new["usage"]["input_tokens"]
        assert all(redis.client.pttl(key) > 0 for key in redis.client.keys("instep:responses:*"))

        redis.client.config_set("maxmemory", redis.client.info()["used_memory"] - 1_000_000)
        assert contexts.tokens(contexts.create(tokens=[7])) == [7]
        statuses = [client.get(f"{RESPONSES}/{one['id']}").status_code for one in (old, later)]
        assert statuses == [404, 200]

        redis.client.config_set("maxmemory", 1)
        assert client.respond()["store"] is False
        redis.stop()
        assert client.respond()["store"] is False
