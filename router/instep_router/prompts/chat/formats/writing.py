"""Writes calls, and instructions for making them, where a template leaves that out."""

import json
from collections.abc import Mapping, Sequence
from functools import partial

from instep_router.prompts.chat.formats.description import (
    GEMMA_QUOTE,
    ID,
    INDEX,
    KEY,
    NAME,
    CallFormat,
)
from instep_router.prompts.chat.probe import CALL_ID, Fields
from instep_router.types.messages import Tool, template_tool

AFTER_RESULTS = "Now answer my question in words, unless you need another tool."
"""For the generic format. Without it, a small model repeats its call."""

_json = partial(json.dumps, ensure_ascii=False)


def write_calls(form: CallFormat, calls: Sequence[Fields]) -> str:
    """`calls` have the shape that templates expect."""
    written = []
    for index, call in enumerate(calls):
        function = call["function"]
        slots = {NAME: function["name"], ID: call.get("id", CALL_ID), INDEX: str(index)}
        start, end = (text.translate(str.maketrans(slots)) for text in (form.start, form.end))
        written.append(start + _write_arguments(form, function["arguments"]) + end)
    separator = form.separator or ""
    if form.shared:
        return form.open + form.lead + separator.join(written) + form.trail + form.close
    return separator.join(form.open + call + form.close for call in written)


def example_call(form: CallFormat) -> str:
    function = {"name": "tool_name", "arguments": {"parameter_name": "value"}}
    return write_calls(form, [{"function": function}])


def tool_instructions(form: CallFormat, tools: Sequence[Tool], example: str) -> str:
    """For the system message. `tools` is empty if the template lists them itself."""
    listed = "\n".join(_json(template_tool(tool)["function"]) for tool in tools)
    listing = f"You can call these functions:\n<tools>\n{listed}\n</tools>\n\n" if tools else ""
    how = f"start your reply with {form.open}, " if form.always_held else "reply "
    return (
        f"# Tools\n\n{listing}Once you have a result, answer in plain text. "
        f"To call a function, {how}in this format:\n{example}"
    )


def _write_arguments(form: CallFormat, arguments: Mapping[str, object]) -> str:
    """Values that are no strings are JSON or Python, which the parser reads in any notation."""
    if form.syntax == "json":
        return _json(arguments)
    if tags := form.tags:
        return "".join(
            f"{tags.before_key}{key}{tags.after_key}"
            f"{value if isinstance(value, str) else _json(value)}"
            f"{tags.after_value.replace(KEY, key)}"
            for key, value in arguments.items()
        )
    if form.syntax == "gemma":
        members = (
            f"{key}:{GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else _json(value)}"
            for key, value in arguments.items()
        )
        return f"{{{','.join(members)}}}"
    members = (
        f"{key}={_json(value) if isinstance(value, str) else value}"
        for key, value in arguments.items()
    )
    return f"({', '.join(members)})"
