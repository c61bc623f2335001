"""Reshapes earlier tool calls and their results into what one template accepts."""

import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from instep_router.prompts.chat.capabilities import TemplateCapabilities
from instep_router.prompts.chat.history import IndexedMessage, joined
from instep_router.types.messages import Message, Part, ToolCall

_SHORT_ID = re.compile("[A-Za-z0-9]{9}")


def arrange_rounds(
    entries: Sequence[IndexedMessage], capabilities: TemplateCapabilities
) -> list[IndexedMessage]:
    """A round is the assistant's calls, and the results that follow them."""
    arranged: list[IndexedMessage] = []
    calls: IndexedMessage | None = None
    names: dict[str | None, str] = {}
    made = 0
    for kind, group in groupby(entries, _kind):
        run = list(group)
        if calls:
            arranged += _round(calls, run if kind == "results" else [], capabilities, made)
            made += len(calls.message.tool_calls)
        elif kind == "results":
            opens = all(entry.message.role == "system" for entry in arranged)
            arranged += _lone_results(run, names, capabilities, opens)
        if kind == "other":
            arranged += run
        # Some clients keep each of a reply's calls in a message of its own.
        calls = joined(run) if kind == "calls" else None
        names |= {call.id: call.name for entry in run for call in entry.message.tool_calls}
    return arranged + (_round(calls, [], capabilities, made) if calls else [])


def result_as_text(result: Message) -> Message:
    """A result as the user would report it, for a template that cannot show it in its place."""
    label = f"Result of the tool {result.name}:" if result.name else "Result of a tool:"
    return Message("user", (label, *result.parts) if result.images else f"{label}\n{result.text}")


def _kind(entry: IndexedMessage) -> str:
    if entry.message.tool_calls:
        return "calls"
    return "results" if entry.message.role == "tool" else "other"


def _lone_results(
    results: list[IndexedMessage],
    names: dict[str | None, str],
    capabilities: TemplateCapabilities,
    opens_chat: bool,
) -> list[IndexedMessage]:
    """Their calls were trimmed from the history, or another message came between."""
    named = [
        IndexedMessage(replace(m, name=m.name or names.get(m.tool_call_id)), last)
        for m, last in results
    ]
    # Templates with tools open a result's turn by looking at the message before it.
    if not capabilities.lone_results or (opens_chat and capabilities.arguments):
        return [_reported(named)]
    texts, images = _without_images(named, "tool" in capabilities.roles_with_images)
    return [
        _with_id(result, result.message.tool_call_id, capabilities) for result in texts
    ] + images


def _round(
    asking: IndexedMessage,
    results: list[IndexedMessage],
    capabilities: TemplateCapabilities,
    earlier_calls: int,
) -> list[IndexedMessage]:
    calls = asking.message.tool_calls
    answers = _match(calls, [result.message for result in results])
    results = list(results)
    for call, place in answers.items():
        message, last = results[place]
        results[place] = IndexedMessage(
            replace(message, name=message.name or calls[call].name), last
        )
    # Most templates show no ids, so the model can pair results with calls only by their order.
    answered = sorted(answers)
    order = [answers[call] for call in answered]
    order += sorted(set(range(len(results))).difference(order))
    calls = _with_distinct_ids(
        [calls[i] for i in answered] + [c for i, c in enumerate(calls) if i not in answers],
        capabilities,
        earlier_calls,
    )
    message = replace(asking.message, tool_calls=calls)
    if not (capabilities.arguments and capabilities.results):
        asked = IndexedMessage(message, asking.last)
        results, after = _without_images(results, order == sorted(order))
        reported = [_reported([results[place] for place in order])] if results else []
        if reported and capabilities.after_results:
            note = IndexedMessage(Message("user", capabilities.after_results))
            reported = [joined([*reported, note])]
        return [asked, *reported, *after]

    spare = len(results) > len(answers) and not capabilities.lone_results
    in_place = capabilities.results == "role" and "tool" in capabilities.roles_with_images
    results, after = _without_images(results, in_place and order == sorted(order) and not spare)
    results = [results[place] for place in order]
    if spare:
        results, after = results[: len(answers)], [_reported(results[len(answers) :]), *after]
    ids = [call.id for call in calls[: len(answers)]]
    ids += [result.message.tool_call_id or "" for result in results[len(answers) :]]
    results = [
        _with_id(result, id_, capabilities) for result, id_ in zip(results, ids, strict=True)
    ]
    if capabilities.parallel_calls:
        return [IndexedMessage(message, asking.last), *results, *after]
    return [*_one_at_a_time(IndexedMessage(message, asking.last), results), *after]


def _match(calls: Sequence[ToolCall], results: Sequence[Message]) -> dict[int, int]:
    """From a call's index to its result's: by id, then by the tool's name, then in order."""
    answers: dict[int, int] = {}
    for call_keys, result_keys in (
        ([call.id or None for call in calls], [result.tool_call_id for result in results]),
        ([call.name for call in calls], [result.name for result in results]),
        ([""] * len(calls), [""] * len(results)),
    ):
        taken = set(answers.values())
        waiting: dict[str | None, deque[int]] = defaultdict(deque)
        for index, key in enumerate(call_keys):
            if key is not None and index not in answers:
                waiting[key].append(index)
        for place, key in enumerate(result_keys):
            if place not in taken and waiting[key]:
                answers[waiting[key].popleft()] = place
    return answers


def _with_distinct_ids(
    calls: Sequence[ToolCall], capabilities: TemplateCapabilities, earlier_calls: int
) -> tuple[ToolCall, ...]:
    """Templates find a result's call by its id, which some clients leave empty or repeat."""
    ids = [call.id for call in calls]
    if capabilities.ids in ("count_in_chat", "count_in_reply"):
        first = earlier_calls if capabilities.ids == "count_in_chat" else 0
        ids = [f"functions.{call.name}:{count}" for count, call in enumerate(calls, first)]
    elif len(set(ids) - {""}) < len(ids):
        ids = [f"call{index:05}" for index in range(len(ids))]
    return tuple(
        replace(c, id=_fitted(id_, capabilities)) for c, id_ in zip(calls, ids, strict=True)
    )


def _with_id(
    result: IndexedMessage, id_: str | None, capabilities: TemplateCapabilities
) -> IndexedMessage:
    if id_ is None and capabilities.ids != "short":
        return result
    return IndexedMessage(
        replace(result.message, tool_call_id=_fitted(id_ or "", capabilities)), result.last
    )


def _fitted(id_: str, capabilities: TemplateCapabilities) -> str:
    if capabilities.ids != "short" or _SHORT_ID.fullmatch(id_):
        return id_
    return hashlib.sha256(id_.encode(errors="surrogatepass")).hexdigest()[:9]


def _one_at_a_time(
    asking: IndexedMessage, results: Sequence[IndexedMessage]
) -> Iterator[IndexedMessage]:
    first, *others = asking.message.tool_calls
    yield IndexedMessage(replace(asking.message, tool_calls=(first,)), asking.last)
    for index, call in enumerate(others):
        yield from results[index : index + 1]
        yield IndexedMessage(Message("assistant", None, tool_calls=(call,)))
    yield from results[len(others) :]


def _without_images(
    results: list[IndexedMessage], keep: bool
) -> tuple[list[IndexedMessage], list[IndexedMessage]]:
    """The results' texts, and a user's message with their images in the request's order."""
    parts: list[Part] = []
    for message, _ in results:
        if message.images:
            parts += [f"From the tool {message.name}:" if message.name else "From a tool:"]
            parts += message.images
    if keep or not parts:
        return results, []
    texts = [
        IndexedMessage(replace(message, content=message.text), last) for message, last in results
    ]
    return texts, [IndexedMessage(Message("user", tuple(parts)))]


def _reported(results: Sequence[IndexedMessage]) -> IndexedMessage:
    return joined([IndexedMessage(result_as_text(message), last) for message, last in results])
