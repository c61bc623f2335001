"""Writes a text, or a query and a document, into a decoder's chat template."""

import re
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from instep_core.checkpoint.model_folder import one_line
from instep_core.errors import ConfigError
from instep_router.prompts.chat.jinja import compile_template


class PoolingTemplate:
    """The template, rendered once with a slot for each part, in sentence-transformers' roles.

    The callers' texts never pass through it, so they stay text.
    """

    def __init__(
        self,
        source: str,
        variables: Mapping[str, Any],
        trusted: Callable[[str], str],
        *,
        pair: bool,
    ) -> None:
        mark = secrets.token_hex(16)
        # A slot has a tab at each end, which shows whether the template trims that part.
        self._slot = re.compile(f"(\t?){mark}(system|query|document|user){mark}(\t?)")
        roles = ["query", "document"] if pair else ["user"]
        self._forms: dict[bool, tuple[str, re.Match[str], str]] = {}
        for prompted in (False, True):
            messages = [
                {"role": role, "content": f"\t{mark}{role}{mark}\t"}
                for role in ["system"] * prompted + roles
            ]
            text = trusted(_render(source, {**variables, "messages": messages}))
            slots = list(self._slot.finditer(text))
            bodies = [slot for slot in slots if slot[2] == roles[-1]]
            if len(bodies) != 1 or not {slot[2] for slot in slots} >= set(roles):
                raise ConfigError(
                    f"The model's chat template does not write a {' and a '.join(roles)} message "
                    "once. Give one that does with --chat-template."
                )
            [body] = bodies
            self._forms[prompted] = text[: body.start()], body, text[body.end() :]

    def around(self, prompt: str, query: str) -> tuple[str, Callable[[str], str], str]:
        """What comes before each text, how that text is trimmed, and what follows it."""
        lead, body, tail = self._forms[bool(prompt)]

        def fill(slot: re.Match[str]) -> str:
            return _trimmed(slot, query if slot[2] == "query" else prompt)

        lead, tail = (self._slot.sub(fill, part) for part in (lead, tail))
        return lead, lambda text: _trimmed(body, text), tail


def _render(source: str, variables: Mapping[str, Any]) -> str:
    try:
        return compile_template(source)[0]({"add_generation_prompt": False, **variables})
    except Exception as error:  # A template is a program, and may fail in any way.
        raise ConfigError(
            f"The model's chat template cannot render its input: {one_line(error)}."
        ) from error


def _trimmed(slot: re.Match[str], text: str) -> str:
    text = text if slot[1] else text.lstrip()
    return text if slot[3] else text.rstrip()
