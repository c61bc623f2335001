"""Decides, for one prompt, which grammar the output follows and how it is parsed."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace

from instep_core.errors import InvalidRequestError, RequestTooLargeError
from instep_core.tokenization.tokenizer import Tokenizer
from instep_router.outputs.detokenizer import Detokenizer, named_specials
from instep_router.outputs.format import OutputFormat
from instep_router.outputs.grammar.compiler import CompilerPool
from instep_router.outputs.grammar.spec import GrammarSpec
from instep_router.outputs.parsing.parser import OutputParser
from instep_router.outputs.processor import OutputProcessor
from instep_router.prompts.chat.chat import ChatTemplate
from instep_router.prompts.chat.controls import last_reasoning_marker
from instep_router.prompts.chat.formats.description import (
    GEMMA_QUOTE,
    NAME_CHARACTERS,
    CallFormat,
    ReplyFormat,
)
from instep_router.prompts.chat.formats.known import LLAMA_CALL_TAG, Harmony
from instep_router.types.messages import Message
from instep_router.types.output_spec import MAX_TOOLS, Structure, ToolUse

_NAME = re.compile(f"{NAME_CHARACTERS}{{1,128}}")
_TAIL_TOKENS = 48  # Enough for a marker that is spelled byte by byte.


@dataclass(frozen=True, slots=True)
class OutputPlan:
    """How one prompt's output is constrained and parsed."""

    tokenizer: Tokenizer
    output_format: OutputFormat
    markers: frozenset[int]
    """Special tokens that the parser must see."""
    grammar: str | None = None

    def processor(
        self,
        *,
        stop: Sequence[str] = (),
        prompt: Sequence[int] = (),
        include_stop: bool = False,
        skip_special: bool = True,
        min_tokens: int = 0,
    ) -> OutputProcessor:
        """Stop strings skip the reasoning, except those that name a special token or its end."""
        anywhere = list(stop)
        if form := self.output_format.reasoning:
            signs = (form.close, *named_specials(self.tokenizer, tuple(stop)))
            anywhere = [text for text in stop if any(sign in text for sign in signs)]
        in_answer = [text for text in stop if text not in anywhere]
        shown = self.markers if skip_special else self.tokenizer.special_ids
        text = Detokenizer(
            self.tokenizer, stop=anywhere, prompt=prompt, shown=shown, include_stop=include_stop
        )
        parser = OutputParser(self.output_format, in_answer, include_stop=include_stop)
        return OutputProcessor(text, parser, min_tokens=min_tokens, include_stop=include_stop)


class OutputPlanner:
    """Makes an `OutputPlan` for each prompt, from the chat template's formats."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._reply = reply = template.reply_format
        self._text_markers = _special_markers(tokenizer, replace(reply, calls=None))
        self._all_markers = _special_markers(tokenizer, reply)
        self._compiler = CompilerPool()

    async def plan(
        self,
        prompt: Sequence[int],
        *,
        tool_use: ToolUse | None = None,
        structure: Structure | None = None,
        continued: Message | None = None,
    ) -> OutputPlan:
        """Without `tool_use`, the prompt is not a chat, and the whole output is content.

        `continued` is the message inside which the prompt ends, if it does.
        """
        tail = self._tokenizer.decode(prompt[-_TAIL_TOKENS:], skip_special=False).rstrip()
        if continued and (form := self._reply.reasoning):
            tail = last_reasoning_marker(continued, form.open, form.close) or tail
        if tool_use:
            _check_tools(tool_use)
            tool_use = tool_use.narrowed()
        output_format, markers = OutputFormat(), {}
        if tool_use:
            output_format = self._format(tail, tool_use, structure, continued)
            markers = self._all_markers if output_format.calls else self._text_markers
        shown = frozenset(token for text, token in markers.items() if text != LLAMA_CALL_TAG)
        plan = OutputPlan(self._tokenizer, output_format, shown)
        held = output_format.calls and output_format.calls.always_held
        if not (structure or held or (tool_use and (tool_use.forced or tool_use.strict))):
            return plan
        thinks = _may_think(output_format, tail)
        # Tools that are not offered have not been checked, and may nest too deep to be sent.
        use = replace(tool_use, tools=tool_use.offered) if tool_use else ToolUse()
        spec = GrammarSpec(output_format, markers, thinks, use, structure)
        return replace(plan, grammar=await self._compiler.compile(spec))

    def close(self) -> None:
        self._compiler.close()

    def _format(
        self, tail: str, use: ToolUse, structure: Structure | None, continued: Message | None
    ) -> OutputFormat:
        reply = self._reply
        if use.offered and reply.calls is None:
            raise InvalidRequestError(
                "The model's chat template writes tool calls in a format that this server cannot "
                "read. Leave out tools, or start the server with another --chat-template.",
                "tools",
            )
        reasoning_open = reply.reasoning is not None and tail.endswith(reply.reasoning.open)
        opening = reply.content.open.rstrip()
        in_text = bool(continued and continued.text) or (bool(opening) and tail.endswith(opening))
        return OutputFormat(
            reasoning=reply.reasoning,
            reasoning_open=reasoning_open,
            continued=continued is not None,
            content=reply.content,
            content_open=in_text and not reasoning_open and bool(opening or reply.harmony),
            harmony=reply.harmony,
            calls=reply.calls if use.offered else None,
            tools=use.offered,
            one_call=use.name is not None or not use.parallel,
            structured=structure is not None,
        )


def _may_think(output_format: OutputFormat, tail: str) -> bool:
    """Not if the prompt has closed the reasoning."""
    if (form := output_format.reasoning) is None:
        return False
    # Where the reasoning is a message of its own, every message may end as it does.
    in_messages = output_format.content.open and not output_format.content_open
    return not tail.endswith(form.open + form.close if in_messages else form.close)


def _special_markers(tokenizer: Tokenizer, reply: ReplyFormat) -> dict[str, int]:
    """The special tokens that replies in this format are made of."""
    texts = list(_strings(astuple(reply)))
    texts += Harmony.MARKERS if reply.harmony else ()
    texts += _unwritten_markers(reply.calls) if reply.calls else ()
    joined = "\0".join(texts)
    return {text: token for text, token in tokenizer.special_tokens.items() if text in joined}


def _unwritten_markers(form: CallFormat) -> Iterator[str]:
    if form.syntax == "gemma":
        yield GEMMA_QUOTE
    if not form.open:  # The parser skips it, but a grammar has to allow it.
        yield LLAMA_CALL_TAG


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple):
        yield from (text for item in value for text in _strings(item))


def _check_tools(use: ToolUse) -> None:
    if len(use.tools) > MAX_TOOLS:
        raise RequestTooLargeError(
            f"tools has {len(use.tools)} items; the limit is {MAX_TOOLS}.", "tools"
        )
    names = set()
    for index, tool in enumerate(use.tools):
        field = tool.path(index, "name")
        if not _NAME.fullmatch(tool.name):
            raise InvalidRequestError(
                f"{field} is {tool.name[:40]!r}; expected 1 to 128 letters, digits or _ . : -",
                field,
            )
        if tool.name in names:
            raise InvalidRequestError(
                f"{field} is {tool.name!r} again; expected a name of its own.", field
            )
        names.add(tool.name)
    if unknown := [name for name in use.allowed or () if name not in names]:
        raise InvalidRequestError(
            f"tool_choice allows {unknown[0][:40]!r}; expected the name of one of the tools.",
            "tool_choice",
        )
    if use.allowed is not None:
        names = set(use.allowed)
        if use.forced and not names:
            raise InvalidRequestError(
                "tool_choice demands a call, but allows no tool. Allow at least one.", "tool_choice"
            )
    if use.forced and not names:
        raise InvalidRequestError(
            "tool_choice demands a call, but tools is empty or has only hosted tools, which this "
            "server lacks. Offer at least one function.",
            "tool_choice",
        )
    if use.name is not None and use.name not in names:
        raise InvalidRequestError(
            f"tool_choice names {use.name[:40]!r}; expected the name of one of the tools.",
            "tool_choice",
        )
