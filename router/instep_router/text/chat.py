"""Renders a chat to the tokens that its model was trained on."""

import difflib
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix

from jinja2 import TemplateSyntaxError

from instep_core.errors import ConfigError, InvalidRequestError
from instep_core.model_files import ModelFiles
from instep_core.model_folder import one_line
from instep_core.tokenizer import Span, Tokenizer
from instep_router.text.jinja import compile_template, read_template
from instep_router.text.spellings import SpecialSpellings, fresh_mark

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}
_LONGEST_ROLE_SHOWN = 40
_SPACE = re.compile(r"\s*")


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: str
    name: str | None = None


@dataclass(frozen=True, slots=True)
class RenderedChat:
    tokens: tuple[int, ...]
    # For each message, the count of tokens through its content and the special token that closes
    # it, if one does. Never falls; a message that the template leaves out repeats the count before.
    message_ends: tuple[int, ...]


class ChatTemplate:
    """Safe to share among threads. Without a `source`, every chat is refused."""

    def __init__(self, source: str | None, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._template: Callable[..., str] | None = None
        strings: set[str] = set()
        if source:
            self._template, strings = compile_template(source)
        self._spellings = SpecialSpellings(tokenizer.special_tokens, strings)

    @classmethod
    def load(cls, files: ModelFiles, tokenizer: Tokenizer) -> "ChatTemplate":
        try:
            return cls(read_template(files.folder), tokenizer)
        except TemplateSyntaxError as error:
            raise ConfigError(
                f"The chat template of {files.name!r} is broken at line {error.lineno}: "
                f"{one_line(error)}. Repair it or fetch it again."
            ) from error

    def render(
        self, messages: Sequence[Message], *, add_generation_prompt: bool = True
    ) -> RenderedChat:
        """Spellings of special tokens in a message's content or name stay ordinary text."""
        if not messages:
            raise InvalidRequestError("messages is empty; expected at least one.", "messages")
        messages = [_checked(message, index) for index, message in enumerate(messages)]
        mark = fresh_mark(message.content + (message.name or "") for message in messages)
        masked = [self._mask(message, mark) for message in messages]

        try:
            text, spans = self._spellings.unmask(self._run(masked, add_generation_prompt), mark)
        except InvalidRequestError as error:  # It may quote a message.
            reason, _ = self._spellings.unmask(str(error), mark)
            raise InvalidRequestError(reason, error.field) from error
        own_specials = [text[start:end] for start, end in spans]
        special_spans: list[Span] | None = spans
        if self._spellings.find(text) == own_specials:
            # An ordinary chat. Marks may have misled a template that measures or escapes text.
            plain = text if masked == messages else self._run(messages, add_generation_prompt)
            if self._spellings.find(plain) == own_specials:
                text, special_spans = plain, None
        tokens, starts = self._tokenizer.encode_with_offsets(text, special_spans=special_spans)

        ends = self._content_ends(masked, add_generation_prompt, mark, text)
        counts = [self._tokens_through(end, text, tokens, starts) for end in ends]
        return RenderedChat(tuple(tokens), tuple(counts))

    def _mask(self, message: Message, mark: str) -> Message:
        name = message.name and self._spellings.mask(message.name, mark)
        return replace(message, content=self._spellings.mask(message.content, mark), name=name)

    def _run(self, messages: Sequence[Message], add_generation_prompt: bool) -> str:
        if self._template is None:
            raise InvalidRequestError(
                "This model has no chat template. Send a plain prompt as a completion, "
                "or serve a model tuned for chat.",
                "messages",
            )
        variables = self._tokenizer.named_tokens | {
            "messages": [_as_dict(message) for message in messages],
            "add_generation_prompt": add_generation_prompt,
            "tools": None,
            "documents": None,
        }
        try:
            return self._template(variables)
        except InvalidRequestError:
            raise
        except Exception as error:  # A template is a program, and may fail in any way.
            raise InvalidRequestError(
                f"The model's chat template cannot render these messages: {one_line(error)}.",
                "messages",
            ) from error

    def _content_ends(
        self, masked: Sequence[Message], add_generation_prompt: bool, mark: str, text: str
    ) -> list[int]:
        """Where in `text` each message's content ends, from one rendering with the ends flagged."""
        flag = fresh_mark([mark])
        flagged = []
        for index, message in enumerate(masked):
            body = message.content.rstrip()
            content = f"{body}{flag}{index:09}{message.content[len(body) :]}"
            flagged.append(replace(message, content=content))
        try:
            rendered, _ = self._spellings.unmask(self._run(flagged, add_generation_prompt), mark)
        except InvalidRequestError:
            return [0] * len(masked)  # The flags upset the template; the chat itself is fine.

        pieces = re.split(rf"{flag}([0-9]{{9}})", rendered)
        between = pieces[::2]
        unflagged = "".join(between)
        # Places mean nothing past the point where the flags changed what the template did.
        trusted = len(text if unflagged == text else commonprefix([unflagged, text]))  # noqa: RUF071
        found, position = {}, 0
        for piece, number in zip(between, pieces[1::2], strict=False):
            position += len(piece)
            if position <= trusted:
                found[int(number)] = position
        ends = [0]
        for index in range(len(masked)):
            ends.append(max(ends[-1], found.get(index, 0)))
        return ends[1:]

    def _tokens_through(
        self, end: int, text: str, tokens: Sequence[int], starts: Sequence[int]
    ) -> int:
        if end == 0:
            return 0
        count = bisect_left(starts, end)
        space = _SPACE.match(text, end)
        assert space is not None
        for index in range(count, bisect_left(starts, space.end() + 1)):
            if tokens[index] in self._tokenizer.special_ids:
                return index + 1
        return count


def _checked(message: Message, index: int) -> Message:
    if message.role in _ROLES:
        return replace(message, role=_ROLES[message.role])
    field = f"messages[{index}].role"
    shown = message.role[:_LONGEST_ROLE_SHOWN]
    close = difflib.get_close_matches(shown.lower(), _ROLES, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise InvalidRequestError(
        f"{field} is {shown!r}; expected one of {', '.join(_ROLES)}.{hint}", field
    )


def _as_dict(message: Message) -> dict[str, str]:
    fields = {"role": message.role, "content": message.content}
    return fields if message.name is None else fields | {"name": message.name}
