"""Turns prompts into token ids and back, without holding up the event loop."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from instep_core.errors import ContextLengthError, InvalidRequestError, OverloadedError
from instep_core.tokenizer import Tokenizer
from instep_router.checks import check_count, check_text, check_token_ids
from instep_router.config import MAX_MESSAGES
from instep_router.images.loader import ImageLoader, Source
from instep_router.replies.planner import MAX_TOOLS
from instep_router.request import Chat, Encoded, Prompt
from instep_router.text.chat import ChatTemplate
from instep_router.text.messages import ImagePart, Message

T = TypeVar("T")

# Sizes are in characters or ids. Small work is done sooner than a thread would wake.
_LARGEST_INLINE_SIZE = 2048
_LARGEST_BACKLOG_SIZE = 32 * 1024 * 1024
_TEMPLATE_SIZE_PER_PIECE = 32


class PromptCodec:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, images: ImageLoader) -> None:
        self._images = images
        self._tokenizer = tokenizer
        self._template = template
        self._longest_token = max(len(tokenizer.token_bytes(id_)) for id_ in range(tokenizer.size))
        self._threads = ThreadPoolExecutor(2, "instep-tokenizer")
        self._backlog_size = 0

    async def encode_for_model(
        self, prompts: Sequence[Prompt], max_context: int, vocab_size: int
    ) -> list[Encoded]:
        for prompt in prompts:
            self._refuse_hopeless(prompt, max_context)

        def encode(prompt: Prompt) -> Encoded:
            encoded = self._encode(prompt, add_special_tokens=True)
            if not encoded.tokens or prompt == "":
                raise InvalidRequestError("prompt is empty; expected at least 1 token.", "prompt")
            check_token_ids(_field(prompt), encoded.tokens, vocab_size)
            return encoded

        texts = await self.offload(sum(map(_size, prompts)), lambda: list(map(encode, prompts)))
        return [
            await self._add_images(prompt, text, max_context)
            for prompt, text in zip(prompts, texts, strict=True)
        ]

    async def encode(self, prompt: Prompt, *, add_special_tokens: bool) -> Encoded:
        text = await self.offload(_size(prompt), lambda: self._encode(prompt, add_special_tokens))
        return await self._add_images(prompt, text, None)

    async def encode_images(self, sources: Sequence[str | bytes]) -> Encoded:
        named = [(f"images[{index}]", source) for index, source in enumerate(sources)]
        return await self._images.alone(named) if named else Encoded(())

    async def decode(self, tokens: Sequence[int], *, skip_special: bool) -> str:
        return await self.offload(
            len(tokens), lambda: self._tokenizer.decode(list(tokens), skip_special=skip_special)
        )

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._images.close()

    async def _add_images(self, prompt: Prompt, text: Encoded, max_context: int | None) -> Encoded:
        if isinstance(prompt, Chat) and (sources := _image_sources(prompt)):
            return await self._images.add(text, sources, max_context)
        return text

    def _refuse_hopeless(self, prompt: Prompt, max_context: int) -> None:
        if isinstance(prompt, tuple | Encoded):
            return
        characters = _characters(prompt)
        fewest_tokens = -(-characters // self._longest_token)
        if fewest_tokens > max_context:
            field = _field(prompt)
            raise ContextLengthError(
                f"The {field} came to {characters} characters, which is at least {fewest_tokens} "
                f"tokens, but the context holds {max_context}. Shorten the {field}.",
                field,
            )

    def _encode(self, prompt: Prompt, add_special_tokens: bool) -> Encoded:
        if isinstance(prompt, Encoded):
            return prompt
        if isinstance(prompt, tuple):
            return Encoded(prompt)
        if isinstance(prompt, str):
            check_text("prompt", prompt)
            tokens = self._tokenizer.encode(prompt, add_special_tokens=add_special_tokens)
            return Encoded(tuple(tokens))
        if not prompt.messages:
            raise InvalidRequestError("messages is empty; expected at least 1 message.", "messages")
        check_count("messages", len(prompt.messages), MAX_MESSAGES)
        check_count("tools", len(prompt.tool_use.tools), MAX_TOOLS)
        for index, message in enumerate(prompt.messages):
            _check_message(f"messages[{index}]", message)
        self._images.check(_image_sources(prompt))
        chat = self._template.render(
            prompt.messages,
            add_generation_prompt=prompt.add_generation_prompt,
            tools=prompt.tool_use.offered,
            kwargs=prompt.template_kwargs,
        )
        return Encoded(chat.tokens, chat.message_ends, chat=True)

    async def offload(self, size: int, work: Callable[[], T]) -> T:
        """Runs large work on a thread. `size` counts characters or token ids."""
        if size <= _LARGEST_INLINE_SIZE:
            return work()
        if self._backlog_size > _LARGEST_BACKLOG_SIZE:
            raise OverloadedError(
                f"{self._backlog_size} characters are waiting for the tokenizer; the limit is "
                f"{_LARGEST_BACKLOG_SIZE}. Try again shortly."
            )
        self._backlog_size += size
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        finally:
            self._backlog_size -= size


def _check_message(field: str, message: Message) -> None:
    check_text(f"{field}.content", message.text)
    for name in ("role", "name", "tool_call_id", "reasoning_content"):
        check_text(f"{field}.{name}", getattr(message, name) or "")
    for call in message.tool_calls:
        check_text(f"{field}.tool_calls", call.id + call.name + call.arguments)


def _image_sources(chat: Chat) -> list[Source]:
    return [
        (f"messages[{index}].content[{place}]", part.source)
        for index, message in enumerate(chat.messages)
        for place, part in enumerate(message.parts)
        if isinstance(part, ImagePart)
    ]


def _field(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Chat) else "prompt"


def _characters(prompt: str | Chat) -> int:
    if isinstance(prompt, str):
        return len(prompt)
    return sum(message.size for message in prompt.messages)


def _size(prompt: Prompt) -> int:
    if isinstance(prompt, Chat):
        # Measuring nested data is itself work for a thread.
        nested = len(prompt.tool_use.offered) + len(prompt.template_kwargs)
        return min(nested, MAX_TOOLS) * _LARGEST_INLINE_SIZE + sum(
            message.size + _TEMPLATE_SIZE_PER_PIECE * (1 + len(message.parts + message.tool_calls))
            for message in prompt.messages
        )
    return len(prompt.tokens if isinstance(prompt, Encoded) else prompt)
