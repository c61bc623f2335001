"""Detects what a chat template accepts by rendering a few small chats with it."""

from dataclasses import dataclass
from typing import Literal

from instep_router.prompts.chat.probe import (
    CALL_ID,
    OTHER_CALL_ID,
    TOOL,
    A,
    B,
    C,
    D,
    Fields,
    Probe,
    Run,
    reads_parts,
    text_part,
    with_reasoning,
)
from instep_router.types.messages import Tool, template_tool

IdRule = Literal["any", "short", "count_in_chat", "count_in_reply"]


@dataclass(frozen=True, slots=True, kw_only=True)
class TemplateCapabilities:
    """What one chat template accepts. In the notes below, "it" is the template."""

    no_tools: list[Fields] | None
    """The value of `tools` that it takes when there are none."""
    shows_tools: bool
    null_types: bool
    """It can show a tool whose schema has the type `null`."""
    needs_full_schemas: bool
    """It fails on a parameter that lacks `description` or, as an object, `additionalProperties`."""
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
    null_beside_calls: bool
    """It writes calls only if their message's content is null."""
    text_beside_calls: bool
    """It writes the calls of a message that also has text."""
    reasoning_beside_text: bool
    """A message with calls may have both."""
    ids: IdRule
    """A call's id: nine letters and digits if short, and `functions.NAME:COUNT` if counted."""
    results: Literal["role", "field"] | None
    """As messages of the role `tool`, or in the `tool_responses` of the message with the calls."""
    lone_results: bool
    """It shows a result that follows no call."""
    user_after_result: bool
    after_results: str = ""
    """What the user adds to results that stand in the user's message."""


def detect_capabilities(run: Run, *, with_tools: bool) -> TemplateCapabilities:
    probe = Probe(run, with_tools)
    say, shows, render = probe.say, probe.shows, probe.render
    question = say("user", D)

    with_parts = probe.with_content([text_part(B), text_part(A)])
    roles = {role for role, text in with_parts.items() if reads_parts(text)}
    pictured = probe.with_content([text_part(A), {"type": "image"}, text_part(B)])
    images = {role: pictured[role].partition(A)[2].partition(B)[0] for role in roles}
    image_text = images.get("user", "")

    system: Literal["anywhere", "first", "nowhere"] = "nowhere"
    if shows("system", "system", "user") and shows("user", "assistant", "system", "user"):
        system = "anywhere"
    elif shows("system", "user"):
        system = "first"

    replied = render(say("system", A), question, say("assistant", B))
    greeted = render(say("assistant", A), question)
    call, result = probe.calls(CALL_ID), probe.result(CALL_ID)
    answered = render(question, call, result)
    embedded = render(question, call | {"tool_responses": [{"name": TOOL, "response": A}]})
    results: Literal["role", "field"] | None = "role" if A in answered else None
    if A in embedded and embedded != answered:
        results = "field"
    nameless = say("tool", A) | {"tool_call_id": OTHER_CALL_ID}
    callless = ([question], [question, say("assistant", B)])
    two_calls = render(
        question, probe.calls(CALL_ID, OTHER_CALL_ID), result, probe.result(OTHER_CALL_ID)
    )
    reasoning_key, talking = probe.reasoning_key(), probe.calls(CALL_ID, saying="Wait.")
    with_text = render(question, talking, result)

    def shows_parameter(**schema: object) -> bool:
        tool = Tool(TOOL, "", {"type": "object", "properties": {A: schema}})
        return bool(render(question, tools=[template_tool(tool)]))

    return TemplateCapabilities(
        no_tools=None if with_tools else probe.tools,
        shows_tools=TOOL in render(question),
        null_types=shows_parameter(type=["string", "null"], description=""),
        needs_full_schemas=not shows_parameter(type="string")
        and shows_parameter(type="string", description=""),
        needs_parts=probe.needs_parts,
        roles_with_parts=frozenset(roles),
        image_text=image_text,
        roles_with_images=frozenset(r for r, text in images.items() if text and text == image_text),
        system=system,
        system_needs_user_last=system == "first" and D in replied and A not in replied,
        alternates=not shows("user", "user") or not shows("user", "assistant", "assistant", "user"),
        needs_user=not shows("system") or not render(say("assistant", A)),
        # With tools, Llama 3 takes the first message for the user's, whatever its role.
        user_first=A not in greeted or greeted == render(say("user", A), question),
        silence="" if render(question, say("assistant", ""), question) else " ",
        reasoning_key=reasoning_key,
        arguments=probe.arguments,
        parallel_calls=two_calls.count(C) >= 2 * answered.count(C),
        null_beside_calls=probe.null_beside_calls,
        text_beside_calls=C in with_text or C not in answered,
        reasoning_beside_text=not with_text
        or bool(render(question, with_reasoning(talking, reasoning_key, B), result)),
        ids=_id_rule(probe),
        results=results,
        lone_results=results == "role" and all(A in render(*chat, nameless) for chat in callless),
        user_after_result=not answered or bool(render(question, call, result, question)),
    )


def _id_rule(probe: Probe) -> IdRule:
    question = probe.say("user", D)

    def rounds(*ids: str) -> str:
        messages = (turn for id_ in ids for turn in (probe.calls(id_), probe.result(id_)))
        return probe.render(question, *messages).rpartition(D)[2]

    text = rounds(CALL_ID, OTHER_CALL_ID)
    if text.count(f"functions.{TOOL}:0") > 1 and f"functions.{TOOL}:1" not in text:
        return "count_in_reply"
    call = text.partition(C)[0]
    if C in text and CALL_ID in call and TOOL not in call:
        return "count_in_chat"
    return "short" if rounds(CALL_ID) and not rounds(f"call_{CALL_ID}") else "any"
