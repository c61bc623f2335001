"""Calls /v1/responses, and holds every reply and event to the `openai` library's own types."""

import json

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.router_client import RouterClient

RESPONSES = "/v1/responses"
WEATHER = {
    "type": "function",
    "name": "weather",
    "description": "The forecast.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}

_EVENT = TypeAdapter(ResponseStreamEvent)


class ResponsesClient(RouterClient):
    def ask(self, input="Hello", **options):
        return self.post(RESPONSES, json={"input": input, **options})

    def respond(self, input="Hello", **options):
        reply = self.ask(input, **options)
        assert reply.status_code == 200, reply.text
        Response.model_validate_json(reply.content, strict=True)
        return reply.json()

    def events(self, input="Hello", **options):
        reply = self.ask(input, stream=True, **options)
        assert reply.status_code == 200, reply.text
        events = []
        for block in reply.text.removesuffix("\n\n").split("\n\n"):
            name, data = block.split("\n")
            event = json.loads(data := data.removeprefix("data: "))
            _EVENT.validate_json(data, strict=True)
            assert (name, event["sequence_number"]) == (f"event: {event['type']}", len(events))
            events.append(event)
        return events


def said(response):
    """Each output item as its type and its text."""
    return [
        (item["type"], item["content"][0]["text"])
        if "content" in item
        else (item["type"], item.get("arguments", item.get("input")))
        for item in response["output"]
    ]


def refused(reply, status, param):
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (status, param), error
    return error["message"]
