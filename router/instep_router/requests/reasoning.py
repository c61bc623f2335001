"""Where an answer's reasoning stands, and how much of it is allowed."""

from instep_core.sampling import ReasoningMarkers, ThinkingBudget
from instep_core.tokenization.tokenizer import Tokenizer
from instep_router.outputs.planner import OutputPlan
from instep_router.prompts.continuation import encode_continuation
from instep_router.types.request import Chat, Prompt, RequestOptions


def reasoning_markers(plan: OutputPlan) -> ReasoningMarkers | None:
    """None for a model that does not reason."""
    if (form := plan.output_format.reasoning) is None:
        return None
    return ReasoningMarkers(
        open=form.open.strip(),
        close=form.close.strip(),
        opened=plan.output_format.reasoning_open,
        reopens=bool(form.channel),
        closes_on_new_line=form.closes_on_new_line,
    )


def reasoning_limit(prompt: Prompt, options: RequestOptions) -> int | None:
    """In tokens. An effort of `none` sets one too, since some templates cannot stop thinking."""
    if isinstance(prompt, Chat) and prompt.reasoning_effort == "none":
        return 0
    return None if options.thinking_budget == -1 else options.thinking_budget


def thinking_budget(
    limit: int | None, markers: ReasoningMarkers | None, tokenizer: Tokenizer
) -> ThinkingBudget | None:
    if limit is None or markers is None:
        return None
    closing = encode_continuation(tokenizer, markers.close, parse_special=True)
    line_break = None
    if markers.closes_on_new_line and limit:
        line_break = encode_continuation(tokenizer, "\n", parse_special=False)[-1]
    return ThinkingBudget(
        tokens=limit, markers=markers, closing=tuple(closing), line_break=line_break
    )
