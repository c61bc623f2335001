"""Works out the whole format of a model's replies from its chat template."""

from dataclasses import replace

from instep_router.prompts.chat.formats.calls import derive_calls
from instep_router.prompts.chat.formats.description import CallFormat, ReplyFormat
from instep_router.prompts.chat.formats.known import (
    HARMONY,
    is_harmony,
    mentioned_content,
    mentioned_reasoning,
)
from instep_router.prompts.chat.formats.reasoning import (
    closes_on_new_line,
    derive_content,
    derive_reasoning,
)
from instep_router.prompts.chat.formats.samples import Samples


def derive_format(source: str, samples: Samples, asked: CallFormat | None) -> ReplyFormat:
    """`asked` is the format of calls, if the template writes none of its own."""
    if is_harmony(source):
        return HARMONY
    reasoning = derive_reasoning(samples) or mentioned_reasoning(source)
    if reasoning and closes_on_new_line(samples, reasoning):
        reasoning = replace(reasoning, closes_on_new_line=True)
    content = mentioned_content(source) or derive_content(samples, reasoning)
    calls = asked or derive_calls(samples, reasoning, content)
    return ReplyFormat(reasoning=reasoning, content=content, calls=calls)
