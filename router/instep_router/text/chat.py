"""Renders a chat to the tokens that its model was trained on."""

import hashlib
import json
import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from os.path import commonprefix
from pathlib import Path

from jinja2 import TemplateSyntaxError

from instep_core.errors import ConfigError, InvalidRequestError
from instep_core.model_files import ModelFiles
from instep_core.model_folder import one_line
from instep_core.tokenizer import Span, Tokenizer
from instep_router.text.habits import Fields, learn_habits
from instep_router.text.jinja import compile_template, read_template, read_template_file
from instep_router.text.json_data import check_nesting, map_strings
from instep_router.text.messages import Message, Tool, python_calls, template_tool
from instep_router.text.normalize import Turn, normalize
from instep_router.text.spellings import SpecialSpellings, fresh_mark

__all__ = ["ChatTemplate", "Message", "RenderedChat"]

_SPACE = re.compile(r"\s*")
_OWN_VARIABLES = {"messages", "tools", "add_generation_prompt"}
# Templates branch on these, so they must stay readable even if a special token contains one.
_KEYWORDS = frozenset(
    """role content name tool_calls tool_call_id reasoning_content id function arguments
    system user assistant tool text image type description parameters properties required items
    enum default nullable object array string number integer boolean null""".split()  # noqa: SIM905
)


@dataclass(frozen=True, slots=True)
class RenderedChat:
    tokens: tuple[int, ...]
    """The template's image token stands once for each image part, in the same order."""
    # For each message, the count of tokens through its content and the special token that closes
    # it, if one does. Never falls; a message whose end is not found repeats the count before.
    message_ends: tuple[int, ...]


class ChatTemplate:
    """Safe to share among threads. Without a `source`, every chat is refused."""

    def __init__(self, source: str | None, tokenizer: Tokenizer) -> None:
        self.source = source or ""
        self._tokenizer = tokenizer
        self._template, strings = compile_template(self.source)
        self._spellings = SpecialSpellings(tokenizer.special_tokens, strings)
        # Some of LFM2's templates expect earlier calls to be written out in the content.
        self._calls_in_content = (
            "List of tools: " in self.source and "tool_calls" not in self.source
        )
        self._habits = learn_habits(self._run)

    @classmethod
    def load(
        cls, files: ModelFiles, tokenizer: Tokenizer, path: str | Path | None = None
    ) -> "ChatTemplate":
        """The template in the file at `path`, or else the model's own."""
        try:
            source = read_template(files) if path is None else read_template_file(Path(path))
            return cls(source, tokenizer)
        except TemplateSyntaxError as error:
            origin = f"of {files.name!r}" if path is None else f"in {path}"
            raise ConfigError(
                f"The chat template {origin} is broken at line {error.lineno}: "
                f"{one_line(error)}. Repair it or fetch it again."
            ) from error

    @property
    def digest(self) -> str:
        """A SHA-256 of the template's sources and of the special tokens that it is given."""
        inputs = [{"default": self.source}, self._tokenizer.named_tokens]
        return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()

    def render(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        tools: Sequence[Tool] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> RenderedChat:
        """Spellings of special tokens in any of the arguments stay ordinary text."""
        self._check(messages, tools, kwargs or {})
        turns = normalize(messages, self._habits)
        given: Fields = {
            **(kwargs or {}),
            "messages": [turn.fields for turn in turns],
            "tools": list(map(template_tool, tools)) or None,
            "add_generation_prompt": add_generation_prompt,
        }
        mark = fresh_mark([repr(given)])

        def mask(text: str) -> str:
            return text if text in _KEYWORDS else self._spellings.mask(text, mark)

        masked = {name: map_strings(value, mask) for name, value in given.items()}
        try:
            text, spans = self._spellings.unmask(self._run(masked), mark)
        except InvalidRequestError as error:  # It may quote a message.
            reason, _ = self._spellings.unmask(str(error), mark)
            raise type(error)(reason, error.field) from error
        own_specials = [text[start:end] for start, end in spans]
        self._check_images(sum(len(message.images) for message in messages), own_specials)
        special_spans: list[Span] | None = spans
        if self._spellings.find(text) == own_specials:
            # An ordinary chat. Marks may have misled a template that measures or escapes text.
            plain = text if masked == given else self._run(given)
            if self._spellings.find(plain) == own_specials:
                text, special_spans = plain, None
        tokens, starts = self._tokenizer.encode_with_offsets(text, special_spans=special_spans)

        found = self._content_ends(masked, turns, mark, text)
        ends = accumulate((found.get(index, 0) for index in range(len(messages))), max)
        counts = [self._tokens_through(end, text, tokens, starts) for end in ends]
        return RenderedChat(tuple(tokens), tuple(counts))

    def _check(
        self, messages: Sequence[Message], tools: Sequence[Tool], kwargs: Mapping[str, object]
    ) -> None:
        if not messages:
            raise InvalidRequestError("messages is empty; expected at least one.", "messages")
        if not self.source:
            raise InvalidRequestError(
                "This model has no chat template. Send a plain prompt as a completion, "
                "or serve a model tuned for chat.",
                "messages",
            )
        advice = "or start the server with a --chat-template that does."
        if tools and not self._habits.shows_tools:
            raise InvalidRequestError(
                f"The model's chat template does not support tools. Leave them out, {advice}",
                "tools",
            )
        for index, message in enumerate(messages):
            if message.tool_calls and not self._habits.arguments:
                field = f"messages[{index}].tool_calls"
                raise InvalidRequestError(
                    f"The model's chat template does not support tool calls. Leave out {field}, "
                    + advice,
                    field,
                )
            if message.images and not self._spellings.find(self._habits.image_text):
                field = f"messages[{index}].content"
                raise InvalidRequestError(
                    f"The model's chat template does not support images. Send only text in "
                    f"{field}, {advice}",
                    field,
                )
        for index, tool in enumerate(tools):
            check_nesting(f"tools[{index}].function.parameters", tool.parameters)
        check_nesting("chat_template_kwargs", kwargs)
        if taken := sorted(kwargs.keys() & (_OWN_VARIABLES | self._tokenizer.named_tokens.keys())):
            raise InvalidRequestError(
                f"chat_template_kwargs sets {taken[0]!r}, which the server gives to the template "
                "itself. Leave it out.",
                "chat_template_kwargs",
            )

    def _check_images(self, count: int, own_specials: list[str]) -> None:
        if not count:
            return
        written = min(map(own_specials.count, self._spellings.find(self._habits.image_text)))
        if written != count:
            raise InvalidRequestError(
                f"The messages hold {count} images, but the model's chat template made room for "
                f"{written}. Put every image in a user's message.",
                "messages",
            )

    def _run(self, variables: Fields) -> str:
        variables = {"tools": None, "documents": None, **self._tokenizer.named_tokens, **variables}
        try:
            if self._calls_in_content:
                variables["messages"] = list(map(_with_calls_written, variables["messages"]))
            return self._template(variables)
        except InvalidRequestError:
            raise
        except Exception as error:  # A template is a program, and may fail in any way.
            raise InvalidRequestError(
                f"The model's chat template cannot render these messages: {one_line(error)}.",
                "messages",
            ) from error

    def _content_ends(
        self, masked: Fields, turns: Sequence[Turn], mark: str, text: str
    ) -> dict[int, int]:
        """Where in `text` each message's content ends, from one rendering with the ends flagged."""
        flag = fresh_mark([mark])
        flagged = [
            _with_flag(fields, f"{flag}{turn.last:09}")
            for fields, turn in zip(masked["messages"], turns, strict=True)
        ]
        try:
            rendered, _ = self._spellings.unmask(self._run(masked | {"messages": flagged}), mark)
        except InvalidRequestError:
            return {}  # The flags upset the template; the chat itself is fine.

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
        return found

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


def _with_flag(fields: Fields, flag: str) -> Fields:
    def flagged(text: str) -> str:
        body = text.rstrip()
        return body + flag + text[len(body) :]

    content = fields["content"]
    if "tool_calls" in fields:  # The calls come after the content.
        return fields
    if isinstance(content, str):
        return fields | {"content": flagged(content)}
    *parts, last = content if "text" in content[-1] else [*content, {"type": "text", "text": ""}]
    return fields | {"content": [*parts, last | {"text": flagged(last["text"])}]}


def _with_calls_written(fields: Fields) -> Fields:
    if "tool_calls" not in fields:
        return fields
    return fields | {"content": fields["content"] + python_calls(fields["tool_calls"])}
