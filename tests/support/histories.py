"""Histories that agents produce. Each text marked @1, @2 and so on must reach the prompt."""

from instep_router.types.messages import Message, Tool, ToolCall

AGENT_TOOLS = (
    Tool(
        "read",
        "Reads a file.",
        {
            "type": "object",
            "properties": {
                "path": {"type": "string"},
                "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None},
                "mode": {"type": ["string", "null"], "enum": ["text", None]},
                "lines": {"type": "array", "items": {"$ref": "#/$defs/line"}},
                "options": {"type": "object", "additionalProperties": {"type": "string"}},
            },
            "$defs": {"line": {"type": "integer"}},
        },
    ),
    Tool("clock"),
)


def system(text):
    return Message("system", text)


def user(text):
    return Message("user", text)


def assistant(text, *calls, **fields):
    return Message("assistant", text, tool_calls=calls, **fields)


def call(path, id_="call_0123456789abcdef"):
    return ToolCall(id_, "read", f'{{"path": "{path}"}}')


def result(text, id_="call_0123456789abcdef"):
    return Message("tool", text, tool_call_id=id_)


def _with_arguments(text):
    return [user("@1"), assistant(None, ToolCall("a", "read", text)), result("@3", "a")]


_ROUND = [user("@1"), assistant(None, call("@2")), result("@3")]
_TWO = [call("@2", "a"), call("@3", "b")]

HISTORIES = {
    "a round": _ROUND,
    "a round and its answer": [*_ROUND, assistant("@4"), user("@5")],
    "two rounds": [*_ROUND, assistant("", call("@4", "b")), result("@5", "b")],
    "text beside a call": [user("@1"), assistant("Wait.", call("@2")), result("@3")],
    "reasoning beside a call": [
        user("@1"),
        assistant("Wait.", call("@2"), reasoning_content="Hm."),
        result("@3"),
    ],
    "two calls": [user("@1"), assistant(None, *_TWO), result("@4", "a"), result("@5", "b")],
    "a message for each call": [
        *(user("@1"), assistant(None, _TWO[0]), assistant(None, _TWO[1])),
        *(result("@4", "a"), result("@5", "b")),
    ],
    "no ids": [
        *(user("@1"), assistant(None, call("@2", ""), call("@3", ""))),
        *(result("@4", None), result("@5", None)),
    ],
    "a result too many": [*_ROUND, result("@4", "other")],
    "a result too few": [user("@1"), assistant(None, *_TWO), result("@4", "b")],
    "a call cut short": _with_arguments('{"path": "@2'),
    "arguments that are no JSON": _with_arguments("path=@2"),
    "arguments in a list": _with_arguments('["@2"]'),
    "an interrupted call": [*_ROUND[:2], user("@3")],
    "the user before the result": [*_ROUND[:2], user("@3"), result("@4")],
    "the user after the result": [*_ROUND, user("@4")],
    "a reminder after the result": [*_ROUND, system("@4")],
    "a trimmed call": [system("@1"), result("@2"), assistant("@3"), user("@4")],
    "a trimmed question": [system("@1"), *_ROUND[1:]],
    "only instructions": [system("@1")],
    "a greeting": [system("@1"), assistant("@2"), user("@3")],
    "two questions": [user("@1"), user("@2")],
    "two answers": [user("@1"), assistant("@2"), assistant("@3"), user("@4")],
    "an empty answer": [user("@1"), assistant(None, reasoning_content="Hm."), user("@2")],
    "parts": [
        *(system(("@1", "@2")), user(("@3", "@4")), assistant(None, call("@5"))),
        *(result(("@6", "@7")), assistant(("@8",)), user("@9")),
    ],
}
