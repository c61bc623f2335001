"""How each family of models marks its reasoning and its tool calls, known from its template."""

from dataclasses import dataclass, replace
from typing import Literal

GEMMA_QUOTE = '<|"|>'
LLAMA_CALL_TAG = "<|python_tag|>"
NAME_CHARACTERS = "[A-Za-z0-9_.:-]"


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    open: str
    close: str
    channel: str = ""
    """The token that `open` starts with, if blocks may also stand later in the output."""


@dataclass(frozen=True, slots=True)
class CallFormat:
    syntax: Literal["json", "xml", "python", "raw_python", "gemma"]
    open: str
    """Without one, calls can only stand at the start of the output."""
    close: str
    head: str
    """What the calls between the markers start with."""
    listed: bool = False
    """One pair of markers holds all the calls, in square brackets."""
    padding: str = ""
    """What the model writes inside and between the markers."""
    arguments_key: str = "arguments"

    @property
    def openings(self) -> tuple[str, ...]:
        """The texts that announce a call wherever they stand. Qwen3-Coder often skips `open`."""
        if not self.open:
            return ()
        return (self.open, self.head) if self.syntax == "xml" else (self.open,)


THINK = ReasoningFormat("<think>", "</think>")
CHANNEL = ReasoningFormat("<|channel>thought", "<channel|>", "<|channel>")

HERMES = CallFormat("json", "<tool_call>", "</tool_call>", '{"name":', padding="\n")
XML = CallFormat("xml", "<tool_call>", "</tool_call>", "<function=", padding="\n")
LLAMA = CallFormat("json", "", "", "{", arguments_key="parameters")
NEMOTRON = CallFormat("json", "<TOOLCALL>", "</TOOLCALL>", '[{"name":', listed=True)
LFM2 = CallFormat("python", "<|tool_call_start|>", "<|tool_call_end|>", "[", listed=True)
LFM2_RAW = replace(LFM2, syntax="raw_python")
GEMMA = CallFormat("gemma", "<|tool_call>", "<tool_call|>", "call:")

# The first row whose texts are all in the template wins.
_SIGNS = (
    (GEMMA, (GEMMA.open, GEMMA_QUOTE)),
    (LFM2_RAW, (LFM2.open, '"\'" + arg_value + "\'"')),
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
