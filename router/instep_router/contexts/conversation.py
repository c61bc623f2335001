"""Appends messages to tokens, as the chat template would have written the whole conversation.

A template renders only whole conversations, and a context keeps no messages. So new messages are
rendered after stand-ins for the earlier ones, and all that follows the last stand-in's content is
appended.
"""

import re
from dataclasses import replace

from instep_core.errors import InvalidRequestError
from instep_core.tokenization.tokenizer import Tokenizer
from instep_router.contexts.context import OPENING, StoredContext, TurnSpan
from instep_router.prompts.chat.tool_rounds import result_as_text
from instep_router.router import Router
from instep_router.types.messages import Message, ToolCall
from instep_router.types.request import Chat, Encoded

# Tokenizers seldom join a digit to what follows it.
_MARK = "stand-in 7391"
_QUESTION = Message("user", "earlier")
_CALL = ToolCall("standin00", "earlier", "{}")
_STAND_INS = {
    "system": (Message("system", _MARK),),
    "user": (Message("user", _MARK),),
    "assistant": (_QUESTION, Message("assistant", _MARK)),
    "tool": (
        _QUESTION,
        Message("assistant", None, tool_calls=(_CALL,)),
        Message("tool", _MARK, tool_call_id=_CALL.id),
    ),
}


async def append_messages(router: Router, context: StoredContext, chat: Chat) -> StoredContext:
    if _final_role(context) == OPENING:
        context = context.truncated(context.turns[-1].start)  # The assistant said nothing.
    if context.tokens:
        context, rendered, skip = await _render_after(router, context, chat)
    else:
        rendered, skip = await router.codec.encode(chat), 0

    whole = context.extended(rendered, skip)
    end = whole.length
    if chat.add_generation_prompt:
        opening = await _opening(router, chat)
        if rendered.tokens[len(rendered.tokens) - len(opening) :] == opening:
            end -= len(opening)
    role = chat.messages[-1].role
    turns = (
        TurnSpan(context.length, end, role if role in _STAND_INS else "system"),
        TurnSpan(end, whole.length, OPENING),
    )
    return replace(whole, turns=whole.turns + tuple(t for t in turns if t.start < t.end))


def _final_role(context: StoredContext) -> str:
    """Empty unless the template wrote the context's last token."""
    ended = context.turns and context.turns[-1].end == context.length
    return context.turns[-1].role if ended else ""


async def _render_after(
    router: Router, context: StoredContext, chat: Chat
) -> tuple[StoredContext, Encoded, int]:
    """The context to go on from, a rendering, and how many of its tokens the context has."""
    if chat.tool_use.tools:
        raise InvalidRequestError(
            f"tools belong at a conversation's start, but the context holds {context.length} "
            "tokens. Send them only with its first messages.",
            "tools",
        )
    role = _final_role(context)
    stand_ins = _STAND_INS.get(role, _STAND_INS["assistant"])
    try:
        rendered = await router.codec.encode(replace(chat, messages=stand_ins + chat.messages))
    except InvalidRequestError as error:
        raise _renumbered(error, len(stand_ins)) from None
    if chat.messages[0].role == "tool":
        await _require_shown_result(router, stand_ins, chat)
    alone = await router.codec.encode(
        replace(chat, messages=stand_ins, add_generation_prompt=False)
    )

    start = _after_mark(router.tokenizer, rendered.tokens)
    closing = alone.tokens[_after_mark(router.tokenizer, alone.tokens) :]
    kept = _shared(closing, rendered.tokens[start:])
    closing, undone = closing[:kept], closing[kept:]
    if role in _STAND_INS:  # The template has closed that message.
        if undone and context.tokens[-len(undone) :] == undone:
            # The new messages go on in its turn, as a second result does in Qwen's template.
            context = context.truncated(context.length - len(undone))
        return context, rendered, start + len(closing)
    written = next((n for n in range(len(closing), 0, -1) if context.tokens[-n:] == closing[:n]), 0)
    if not written and closing and context.tokens[-1] in router.tokenizer.end_token_ids:
        # The answer ended with another end token than the one that the template closes it with.
        context = context.truncated(context.length - 1)
    return context, rendered, start + written


async def _require_shown_result(router: Router, stand_ins: tuple[Message, ...], chat: Chat) -> None:
    result = replace(chat.messages[0], content="result")
    forms = (result, result_as_text(result))
    one, other = [await router.codec.encode(replace(chat, messages=(*stand_ins, m))) for m in forms]
    if one == other:
        raise InvalidRequestError(
            "This model's chat template shows a tool's result only beside its call. Truncate the "
            "context to before the call, and append the assistant's message with its tool_calls "
            "together with the results.",
            "messages[0]",
        )


async def _opening(router: Router, chat: Chat) -> tuple[int, ...]:
    asked = replace(chat, messages=(_QUESTION,))
    opened = (await router.codec.encode(asked)).tokens
    closed = (await router.codec.encode(replace(asked, add_generation_prompt=False))).tokens
    return opened[_shared(opened, closed) :]


def _after_mark(tokenizer: Tokenizer, tokens: tuple[int, ...]) -> int:
    mark, tail = _MARK.encode(), b""
    for count, token in enumerate(tokens, 1):
        tail = tail[-len(mark) :] + tokenizer.token_bytes(token)
        if mark in tail:
            return count
    raise InvalidRequestError(
        "This model's chat template cannot go on from the message that the context ends with. "
        "Reset the context, and append the whole conversation at once.",
        "messages",
    )


def _shared(one: tuple[int, ...], other: tuple[int, ...]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def _renumbered(error: InvalidRequestError, stand_ins: int) -> InvalidRequestError:
    def shift(text: str) -> str:
        return re.sub(r"^messages\[(\d+)", lambda m: f"messages[{int(m[1]) - stand_ins}", text)

    return type(error)(shift(str(error)), error.field and shift(error.field))
