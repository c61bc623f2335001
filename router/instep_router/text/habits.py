"""Learns what a chat template accepts by rendering a few small chats with it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from instep_core.errors import InvalidRequestError
from instep_router.text.messages import Tool, template_tool

Fields = dict[str, Any]  # a message, as a template sees it

_A, _B, _C, _D, _TOOL = "Aq1zx", "Bq2zx", "Cq3zx", "Dq4zx", "Tq5zx"
_CALL_ID = "call00001"  # Some templates insist on nine characters.


@dataclass(frozen=True, slots=True, kw_only=True)
class Habits:
    needs_parts: bool
    """Content that is one string is lost or refused."""
    roles_with_parts: frozenset[str]
    image_text: str
    """What it writes for an image part, if anything."""
    system: Literal["anywhere", "first", "nowhere"]
    shows_tools: bool
    arguments: Literal["object", "text"] | None
    """How it takes the arguments of earlier tool calls. None if it leaves the calls out."""


def learn_habits(run: Callable[[Fields], str]) -> Habits:
    """`run` renders the variables, and raises InvalidRequestError if the template fails."""
    tools = [template_tool(Tool(_TOOL, "A tool."))]
    usual: Fields = {"add_generation_prompt": True}

    def render(*messages: Fields, **variables: object) -> str:
        try:
            return run(usual | variables | {"messages": list(messages)})
        except InvalidRequestError:
            return ""

    def part(text: str) -> Fields:
        return {"type": "text", "text": text}

    def reads_parts(rendered: str) -> bool:
        # A template that does not know lists prints them as Python or as JSON.
        return _A in rendered and f"'{_A}'" not in rendered and f'"{_A}"' not in rendered

    def user(content: object) -> Fields:
        return {"role": "user", "content": content}

    if not render(user(_A)) and render(user(_A), tools=tools):
        usual["tools"] = tools
    needs_parts = _A not in render(user(_A)) and reads_parts(render(user([part(_A)])))

    def say(role: str, text: str) -> Fields:
        return {"role": role, "content": [part(text)] if needs_parts else text}

    def keeps_order(*roles: str) -> bool:
        texts = (_A, _B, _C, _D)[: len(roles)]
        places = list(map(render(*map(say, roles, texts)).find, texts))
        return places[0] >= 0 and places == sorted(places)

    def shows_call(arguments: object) -> bool:
        function = {"name": _TOOL, "arguments": arguments}
        calls = [{"id": _CALL_ID, "type": "function", "function": function}]
        rendered = render(
            say("user", _D),
            say("assistant", "") | {"tool_calls": calls},
            say("tool", _D) | {"tool_call_id": _CALL_ID, "name": _TOOL},
            tools=tools,
        )
        return _C in rendered and f"{{'{_B}'" not in rendered

    question = say("user", _B)
    chats_with_parts = {
        "system": [{"role": "system", "content": [part(_A)]}, question],
        "user": [user([part(_A)])],
        "assistant": [question, {"role": "assistant", "content": [part(_A)]}, question],
    }
    roles = {role for role, chat in chats_with_parts.items() if reads_parts(render(*chat))}
    pictured = render(user([part(_A), {"type": "image"}, part(_B)])) if "user" in roles else ""

    system: Literal["anywhere", "first", "nowhere"] = "nowhere"
    if keeps_order("system", "system", "user") and keeps_order(
        "user", "assistant", "system", "user"
    ):
        system = "anywhere"
    elif _A in render(say("system", _A), question):
        system = "first"
    arguments: Literal["object", "text"] | None = None
    if shows_call({_B: _C}):
        arguments = "object"
    elif shows_call(f'{{"{_B}": "{_C}"}}'):
        arguments = "text"
    return Habits(
        needs_parts=needs_parts,
        roles_with_parts=frozenset(roles),
        image_text=pictured.partition(_A)[2].partition(_B)[0],
        system=system,
        shows_tools=_TOOL in render(question, tools=tools),
        arguments=arguments,
    )
