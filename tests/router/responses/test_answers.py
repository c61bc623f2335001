"""What /v1/responses answers, whole and streamed."""

import openai
import pytest
from pydantic import BaseModel

from instep_core.errors import EngineError
from tests.support.answers import call, thought
from tests.support.fake_worker import fake_score, wait_until
from tests.support.responses import RESPONSES, WEATHER, said

PATCH = {"type": "custom", "name": "patch"}
FILES = {"type": "namespace", "name": "files", "description": "On disk.", "tools": [PATCH]}
BUSY = thought("Two things.") + "On it.\n" + call("weather", city="Tromsø")
BUSY += "\n" + call("files__patch", input='say "hi"\n')


@pytest.mark.parametrize("tokens_per_report", [1, 7, 1000])
def test_a_stream_adds_up_to_the_whole_answer(script, client, monkeypatch, tokens_per_report):
    monkeypatch.setattr(script.worker, "tokens_per_report", tokens_per_report)
    script.say(BUSY, BUSY)
    whole = client.respond(tools=[WEATHER, FILES])
    events = client.events(tools=[WEATHER, FILES])
    final = events[-1]["response"]

    assert said(whole) == said(final)
    assert said(whole) == [
        ("reasoning", "Two things."),
        ("message", "On it."),
        ("function_call", '{"city": "Tromsø"}'),
        ("custom_tool_call", 'say "hi"\n'),
    ]
    names = [(item["name"], item.get("namespace")) for item in final["output"][2:]]
    assert names == [("weather", None), ("patch", "files")]
    assert [e["item"] for e in events if e["type"].endswith("item.done")] == final["output"]
    for item, (_, text) in zip(final["output"], said(final), strict=True):
        assert "".join(e.get("delta", "") for e in events if e.get("item_id") == item["id"]) == text
    edges = [e["type"].rpartition(".")[2] for e in events if "item" in e]
    assert edges == ["added", "done"] * 4
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.completed")


def test_the_library_accumulates_and_parses_structured_text(script, client):
    class Trip(BaseModel):
        city: str

    script.say(thought("Hm.") + '{"city": "Oslo"}')
    with client.openai.responses.stream(model="", input="Where?", text_format=Trip) as stream:
        snapshots = [e.snapshot for e in stream if e.type == "response.output_text.delta"]
        assert stream.get_final_response().output_parsed == Trip(city="Oslo")
    assert snapshots[-1] == '{"city": "Oslo"}'
    assert "city" in script.jobs[0].sampling.grammar


def test_usage_seed_and_fingerprint_are_those_of_the_chat(script, client, monkeypatch):
    monkeypatch.setattr(script.worker, "cached_tokens", 3)
    script.say(*[thought("Let me think.") + "Yes."] * 2)
    response, chat = client.respond(seed=11), client.chat(seed=11).json()
    usage, expected = response["usage"], chat["usage"]
    assert (response["seed"], response["system_fingerprint"]) == (11, chat["system_fingerprint"])
    assert usage["input_tokens"] == expected["prompt_tokens"]
    assert usage["output_tokens"] == expected["completion_tokens"]
    assert usage["input_tokens_details"]["cached_tokens"] == 3
    reasoning = usage["output_tokens_details"]["reasoning_tokens"]
    assert reasoning == expected["completion_tokens_details"]["reasoning_tokens"] > 0


def test_logprobs_begin_after_the_reasoning(script, client):
    script.say(*[thought("Hm.") + "It rains."] * 2)
    whole, events = client.respond(top_logprobs=2), client.events(top_logprobs=2)
    scores = whole["output"][1]["content"][0]["logprobs"]
    assert "".join(score["token"] for score in scores).strip() == "It rains.<|im_end|>"
    assert scores[-1]["logprob"] == fake_score(2, 0).logprob
    assert {len(score["top_logprobs"]) for score in scores} == {2}
    assert events[-1]["response"]["output"][1]["content"][0]["logprobs"] == scores
    streamed = [s for e in events if e["type"].endswith("output_text.delta") for s in e["logprobs"]]
    assert streamed in (scores, scores[:-1])  # The end token has no text of its own.


def test_an_answer_that_is_cut_off_is_incomplete(script, client):
    script.say(*["One two three four"] * 2)
    last = client.events(max_output_tokens=2)[-1]
    assert last["type"] == "response.incomplete"
    for response in (last["response"], client.respond(max_output_tokens=2)):
        assert said(response) == [("message", "One two")]
        assert response["status"] == response["output"][0]["status"] == "incomplete"
        assert response["incomplete_details"] == {"reason": "max_output_tokens"}


def test_a_broken_call_becomes_text(script, client):
    broken = '<tool_call>\n{"name": "weather", "arguments": {"city": ]]'
    script.say(broken, broken)
    events = client.events(tools=[WEATHER])
    assert said(events[-1]["response"]) == [("message", broken)]
    assert said(client.respond(tools=[WEATHER])) == [("message", broken)]
    calls = [e["item"] for e in events if e.get("item", {}).get("type") == "function_call"]
    assert "completed" not in [item["status"] for item in calls]


def test_an_empty_answer_is_an_empty_message(script, client):
    script.say("")
    assert said(client.respond()) == [("message", "")]


def test_a_failure_in_a_stream_is_raised_and_nothing_is_stored(script, client, monkeypatch):
    monkeypatch.setattr(script.worker, "error", EngineError("The worker broke."))
    *_, failed, error = client.events()
    assert (failed["type"], error["message"]) == ("response.failed", "The worker broke.")
    assert client.get(f"{RESPONSES}/{failed['response']['id']}").status_code == 404
    with pytest.raises(openai.APIError, match="The worker broke"):
        list(client.openai.responses.create(model="", input="Hello", stream=True))


@pytest.mark.parametrize("stream", [False, True])
def test_a_caller_who_leaves_cancels_the_job(script, client, monkeypatch, stream):
    monkeypatch.setattr(script.worker, "hold_after", 1)
    with client.open_request(RESPONSES, input="Hello", stream=stream):
        wait_until(lambda: script.jobs)
    wait_until(lambda: script.jobs[0].id in script.worker.cancelled)
