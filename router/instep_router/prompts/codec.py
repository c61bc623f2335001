"""Turns prompts into token ids and back, without holding up the event loop."""

import json
from collections.abc import Iterator, Sequence

import orjson

from instep_core.errors import ContextLengthError, InvalidRequestError, RequestTooLargeError
from instep_core.tokenization.tokenizer import Tokenizer
from instep_router.config import MAX_MESSAGES
from instep_router.limits.tokenizer_threads import INLINE_SIZE, SMALL_SIZE, TokenizerThreads
from instep_router.limits.validation import check_count, check_text, check_token_ids
from instep_router.prompts.chat.chat import ChatTemplate
from instep_router.prompts.chat.controls import effort_variables
from instep_router.prompts.images.loader import ImageLoader, Source
from instep_router.types.messages import ImagePart, Message, Tool
from instep_router.types.output_spec import MAX_TOOLS
from instep_router.types.request import Chat, Encoded, Prompt

MAX_DECODED_BYTES = 32 * 2**20

_SAMPLE_CHARACTERS = SMALL_SIZE + 1  # So that small prompts do not wait behind the samples.
# A text that is counted in pieces has a few more tokens at each cut, and a template may trim it.
_SLACK_PER_CUT = 64
_SLACK = 1.25
_UNMEASURED_SIZE = 4 * 2**20
_USUAL_CHARACTERS_PER_TOKEN = 5
_TEMPLATE_SIZE_PER_PIECE = 32


class PromptCodec:
    """Tokenizes text, chats and images, and detokenizes. Large work goes to threads."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, images: ImageLoader) -> None:
        self._images = images
        self._tokenizer = tokenizer
        tokenizer.prepare_literal()  # Or the first request to need it would pause every stream.
        self._template = template
        self._longest_token = max(len(tokenizer.token_bytes(id_)) for id_ in range(tokenizer.size))
        self._threads = TokenizerThreads()
        self.offload = self._threads.run
        """Runs large work on a thread. Its size counts characters or token ids."""

    async def encode_for_model(
        self,
        prompts: Sequence[Prompt],
        max_context: int,
        vocab_size: int,
        add_special_tokens: bool | None = None,
    ) -> list[Encoded]:
        for prompt in prompts:
            await self.refuse_overlong(prompt, max_context)

        def encode(prompt: Prompt) -> Encoded:
            encoded = self._encode(prompt, add_special_tokens)
            if not encoded.tokens or prompt == "":
                raise InvalidRequestError("prompt is empty; expected at least 1 token.", "prompt")
            check_token_ids(_field(prompt), encoded.tokens, vocab_size)
            return encoded

        texts = await self.offload(sum(map(_size, prompts)), lambda: list(map(encode, prompts)))
        return [
            await self._add_images(prompt, text, max_context)
            for prompt, text in zip(prompts, texts, strict=True)
        ]

    async def encode(self, prompt: Prompt, *, add_special_tokens: bool | None = None) -> Encoded:
        """Needs no worker, so neither the length nor the token ids are checked yet."""
        text = await self.offload(_size(prompt), lambda: self._encode(prompt, add_special_tokens))
        return await self._add_images(prompt, text, None)

    async def encode_images(self, sources: Sequence[str | bytes]) -> Encoded:
        """URLs or files outside any message. Nothing is added around their tokens."""
        named = [(f"images[{index}]", source) for index, source in enumerate(sources)]
        return await self._images.alone(named) if named else Encoded(())

    async def decode(self, tokens: Sequence[int], *, skip_special: bool) -> str:
        def decode() -> str:
            if len(tokens) * self._longest_token > MAX_DECODED_BYTES:
                size = sum(map(len, map(self._tokenizer.token_bytes, tokens)))
                if size > MAX_DECODED_BYTES:
                    raise RequestTooLargeError(
                        f"The tokens spell {size} bytes; the limit is {MAX_DECODED_BYTES}. "
                        "Send fewer at once.",
                        "tokens",
                    )
            return self._tokenizer.decode(tokens, skip_special=skip_special)

        return await self.offload(len(tokens), decode)

    async def refuse_overlong(
        self, prompt: Prompt, max_context: int, field: str | None = None
    ) -> None:
        """Refuses a prompt that is far too long, at a cost bounded by `max_context`."""
        field = field or _field(prompt)

        def refusal(found: str) -> ContextLengthError:
            return ContextLengthError(
                f"The {field} came to {found} tokens, but the context holds {max_context}. "
                f"Shorten the {field}.",
                field,
            )

        if isinstance(prompt, tuple | Encoded):
            if (count := _size(prompt)) > max_context + INLINE_SIZE:
                raise refusal(str(count))
            return
        characters = _characters(prompt)
        if (fewest := -(-characters // self._longest_token)) > max_context:
            raise refusal(f"{characters} characters, which is at least {fewest}")
        # A text that may well fit is not worth tokenizing twice.
        if characters <= max(SMALL_SIZE, _USUAL_CHARACTERS_PER_TOKEN * max_context):
            return
        counted = 0
        for piece in _surely_shown(prompt):
            counted += await self._count(piece)
            if counted > _SLACK * max_context:
                raise refusal(f"{characters} characters, which is more than {max_context}")

    async def _count(self, piece: str) -> int:
        """A lower bound on the tokens that `piece` adds to the text that it was cut from."""
        # A lone surrogate is refused later, by an error that says where it is.
        text = piece.encode(errors="replace").decode()
        tokens = await self.offload(len(text), lambda: self._tokenizer.encode(text))
        return max(len(tokens) - _SLACK_PER_CUT, 0)

    def close(self) -> None:
        self._threads.close()
        self._images.close()

    async def _add_images(self, prompt: Prompt, text: Encoded, max_context: int | None) -> Encoded:
        if isinstance(prompt, Chat) and (sources := _image_sources(prompt)):
            return await self._images.add(text, sources, max_context)
        return text

    def _encode(self, prompt: Prompt, add_special_tokens: bool | None) -> Encoded:
        """By default the tokenizer adds its tokens to text only, as a template writes its own."""
        if isinstance(prompt, Encoded):
            return prompt
        if isinstance(prompt, tuple):
            return Encoded(prompt)
        if isinstance(prompt, str):
            check_text("prompt", prompt)
            tokens = self._tokenizer.encode(
                prompt, add_special_tokens=add_special_tokens is not False
            )
            return Encoded(tuple(tokens))
        if not prompt.messages:
            raise InvalidRequestError("messages is empty; expected at least 1 message.", "messages")
        check_count("messages", len(prompt.messages), MAX_MESSAGES)
        check_count("tools", len(prompt.tool_use.tools), MAX_TOOLS)
        for index, message in enumerate(prompt.messages):
            _check_message(f"messages[{index}]", message)
        self._images.check(_image_sources(prompt))
        try:
            chat = self._template.render(
                prompt.messages,
                add_generation_prompt=prompt.add_generation_prompt,
                tools=prompt.tool_use.offered,
                kwargs={**effort_variables(prompt.reasoning_effort), **prompt.template_kwargs},
                continue_final_message=prompt.continue_final_message,
            )
        except InvalidRequestError as error:
            if not error.field:  # Searched only now, since an agent's tools are long.
                _check_tools(prompt.tool_use.offered)
            raise
        if not add_special_tokens:
            return Encoded(chat.tokens, chat.message_ends, chat=True)
        before, after = self._added_tokens()
        ends = tuple(len(before) + end for end in chat.message_ends)
        return Encoded((*before, *chat.tokens, *after), ends, chat=True)

    def _added_tokens(self) -> tuple[list[int], list[int]]:
        """What the tokenizer puts before and after any text."""
        bare = self._tokenizer.encode("a", add_special_tokens=False)
        whole = self._tokenizer.encode("a")
        start = whole.index(bare[0])
        return whole[:start], whole[start + len(bare) :]


def _check_message(field: str, message: Message) -> None:
    check_text(f"{field}.content", message.text)
    for name in ("role", "name", "tool_call_id", "reasoning_content"):
        check_text(f"{field}.{name}", getattr(message, name) or "")
    for call in message.tool_calls:
        check_text(f"{field}.tool_calls", call.id + call.name + call.arguments)


def _check_tools(tools: Sequence[Tool]) -> None:
    for index, tool in enumerate(tools):
        check_text(tool.path(index, "name"), tool.name)
        check_text(tool.path(index, "description"), tool.description or "")
        schema = json.dumps(tool.parameters, ensure_ascii=False, default=dict)
        check_text(tool.path(index, "parameters"), schema)


def _image_sources(chat: Chat) -> list[Source]:
    return [
        (f"messages[{index}].{part.parent}[{place}]", part.source)
        for index, message in enumerate(chat.messages)
        for place, part in enumerate(message.parts)
        if isinstance(part, ImagePart)
    ]


def _field(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Chat) else "prompt"


def _characters(prompt: str | Chat) -> int:
    if isinstance(prompt, str):
        return len(prompt)
    # Most templates read none of a message's other keys.
    return sum(message.size - len(message.extra_json) for message in prompt.messages)


def _surely_shown(prompt: str | Chat) -> Iterator[str]:
    """Its text in pieces, without the assistant's, from which templates cut old reasoning."""
    text = prompt
    if not isinstance(text, str):
        text = "".join(message.text for message in text.messages if message.role != "assistant")
    for start in range(0, len(text), _SAMPLE_CHARACTERS):
        yield text[start : start + _SAMPLE_CHARACTERS]


def _size(prompt: Prompt) -> int:
    if isinstance(prompt, Chat):
        return _nested_size(prompt) + sum(
            message.size + _TEMPLATE_SIZE_PER_PIECE * (1 + len(message.parts + message.tool_calls))
            for message in prompt.messages
        )
    return len(prompt.tokens if isinstance(prompt, Encoded) else prompt)


def _nested_size(chat: Chat) -> int:
    """The size of the tools and template variables, padded so that any go to a thread."""
    if not (chat.tool_use.offered or chat.template_kwargs):
        return 0
    try:
        return INLINE_SIZE + len(orjson.dumps([chat.tool_use.offered, chat.template_kwargs]))
    except orjson.JSONEncodeError:  # Such as for a huge integer, which a template can still write.
        return _UNMEASURED_SIZE
