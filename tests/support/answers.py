"""What a scripted model says, in its template's format. This imports nothing of instep."""

import json


def thought(text):
    return f"<think>\n{text}\n</think>\n\n"


def call(name, /, **arguments):
    written = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{written}\n</tool_call>"


def result(text):
    """How a tool's result stands in the prompt."""
    return f"<|im_start|>tool\n{text}<|im_end|>"
