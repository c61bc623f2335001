"""Detects what a chat template accepts by rendering a few small chats with it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from instep_core.errors import InvalidRequestError
from instep_router.types.messages import Tool, template_tool

Fields = dict[str, Any]  # a message, as a template sees it

_A, _B, _C, _D, _TOOL = "Aq1zx", "Bq2zx", "Cq3zx", "Dq4zx", "Tq5zx"
_CALL_ID = "call00001"
_NULLABLE_TOOL = Tool(
    _TOOL, "", {"type": "object", "properties": {_A: {"type": ["string", "null"]}}}
)
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")


@dataclass(frozen=True, slots=True, kw_only=True)
class TemplateCapabilities:
    """What one chat template accepts. In the notes below, "it" is the template."""

    no_tools: list[Fields] | None
    """The value of `tools` that it takes when there are none."""
    shows_tools: bool
    null_types: bool
    """It can show a tool whose schema has the type `null`."""
    needs_parts: bool
    """Content that is one string is lost or refused."""
    roles_with_parts: frozenset[str]
    image_text: str
    """What it writes for an image part, if anything."""
    roles_with_images: frozenset[str]
    system: Literal["anywhere", "first", "nowhere"]
    system_needs_user_last: bool
    """It drops the system message unless the user speaks last, as Mistral Nemo's does."""
    alternates: bool
    """Two messages of the user, or of the assistant, cannot follow one another."""
    needs_user: bool
    user_first: bool
    """The assistant cannot speak before the user."""
    silence: str
    """The content of an assistant's message that says nothing. Some refuse an empty one."""
    reasoning_key: str
    arguments: Literal["object", "text"] | None
    """How it takes the arguments of earlier tool calls. None if it leaves the calls out."""
    parallel_calls: bool
    short_ids: bool
    """A call's id must be nine letters and digits."""
    results: Literal["role", "field"] | None
    """As messages of the role `tool`, or in the `tool_responses` of the message with the calls."""
    lone_results: bool
    """It shows a result that follows no call."""
    user_after_result: bool


def detect_capabilities(run: Callable[[Fields], str], *, with_tools: bool) -> TemplateCapabilities:
    """`run` renders the variables, and raises InvalidRequestError if the template fails."""
    probe = _Probe(run, with_tools)
    say, shows, render = probe.say, probe.shows, probe.render
    question = say("user", _D)

    with_parts = probe.with_content([_part(_B), _part(_A)])
    roles = {role for role, text in with_parts.items() if _reads_parts(text)}
    pictured = probe.with_content([_part(_A), {"type": "image"}, _part(_B)])
    images = {role: pictured[role].partition(_A)[2].partition(_B)[0] for role in roles}
    image_text = images.get("user", "")

    system: Literal["anywhere", "first", "nowhere"] = "nowhere"
    if shows("system", "system", "user") and shows("user", "assistant", "system", "user"):
        system = "anywhere"
    elif shows("system", "user"):
        system = "first"

    replied = render(say("system", _A), question, say("assistant", _B))
    greeted = render(say("assistant", _A), question)
    call, result = probe.calls(_CALL_ID), probe.result(_CALL_ID)
    answered = render(question, call, result)
    embedded = render(question, call | {"tool_responses": [{"name": _TOOL, "response": _A}]})
    results: Literal["role", "field"] | None = "role" if _A in answered else None
    if _A in embedded and embedded != answered:
        results = "field"
    nameless = say("tool", _A) | {"tool_call_id": "call00002"}
    callless = ([question], [question, say("assistant", _B)])
    long_id = f"call_{_CALL_ID}"
    two_calls = render(
        question, probe.calls(_CALL_ID, "call00002"), result, probe.result("call00002")
    )
    thinking = probe.calls(_CALL_ID, saying="Wait.")
    reasoning_keys = (
        key
        for key in _REASONING_KEYS
        if _B * 2 in render(question, thinking | {key: _B * 2}, result)
    )
    return TemplateCapabilities(
        no_tools=None if with_tools else probe.tools,
        shows_tools=_TOOL in render(question),
        null_types=bool(render(question, tools=[template_tool(_NULLABLE_TOOL)])),
        needs_parts=probe.needs_parts,
        roles_with_parts=frozenset(roles),
        image_text=image_text,
        roles_with_images=frozenset(r for r, text in images.items() if text and text == image_text),
        system=system,
        system_needs_user_last=system == "first" and _D in replied and _A not in replied,
        alternates=not shows("user", "user") or not shows("user", "assistant", "assistant", "user"),
        needs_user=not shows("system") or not render(say("assistant", _A)),
        # With tools, Llama 3 takes the first message for the user's, whatever its role.
        user_first=_A not in greeted or greeted == render(say("user", _A), question),
        silence="" if render(question, say("assistant", ""), question) else " ",
        reasoning_key=next(reasoning_keys, _REASONING_KEYS[0]),
        arguments=probe.arguments,
        parallel_calls=two_calls.count(_C) >= 2 * answered.count(_C),
        short_ids=bool(answered)
        and not render(question, probe.calls(long_id), probe.result(long_id)),
        results=results,
        lone_results=results == "role" and all(_A in render(*chat, nameless) for chat in callless),
        user_after_result=not answered or bool(render(question, call, result, question)),
    )


class _Probe:
    """Writes small chats in the basic forms that the template takes, which it finds first."""

    def __init__(self, run: Callable[[Fields], str], with_tools: bool) -> None:
        self._run = run
        self.tools = [template_tool(Tool(_TOOL, "A tool."))] if with_tools else None
        plain = {"role": "user", "content": _A}
        if not with_tools and not self.render(plain):
            self.tools = []
            if not self.render(plain):
                self.tools = None
        self.needs_parts = _A not in self.render(plain) and _reads_parts(
            self.render({"role": "user", "content": [_part(_A)]})
        )
        self.arguments: Literal["object", "text"] | None
        for self.arguments in ("object", "text", None):
            text = self.render(self.say("user", _D), self.calls(_CALL_ID), self.result(_CALL_ID))
            if _C in text and f"{{'{_B}'" not in text:
                break

    def render(self, *messages: Fields, **variables: object) -> str:
        """Empty if the template refuses them."""
        usual = {"add_generation_prompt": True, "tools": self.tools, "messages": list(messages)}
        try:
            return self._run(usual | variables)
        except InvalidRequestError:
            return ""

    def shows(self, *roles: str) -> bool:
        """Whether messages of these roles all appear, in order."""
        texts = (_A, _B, _C, _D)[: len(roles)]
        places = list(map(self.render(*map(self.say, roles, texts)).find, texts))
        return places[0] >= 0 and places == sorted(places)

    def with_content(self, content: list[Fields]) -> dict[str, str]:
        """For each role, a rendered chat in which a message of that role has `content`."""
        question, given = self.say("user", _D), {"content": content}
        return {
            "system": self.render({"role": "system"} | given, question),
            "user": self.render(question | given),
            "assistant": self.render(question, {"role": "assistant"} | given, question),
            "tool": self.render(question, self.calls(_CALL_ID), self.result(_CALL_ID) | given),
        }

    def say(self, role: str, text: str) -> Fields:
        return {"role": role, "content": [_part(text)] if self.needs_parts else text}

    def calls(self, *ids: str, saying: str = "") -> Fields:
        arguments = f'{{"{_B}": "{_C}"}}' if self.arguments == "text" else {_B: _C}
        function = {"name": _TOOL, "arguments": arguments}
        calls = [{"id": id_, "type": "function", "function": function} for id_ in ids]
        return self.say("assistant", saying) | {"tool_calls": calls}

    def result(self, id_: str) -> Fields:
        return self.say("tool", _A) | {"tool_call_id": id_, "name": _TOOL}


def _part(text: str) -> Fields:
    return {"type": "text", "text": text}


def _reads_parts(rendered: str) -> bool:
    # A template that does not know lists prints them as Python or as JSON.
    return _A in rendered and f"'{_A}'" not in rendered and f'"{_A}"' not in rendered
