"""Sample replies, as a template writes them after a question."""

from collections.abc import Collection, Mapping

from instep_router.prompts.chat.formats.description import ID, NAME
from instep_router.prompts.chat.probe import (
    CALL_ID,
    OTHER_CALL_ID,
    TOOL,
    Fields,
    Probe,
    with_reasoning,
)

QUESTION, ANSWER, THOUGHT = "Qq6zx", "Wq7zx", "Rq8zx"


class Samples:
    """Renders one reply at a time. Each text starts where the question's ends.

    A text is empty if the template refuses that reply.
    """

    def __init__(self, probe: Probe, reasoning_key: str, end_tokens: Collection[str]) -> None:
        self._probe = probe
        self._reasoning_key = reasoning_key
        self._end_tokens = end_tokens
        self.after_question = self._render()
        self.prompt = self.prompt_with()
        """What the model goes on from."""

    def prompt_with(self, **variables: object) -> str:
        return self._render(add_generation_prompt=True, **variables)

    def answer(self, *, thinking: bool = False) -> str:
        return self._reply(self._probe.say("assistant", ANSWER), thinking)

    def calls(self, arguments: Mapping[str, object], count: int = 1, thinking: bool = False) -> str:
        """With slots for the tool's name and the calls' ids."""
        ids = (CALL_ID, OTHER_CALL_ID)[:count]
        text = self._reply(self._probe.calls(*ids, arguments=arguments), thinking)
        # Kimi's template prints only the id, which has to hold the name.
        id_slot = ID if TOOL in text else f"functions.{NAME}:0"
        return text.replace(TOOL, NAME).replace(CALL_ID, id_slot).replace(OTHER_CALL_ID, id_slot)

    def generated(self, text: str) -> str:
        """As much of `text` as the model writes before it stops."""
        return text[
            : min((text.find(end) for end in self._end_tokens if end in text), default=None)
        ]

    def _reply(self, message: Fields, thinking: bool) -> str:
        if not thinking:
            return self._render(message)
        # Some templates show reasoning only when it is switched on.
        message = with_reasoning(message, self._reasoning_key, THOUGHT)
        return self._render(message, enable_thinking=True, thinking=True)

    def _render(self, *replies: Fields, **variables: object) -> str:
        question = self._probe.say("user", QUESTION)
        text = self._probe.render(
            question, *replies, **{"add_generation_prompt": False, **variables}
        )
        return text.rpartition(QUESTION)[2] if QUESTION in text else ""
