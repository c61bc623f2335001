"""Every call on a context, defined once. `blocking.py` gives each its blocking form."""

import contextlib
import weakref
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, Self, Unpack

from google.protobuf.message import Message

from instep._api.arguments import build, entries
from instep._api.messages import Image, Messages, read_image, read_messages
from instep._api.options import Options
from instep._api.replies import chunks, reply
from instep._api.requests import option_fields, template_fields
from instep._api.results import Chunk, ContextState, Reply
from instep._api.transport import Transport
from instep_core.errors import NotFoundError
from instep_proto.v1 import contexts_pb2 as pb


class AsyncContext:
    """A named token sequence that is kept warm. Leaving its `async with` block deletes it.

    With `expected_length`, a call raises `ConflictError` and changes nothing unless the context
    has that many tokens.
    """

    def __init__(self, transport: Transport, id: str) -> None:
        self.id = id
        self._transport = transport
        self._streams: weakref.WeakSet[AsyncGenerator[Chunk, None]] = weakref.WeakSet()

    async def append(
        self,
        text: str | None = None,
        *,
        tokens: Sequence[int] | None = None,
        messages: Messages | None = None,
        images: Sequence[Image] = (),
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        reasoning_effort: str | None = None,
        parse_special: bool = True,
        expected_length: int | None = None,
    ) -> int:
        """Adds exactly one of text, tokens, messages and images. Returns the new length.

        `tools` go with the first messages. By default the assistant's turn is opened after a
        message from the user or a tool.

        Without `parse_special`, spellings of special tokens in `text` stay text.
        """
        contents = build(
            pb.ContextContents,
            text=text,
            tokens=tokens,
            messages=None if messages is None else read_messages(messages),
            images=[read_image(*entry) for entry in entries("images", images)],
            add_generation_prompt=add_generation_prompt,
            reasoning_effort=reasoning_effort,
            parse_special=parse_special,
            **template_fields({"tools": tools, "chat_template_kwargs": chat_template_kwargs}),
        )
        request = self._request(pb.AppendContextRequest, expected_length, contents=contents)
        return int((await self._transport.call(request)).context.length)

    async def generate(
        self, *, expected_length: int | None = None, **options: Unpack[Options]
    ) -> Reply:
        """Continues the context, and appends the answer's tokens to it."""
        chosen = option_fields(options)
        request = self._request(pb.GenerateContextRequest, expected_length, **chosen)
        return reply(await self._transport.call(request))

    def stream_generate(
        self, *, expected_length: int | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[Chunk, None]:
        """Does what `generate` does, piece by piece. After a cancel, `read` says what was kept."""
        chosen = option_fields(options)
        request = self._request(pb.StreamGenerateContextRequest, expected_length, **chosen)
        stream = chunks(self._transport.stream(request))
        self._streams.add(stream)
        return stream

    async def read(self) -> ContextState:
        """What the context holds now."""
        state = await self._transport.call(build(pb.GetContextRequest, context_id=self.id))
        return ContextState(
            tokens=tuple(state.tokens),
            cached_tokens=state.cached_tokens,
            images=tuple(range(span.start, span.start + span.length) for span in state.images),
            busy=state.busy,
            model=state.model,
        )

    async def truncate(self, length: int, *, expected_length: int | None = None) -> None:
        """Keeps only the first `length` tokens."""
        request = self._request(pb.TruncateContextRequest, expected_length, length=length)
        await self._transport.call(request)

    async def fork(
        self, id: str | None = None, *, expected_length: int | None = None
    ) -> "AsyncContext":
        """Makes a copy that shares this one's cached pages. By default its `id` is random."""
        request = self._request(pb.ForkContextRequest, expected_length, new_context_id=id)
        return AsyncContext(self._transport, (await self._transport.call(request)).context.id)

    async def reset(self, *, expected_length: int | None = None) -> None:
        """Empties the context."""
        await self._transport.call(self._request(pb.ResetContextRequest, expected_length))

    async def delete(self, *, expected_length: int | None = None) -> None:
        """Forgets the context."""
        await self._transport.call(self._request(pb.DeleteContextRequest, expected_length))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        # A stream that was left open holds the context, so deleting would wait for it in vain.
        for stream in list(self._streams):
            with contextlib.suppress(RuntimeError):  # Another task is reading it.
                await stream.aclose()
        with contextlib.suppress(NotFoundError):
            await self.delete()

    def _request(self, kind: type[Message], expected_length: int | None, **fields: Any) -> Message:
        return build(kind, context_id=self.id, expected_length=expected_length, **fields)
