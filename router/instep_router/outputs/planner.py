"""Decides, for one prompt, which grammar the output follows and how it is parsed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from instep_core.errors import InvalidRequestError, RequestTooLargeError
from instep_core.tokenization.tokenizer import Tokenizer
from instep_router.outputs.detokenizer import Detokenizer, named_specials
from instep_router.outputs.dialects import (
    GEMMA_QUOTE,
    LLAMA,
    LLAMA_CALL_TAG,
    NAME_CHARACTERS,
    call_format,
    reasoning_format,
)
from instep_router.outputs.format import OutputFormat
from instep_router.outputs.grammar.compiler import CompilerPool
from instep_router.outputs.grammar.spec import GrammarSpec
from instep_router.outputs.parsing.parser import OutputParser
from instep_router.outputs.processor import OutputProcessor
from instep_router.prompts.chat.chat import ChatTemplate
from instep_router.prompts.chat.controls import last_reasoning_marker
from instep_router.types.messages import Message
from instep_router.types.output_spec import MAX_TOOLS, Structure, ToolUse

_NAME = re.compile(f"{NAME_CHARACTERS}{{1,128}}")
_TAIL_TOKENS = 24  # Enough for a marker that is spelled byte by byte.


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
        self._reasoning = reasoning_format(template.source)
        self._calls = call_format(template.source)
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
        if continued and (form := self._reasoning):
            tail = last_reasoning_marker(continued, form.open, form.close) or tail
        if tool_use:
            _check_tools(tool_use)
            tool_use = tool_use.narrowed()
        output_format = (
            OutputFormat() if tool_use is None else self._format(tail, tool_use, structure)
        )
        markers = self._markers(output_format)
        shown = frozenset(token for text, token in markers.items() if text != LLAMA_CALL_TAG)
        plan = OutputPlan(self._tokenizer, output_format, shown)
        if structure is None and not (tool_use and (tool_use.forced or tool_use.strict)):
            return plan
        thinks = output_format.reasoning is not None and not tail.endswith(
            output_format.reasoning.close
        )
        # Tools that are not offered have not been checked, and may nest too deep to be sent.
        use = replace(tool_use, tools=tool_use.offered) if tool_use else ToolUse()
        spec = GrammarSpec(output_format, markers, thinks, use, structure)
        return replace(plan, grammar=await self._compiler.compile(spec))

    def close(self) -> None:
        self._compiler.close()

    def _format(self, tail: str, use: ToolUse, structure: Structure | None) -> OutputFormat:
        if use.offered and self._calls is None:
            raise InvalidRequestError(
                "The model's chat template writes tool calls in a format that this server cannot "
                "read; it knows those of Qwen, Hermes, Llama 3, LFM2, Nemotron and Gemma 4. "
                "Leave out tools, or start the server with another --chat-template.",
                "tools",
            )
        return OutputFormat(
            reasoning=self._reasoning,
            reasoning_open=self._reasoning is not None and tail.endswith(self._reasoning.open),
            calls=self._calls if use.offered else None,
            tools=use.offered,
            one_call=use.name is not None or not use.parallel,
            structured=structure is not None,
        )

    def _markers(self, output_format: OutputFormat) -> dict[str, int]:
        texts = [GEMMA_QUOTE] if output_format.calls else []
        for form in (output_format.reasoning, output_format.calls):
            texts += re.findall("<[^>]+>", form.open + form.close) if form else ()
        if output_format.calls == LLAMA:  # The parser skips it, but a grammar has to allow it.
            texts.append(LLAMA_CALL_TAG)
        special = self._tokenizer.special_tokens
        return {text: special[text] for text in texts if text in special}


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
            "tool_choice demands a call, but tools is empty. Offer at least one tool.",
            "tool_choice",
        )
    if use.name is not None and use.name not in names:
        raise InvalidRequestError(
            f"tool_choice names {use.name[:40]!r}; expected the name of one of the tools.",
            "tool_choice",
        )
