"""The options of a chat that steer its template: reasoning effort, and a message left open."""

from dataclasses import replace

from instep_core.errors import InvalidRequestError, quote
from instep_router.types.messages import Message

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def thinking_switches(on: bool) -> dict[str, object]:
    """The template variables that turn thinking on or off."""
    return dict.fromkeys(("enable_thinking", "thinking"), on)


def effort_variables(effort: str | None) -> dict[str, object]:
    """The template variables that stand for an effort. A template ignores those that it lacks."""
    if effort is None:
        return {}
    if effort not in EFFORTS:
        raise InvalidRequestError(
            f"reasoning_effort is {quote(effort)}; expected one of {', '.join(EFFORTS)}.",
            "reasoning_effort",
        )
    switches = thinking_switches(effort != "none")
    # Templates that take a level do not know `none`: they would print it, or refuse it.
    return switches if effort == "none" else switches | {"reasoning_effort": effort}


def opens_turn(add_generation_prompt: bool | None, continue_final_message: bool) -> bool:
    """Whether the template opens a new turn. None is for a caller who did not say."""
    if add_generation_prompt and continue_final_message:
        raise _cannot_continue("so is add_generation_prompt, which opens a new message")
    return add_generation_prompt is not False and not continue_final_message


def with_end_flag(message: Message, flag: str) -> Message:
    """The message with `flag` where it is to go on: in its reasoning, if it has no text yet."""
    if message.tool_calls:
        raise _cannot_continue("the last message has tool calls; expected one that ends in text")
    flag += " "  # Shows whether the template trims.
    if _only_reasoning(message):
        return replace(message, reasoning_content=f"{message.reasoning_content}{flag}")
    if not isinstance(message.content, tuple):
        return replace(message, content=message.text + flag)
    *parts, last = message.content or ("",)
    ending = (last + flag,) if isinstance(last, str) else (last, flag)
    return replace(message, content=(*parts, *ending))


def before_end_flag(text: str, flag: str) -> str:
    """Where a template trims messages, the model never saw one end in white space."""
    before, found, after = text.rpartition(flag)
    if not found or flag in before:
        raise InvalidRequestError(
            "The last message cannot be continued, since the model's chat template leaves its end "
            "out or repeats it.",
            "continue_final_message",
        )
    return before if after.startswith(" ") else before.rstrip()


def last_reasoning_marker(message: Message, opening: str, closing: str) -> str:
    """The marker that holds at the end of a message that is left open. Nothing for an empty one."""
    text = message.text
    if _only_reasoning(message) or (text.lstrip().startswith(opening) and closing not in text):
        return opening
    return closing if text else ""


def _only_reasoning(message: Message) -> bool:
    return bool(message.reasoning_content) and not message.text


def _cannot_continue(reason: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"continue_final_message is set, but {reason}.", "continue_final_message"
    )
