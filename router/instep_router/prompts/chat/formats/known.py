"""The formats that no sample can show, since their templates never write what the model does."""

import re
from dataclasses import replace

from instep_router.prompts.chat.formats.description import (
    NAME,
    CallFormat,
    CallKeys,
    ContentFormat,
    ReasoningFormat,
    ReplyFormat,
)

LLAMA_CALL_TAG = "<|python_tag|>"
"""Llama 3 may write it before a call, although its template does not."""

CHANNEL = ReasoningFormat("<|channel>thought", "<channel|>", "<|channel>")
_THINK = ReasoningFormat("<think>", "</think>")

_JSON_CALL = f'{{"name": "{NAME}", "arguments": '
HERMES = CallFormat(
    syntax="json",
    open="<tool_call>",
    start=f"\n{_JSON_CALL}",
    end="}\n",
    close="</tool_call>",
    separator="\n",
    keys=CallKeys(),
)
GENERIC = replace(HERMES, always_held=True)
"""For a model whose template knows no calls. Most have seen Hermes's format somewhere."""
GRANITE_3 = CallFormat(
    syntax="json",
    open="<|tool_call|>",
    other_opens=("<tool_call>",),
    lead="[",
    start=_JSON_CALL,
    end="}",
    trail="]",
    separator=", ",
    shared=True,
    keys=CallKeys(),
)
LFM2 = CallFormat(
    syntax="python",
    open="<|tool_call_start|>",
    lead="[",
    start=NAME,
    trail="]",
    close="<|tool_call_end|>",
    separator=", ",
    shared=True,
)

# The first row whose texts are all in the template wins.
_SIGNS = (
    (LFM2, (LFM2.open,)),
    (LFM2, ("List of tools: ", "<|im_start|>")),
    (GRANITE_3, (GRANITE_3.open,)),
    (HERMES, (HERMES.open,)),
)
_REASONING_SIGNS = (
    (CHANNEL, CHANNEL.open),
    (CHANNEL, CHANNEL.close),
    (ReasoningFormat("<|inner_prefix|>", "<|inner_suffix|>"), "<|inner_prefix|>"),  # Apertus
    (_THINK, _THINK.open),
    (_THINK, "<beginning_of_sentence>ai name="),  # MiniMax-M1
)
_CLOSING_TAG = re.compile(r"</(?:\w+:)?think(?:ing)?>|\[/THINK\]")


class Harmony:
    """The markers of gpt-oss's messages: `START role CHANNEL name MESSAGE text END`."""

    START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
    END = "<|end|>"
    """Ends one message, never the reply."""
    STOPS = ("<|call|>", "<|return|>")
    NEXT = f"{START}assistant"
    RECIPIENT = "to=functions."
    MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, *STOPS)


HARMONY = ReplyFormat(
    reasoning=ReasoningFormat(
        f"{Harmony.CHANNEL}analysis{Harmony.MESSAGE}", Harmony.END, Harmony.CHANNEL
    ),
    calls=CallFormat(
        syntax="json",
        open=f"{Harmony.CHANNEL}commentary {Harmony.RECIPIENT}",
        start=f"{NAME} {Harmony.CONSTRAIN}json{Harmony.MESSAGE}",
    ),
    harmony=True,
)


def is_harmony(source: str) -> bool:
    return all(text in source for text in (Harmony.START, Harmony.CHANNEL, Harmony.MESSAGE))


def asked_calls(source: str) -> CallFormat:
    """For a template that writes no calls: the format that its text asks for, or else GENERIC."""
    return next((form for form, signs in _SIGNS if all(sign in source for sign in signs)), GENERIC)


def mentioned_content(source: str) -> ContentFormat | None:
    """When it thinks, Granite 3.3 is asked to put tags around its answer."""
    tags = ("<response>", "</response>")
    return ContentFormat(closings=tags) if "".join(tags) in source else None


def mentioned_reasoning(source: str) -> ReasoningFormat | None:
    """For a template that writes no reasoning: the markers that its text mentions or implies."""
    known = next((form for form, sign in _REASONING_SIGNS if sign in source), None)
    if known is not CHANNEL and (closing := _CLOSING_TAG.search(source)):
        return ReasoningFormat(closing[0].replace("/", "", 1), closing[0])
    return known
