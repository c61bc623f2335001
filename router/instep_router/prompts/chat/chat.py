"""Renders a chat to the tokens that its model was trained on."""

import hashlib
import json
import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from os.path import commonprefix
from pathlib import Path

from jinja2 import TemplateSyntaxError

from instep_core.checkpoint.model_files import ModelFiles
from instep_core.checkpoint.model_folder import one_line
from instep_core.errors import ConfigError, InvalidRequestError
from instep_core.tokenization.tokenizer import TextSpan, Tokenizer
from instep_router.prompts.chat.capabilities import TemplateCapabilities
from instep_router.prompts.chat.controls import before_end_flag, with_end_flag
from instep_router.prompts.chat.formats.known import GENERIC
from instep_router.prompts.chat.formats.writing import example_call, tool_instructions
from instep_router.prompts.chat.jinja import read_template_file, read_templates
from instep_router.prompts.chat.json_data import check_nesting, map_strings
from instep_router.prompts.chat.normalize import normalize
from instep_router.prompts.chat.probe import Fields
from instep_router.prompts.chat.spellings import fresh_mark
from instep_router.prompts.chat.template import CompiledTemplate
from instep_router.prompts.chat.turns import TemplateMessage, write_tools, write_turns
from instep_router.types.messages import Message, Tool

_SPACE = re.compile(r"\s*")
_THINK_TAG = re.compile("(</?think>)")
_OWN_VARIABLES = {"messages", "tools", "add_generation_prompt"}
# Templates branch on these, so they must stay readable even if a special token contains one.
_KEYWORDS = frozenset(
    """role content name tool_calls tool_call_id reasoning_content id function arguments
    reasoning thinking thought tool_plan tool_responses response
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
    """A model's Jinja chat template, from messages to token ids. Safe to share among threads.

    `source` is one template, or several by name. Without any, every chat is refused.
    """

    def __init__(self, source: str | Mapping[str, str] | None, tokenizer: Tokenizer) -> None:
        named = dict(source) if isinstance(source, Mapping) else {"default": source or ""}
        self._sources = named
        self.source = "\n".join(named.values())
        self._tokenizer = tokenizer
        self._default = CompiledTemplate(
            named.get("default") or named.get("tool_use", ""), tokenizer
        )
        self._tool_use = self._default
        if "tool_use" in named:
            self._tool_use = CompiledTemplate(named["tool_use"], tokenizer)
        plain, with_tools = self._default.reply_format, self._tool_use.reply_format
        self.reply_format = replace(with_tools, reasoning=with_tools.reasoning or plain.reasoning)
        """How the model marks its reasoning, its text and its calls."""

    @classmethod
    def load(
        cls, files: ModelFiles, tokenizer: Tokenizer, path: str | Path | None = None
    ) -> "ChatTemplate":
        """The template in the file at `path`, or else the model's own."""
        try:
            source = read_templates(files) if path is None else read_template_file(Path(path))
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
        inputs = [self._sources, self._tokenizer.named_tokens]
        return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()

    def render(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        tools: Sequence[Tool] = (),
        kwargs: Mapping[str, object] | None = None,
        continue_final_message: bool = False,
    ) -> RenderedChat:
        """Spellings of the template's markers in any of the arguments stay ordinary text."""
        end_flag = ""
        if continue_final_message and messages:
            end_flag, add_generation_prompt = fresh_mark([repr(messages)]), False
            messages = (*messages[:-1], with_end_flag(messages[-1], end_flag))
        in_use = tools or any(message.tool_calls or message.role == "tool" for message in messages)
        template = self._tool_use if in_use else self._default
        capabilities = template.capabilities_with_tools if tools else template.capabilities
        spellings = template.spellings
        image_markers = spellings.find(capabilities.image_text)
        self._check(messages, tools, kwargs or {}, bool(image_markers))
        instructions, example_slot = self._instructions(messages, tools, capabilities)
        entries = normalize(messages, capabilities, instructions)
        turns = write_turns(entries, capabilities, template.names)
        given: Fields = {
            **(kwargs or {}),
            "messages": [turn.fields for turn in turns],
            "tools": write_tools(tools, capabilities),
            "add_generation_prompt": add_generation_prompt,
        }
        mark = fresh_mark([repr(given)])
        masked = self._masked(template, capabilities, given, mark)
        if instructions:
            given, masked = (self._with_example(one, example_slot) for one in (given, masked))
        try:
            text, spans = spellings.unmask(template.run(masked), mark)
        except InvalidRequestError as error:  # It may quote a message.
            reason, _ = spellings.unmask(str(error), mark)
            raise type(error)(reason, error.field) from error
        own_specials = [text[start:end] for start, end in spans]
        _check_images(sum(len(m.images) for m in messages), image_markers, own_specials)
        special_spans: list[TextSpan] | None = spans
        if spellings.find(text) == own_specials:
            # An ordinary chat. Marks may have misled a template that measures or escapes text.
            plain = text if masked == given else template.run(given)
            if spellings.find(plain) == own_specials:
                text, special_spans = plain, None
        found = _content_ends(template, masked, turns, mark, text)
        if end_flag:
            text = before_end_flag(text, end_flag)
            found = {index: min(end, len(text)) for index, end in found.items()}
            special_spans = special_spans and [at for at in special_spans if at[1] <= len(text)]
        tokens, starts = self._tokenizer.encode_with_offsets(
            text, special_spans=special_spans, markers=template.markers
        )

        ends = accumulate((found.get(index, 0) for index in range(len(messages))), max)
        counts = [self._tokens_through(end, text, tokens, starts) for end in ends]
        return RenderedChat(tuple(tokens), tuple(counts))

    def _instructions(
        self, messages: Sequence[Message], tools: Sequence[Tool], capabilities: TemplateCapabilities
    ) -> tuple[str, str]:
        """What the template leaves unsaid about tools, and the slot in that for an example."""
        form = self.reply_format.calls
        if not tools or form is None or (capabilities.shows_tools and form != GENERIC):
            return "", ""
        slot = fresh_mark([repr(messages), repr(tools)])
        return tool_instructions(form, () if capabilities.shows_tools else tools, slot), slot

    def _with_example(self, variables: Fields, slot: str) -> Fields:
        """It is put in after masking, since its markers are ours."""
        assert self.reply_format.calls is not None
        example = example_call(self.reply_format.calls)
        first, *others = variables["messages"]
        first = map_strings(first, lambda text: text.replace(slot, example))
        return variables | {"messages": [first, *others]}

    def _check(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        kwargs: Mapping[str, object],
        shows_images: bool,
    ) -> None:
        if not messages:
            raise InvalidRequestError("messages is empty; expected at least one.", "messages")
        if not self.source:
            raise InvalidRequestError(
                "This model has no chat template. Send a plain prompt as a completion, "
                "or serve a model tuned for chat.",
                "messages",
            )
        for index, message in enumerate(messages):
            if message.images and not shows_images:
                field = f"messages[{index}].content"
                raise InvalidRequestError(
                    f"The model's chat template does not support images. Send only text in "
                    f"{field}, or start the server with a --chat-template that does.",
                    field,
                )
        for index, tool in enumerate(tools):
            check_nesting(tool.path(index, "parameters"), tool.parameters)
        check_nesting("chat_template_kwargs", kwargs)
        if taken := sorted(kwargs.keys() & (_OWN_VARIABLES | self._tokenizer.named_tokens.keys())):
            raise InvalidRequestError(
                f"chat_template_kwargs sets {taken[0]!r}, which the server gives to the template "
                "itself. Leave it out.",
                "chat_template_kwargs",
            )

    def _masked(
        self,
        template: CompiledTemplate,
        capabilities: TemplateCapabilities,
        given: Fields,
        mark: str,
    ) -> Fields:
        def mask(text: str) -> str:
            return text if text in _KEYWORDS else template.spellings.mask(text, mark)

        def mask_reply(text: str) -> str:
            pieces = enumerate(_THINK_TAG.split(text))
            special = self._tokenizer.special_tokens
            return "".join(p if i % 2 and p not in special else mask(p) for i, p in pieces)

        masked = {name: map_strings(value, mask) for name, value in given.items()}
        for fields, hidden in zip(given["messages"], masked["messages"], strict=True):
            # Some clients keep a reply's reasoning in its content, where templates look for it.
            if fields["role"] == "assistant" and not fields.get(capabilities.reasoning_key):
                hidden["content"] = map_strings(fields["content"], mask_reply)
        return masked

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


def _check_images(count: int, image_markers: list[str], own_specials: list[str]) -> None:
    if count and (written := min(map(own_specials.count, image_markers))) != count:
        raise InvalidRequestError(
            f"The messages hold {count} images, but the model's chat template made room for "
            f"{written}. Put every image in a user's message.",
            "messages",
        )


def _content_ends(
    template: CompiledTemplate,
    masked: Fields,
    turns: Sequence[TemplateMessage],
    mark: str,
    text: str,
) -> dict[int, int]:
    """Where in `text` each message's content ends, from one rendering with the ends flagged."""
    flag = fresh_mark([mark])
    flagged = [
        fields if turn.last is None else _with_flag(fields, f"{flag}{turn.last:09}")
        for fields, turn in zip(masked["messages"], turns, strict=True)
    ]
    try:
        rendered, _ = template.spellings.unmask(template.run(masked | {"messages": flagged}), mark)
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
