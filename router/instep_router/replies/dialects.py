"""How each family of models marks its reasoning and its tool calls, known from its template."""

from dataclasses import dataclass
from typing import Literal

GEMMA_QUOTE = '<|"|>'


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    open: str
    close: str


@dataclass(frozen=True, slots=True)
class CallFormat:
    syntax: Literal["json", "xml", "python", "gemma"]
    open: str
    """Without one, calls can only stand at the start of the reply."""
    close: str
    listed: bool = False
    """One pair of markers holds all the calls, in square brackets."""
    padding: str = ""
    """What the model writes inside and between the markers."""
    arguments_key: str = "arguments"


THINK = ReasoningFormat("<think>", "</think>")
CHANNEL = ReasoningFormat("<|channel>thought", "<channel|>")

HERMES = CallFormat("json", "<tool_call>", "</tool_call>", padding="\n")
XML = CallFormat("xml", "<tool_call>", "</tool_call>", padding="\n")
LLAMA = CallFormat("json", "", "", arguments_key="parameters")
NEMOTRON = CallFormat("json", "<TOOLCALL>", "</TOOLCALL>", listed=True)
LFM2 = CallFormat("python", "<|tool_call_start|>", "<|tool_call_end|>", listed=True)
GEMMA = CallFormat("gemma", "<|tool_call>", "<tool_call|>")

# The first row whose texts are all in the template wins.
_SIGNS = (
    (GEMMA, (GEMMA.open, GEMMA_QUOTE)),
    (LFM2, (LFM2.open,)),
    (LFM2, ("List of tools: ", "<|im_start|>")),
    (NEMOTRON, (NEMOTRON.open,)),
    (XML, (XML.open, "<function=", "<parameter=")),
    (HERMES, (HERMES.open, HERMES.close, '"arguments": ')),
    (LLAMA, ("<|start_header_id|>", '"parameters": ', '{"name": ')),
)


def call_format(template: str) -> CallFormat | None:
    text = template.replace('\\"', '"')
    return next((found for found, signs in _SIGNS if all(sign in text for sign in signs)), None)


def reasoning_format(template: str) -> ReasoningFormat | None:
    return next(
        (found for found in (CHANNEL, THINK) if found.open in template or found.close in template),
        None,
    )
