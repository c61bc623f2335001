"""Works out the markers of reasoning and of content from sample replies."""

from instep_router.prompts.chat.formats.atoms import (
    TAG,
    atoms,
    common_end,
    common_marker,
    common_start,
    padded,
    without_start,
)
from instep_router.prompts.chat.formats.description import NAME, ContentFormat, ReasoningFormat
from instep_router.prompts.chat.formats.samples import ANSWER, THOUGHT, Samples


def derive_reasoning(samples: Samples) -> ReasoningFormat | None:
    """None if the template writes no reasoning before a reply."""
    answer, calls = samples.answer(thinking=True), samples.calls({}, thinking=True)
    # The closing marker is what follows the reasoning whether text or a call comes next.
    follow = [
        text.partition(THOUGHT)[2].partition(end)[0]
        for text, end in ((answer, ANSWER), (calls, NAME))
        if end in text.partition(THOUGHT)[2]
    ]
    if not follow:
        return None
    close = common_marker(follow[0], follow[-1]).strip()
    if THOUGHT not in answer:
        close = "".join(atoms(close)[:1])
    lead_in = (answer if THOUGHT in answer else calls).partition(THOUGHT)[0]
    before, opening = _opening(samples, lead_in, close)
    if not (opening and close):
        return None
    first, *rest = atoms(opening)
    channel = first if TAG.fullmatch(first) and "".join(rest).isalpha() else ""
    return ReasoningFormat(opening, close, channel, before)


def closes_on_new_line(samples: Samples, reasoning: ReasoningFormat) -> bool:
    """Whether the template breaks the line before it closes reasoning, even an empty one."""
    written = (
        samples.answer(thinking=True),
        samples.prompt_with(enable_thinking=False, thinking=False),
    )
    return any(f"\n{reasoning.close}" in text for text in written)


def _opening(samples: Samples, lead_in: str, close: str) -> tuple[str, str]:
    """White space and the opening marker: the least that a reply without reasoning lacks."""
    others = (
        samples.prompt,
        samples.prompt_with(enable_thinking=False, thinking=False),
        samples.answer(),
        samples.calls({}),
    )
    lacking = (lead_in.removeprefix(common_marker(lead_in, other)).strip() for other in others)
    opening = min(filter(None, lacking), key=len, default="")
    if close.startswith("</") and close.replace("/", "", 1) in lead_in:
        opening = close.replace("/", "", 1)
    elif not opening:  # Only the generation prompt has the opening marker.
        opening = without_start(samples.prompt, lead_in).strip()
    before, written, _ = padded(without_start(lead_in, samples.prompt))
    return before if written == opening else "", opening


def reply_start(samples: Samples, reasoning: ReasoningFormat | None, lead_in: str) -> str:
    """The part of `lead_in` that the model writes, after any empty reasoning."""
    if reasoning and reasoning.close in lead_in:
        return lead_in.rpartition(reasoning.close)[2]
    rest = without_start(lead_in, samples.prompt)
    # Where a template puts a turn of its own before the prompt's end, that end is still to come.
    first = "".join(atoms(rest)[:1])
    if TAG.fullmatch(first) and samples.prompt.endswith(first):
        return rest.removeprefix(first)
    return rest


def derive_content(samples: Samples, reasoning: ReasoningFormat | None) -> ContentFormat:
    lead_in, found, rest = samples.answer().partition(ANSWER)
    if not found or (samples.prompt == samples.after_question and not reasoning):
        return ContentFormat()
    opening = reply_start(samples, reasoning, lead_in).lstrip()
    if opening.strip() in samples.prompt or (reasoning and reasoning.open in opening):
        opening = ""
    ending = turn_ending(samples)
    own = rest.removesuffix(ending)
    closings = [samples.generated(own)]
    if closings == [own] and samples.generated(ending) != ending:
        closings.append(samples.generated(ending))
    # A template may also close the empty text before a call.
    before_call, named, _ = samples.calls({}).partition(NAME)
    if named:
        closings.append(common_start(reply_start(samples, reasoning, before_call), rest))
    tags = (text.strip() for text in closings if TAG.match(text.strip()))
    return ContentFormat(opening, tuple(dict.fromkeys(tags)))


def turn_ending(samples: Samples) -> str:
    """What follows a last message of any kind."""
    rest = samples.answer().partition(ANSWER)[2]
    return rest if samples.generated(rest) == rest else common_end(rest, samples.after_question)
