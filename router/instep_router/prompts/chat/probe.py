"""Renders small chats with a template, to learn about it."""

import json
from collections.abc import Callable, Mapping
from typing import Any, Literal

from instep_core.errors import InvalidRequestError
from instep_router.types.messages import Tool, template_tool

Fields = dict[str, Any]  # a message, as a template sees it
Run = Callable[[Fields], str]
"""Renders the variables, and raises InvalidRequestError if the template fails."""

# Texts that no template writes by itself.
A, B, C, D, TOOL = "Aq1zx", "Bq2zx", "Cq3zx", "Dq4zx", "Tq5zx"
CALL_ID, OTHER_CALL_ID = "call00001", "call00002"
THINKING_PART = "thinking part"
"""In place of a key: the reasoning is the first part of the content."""

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought", "tool_plan")


class Probe:
    """A writer of small chats in the basic forms that one template takes, which it finds first."""

    def __init__(self, run: Run, with_tools: bool) -> None:
        self._run = run
        self.tools = [template_tool(Tool(TOOL, "A tool."))] if with_tools else None
        plain = {"role": "user", "content": A}
        if not with_tools and not self.render(plain):
            self.tools = []
            if not self.render(plain):
                self.tools = None
        self.needs_parts = A not in self.render(plain) and reads_parts(
            self.render({"role": "user", "content": [text_part(A)]})
        )
        self.arguments: Literal["object", "text"] | None
        self.null_beside_calls: bool
        for self.null_beside_calls in (False, True):
            for self.arguments in ("object", "text"):
                chat = self.say("user", D), self.calls(CALL_ID)
                text = self.render(*chat, self.result(CALL_ID)) or self.render(*chat)
                if C in text and f"{{'{B}'" not in text:
                    return
        self.arguments, self.null_beside_calls = None, False

    def render(self, *messages: Fields, **variables: object) -> str:
        """Empty if the template refuses them."""
        usual = {"add_generation_prompt": True, "tools": self.tools, "messages": list(messages)}
        try:
            return self._run(usual | variables)
        except InvalidRequestError:
            return ""

    def shows(self, *roles: str) -> bool:
        """Whether messages of these roles all appear, in order."""
        texts = (A, B, C, D)[: len(roles)]
        places = list(map(self.render(*map(self.say, roles, texts)).find, texts))
        return places[0] >= 0 and places == sorted(places)

    def with_content(self, content: list[Fields]) -> dict[str, str]:
        """For each role, a rendered chat in which a message of that role has `content`."""
        question, given = self.say("user", D), {"content": content}
        return {
            "system": self.render({"role": "system"} | given, question),
            "user": self.render(question | given),
            "assistant": self.render(question, {"role": "assistant"} | given, question),
            "tool": self.render(question, self.calls(CALL_ID), self.result(CALL_ID) | given),
        }

    def reasoning_key(self) -> str:
        """Where it looks for a message's reasoning. The usual key, if nowhere."""
        question, result = self.say("user", D), self.result(CALL_ID)
        for key in (*_REASONING_KEYS, THINKING_PART):
            for saying in ("Wait.", ""):
                calls = with_reasoning(self.calls(CALL_ID, saying=saying), key, B * 2)
                if reads_parts(self.render(question, calls, result), B * 2):
                    return key
        return _REASONING_KEYS[0]

    def say(self, role: str, text: str) -> Fields:
        return {"role": role, "content": [text_part(text)] if self.needs_parts else text}

    def calls(
        self, *ids: str, saying: str = "", arguments: Mapping[str, object] | None = None
    ) -> Fields:
        given = {B: C} if arguments is None else arguments
        written = json.dumps(given) if self.arguments == "text" else given
        function = {"name": TOOL, "arguments": written}
        calls = [{"id": id_, "type": "function", "function": function} for id_ in ids]
        message = self.say("assistant", saying) | {"tool_calls": calls}
        return message | {"content": None} if self.null_beside_calls and not saying else message

    def result(self, id_: str) -> Fields:
        return self.say("tool", A) | {"tool_call_id": id_, "name": TOOL}


def text_part(text: str) -> Fields:
    return {"type": "text", "text": text}


def with_reasoning(message: Fields, key: str, reasoning: str) -> Fields:
    if key != THINKING_PART:
        return message | {key: reasoning}
    content = message["content"] or []
    parts = [text_part(content)] if isinstance(content, str) else content
    return message | {"content": [{"type": "thinking", "thinking": reasoning}, *parts]}


def reads_parts(rendered: str, text: str = A) -> bool:
    # A template that does not know lists prints them as Python or as JSON.
    return text in rendered and f"'{text}'" not in rendered and f'"{text}"' not in rendered
