"""Reads the replies of /v1/messages."""

import json

MESSAGES = "/v1/messages"


def named_events(response):
    """The events of a finished stream, without pings."""
    *chunks, rest = response.text.split("\n\n")
    assert rest == ""
    found = []
    for chunk in chunks:
        name, data = chunk.split("\n")
        found.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {found[-1]['type']}"
    return [event for event in found if event["type"] != "ping"]


def assemble(response):
    """The message that a stream adds up to. It checks the order of the events too."""
    start, *events, ending, stop = named_events(response)
    types = [event["type"] for event in (start, ending, stop)]
    assert types == ["message_start", "message_delta", "message_stop"]
    blocks, block = [], None
    for event in events:
        assert event["index"] == len(blocks)
        assert (block is None) == (event["type"] == "content_block_start")
        if block is None:
            block = event["content_block"]
        elif event["type"] == "content_block_delta":
            [(key, gain)] = (item for item in event["delta"].items() if item[0] != "type")
            block[key] = block.get(key, "") + gain
        else:
            if "partial_json" in block:
                block["input"] = json.loads(block.pop("partial_json"))
            blocks, block = [*blocks, block], None
    assert block is None
    return start["message"] | ending["delta"] | {"content": blocks, "usage": ending["usage"]}
