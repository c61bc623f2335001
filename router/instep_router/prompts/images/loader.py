"""Prepares a chat's images off the event loop, and remembers the latest for later turns."""

import asyncio
import hashlib
import threading
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from instep_core.checkpoint.model_files import ModelFiles
from instep_core.errors import ContextLengthError, InvalidRequestError, OverloadedError
from instep_core.tokenization.tokenizer import Tokenizer
from instep_router.config import MAX_IMAGES, RouterConfig
from instep_router.limits.validation import check_count
from instep_router.prompts.images.decoding import decode
from instep_router.prompts.images.errors import ImageError
from instep_router.prompts.images.layouts import (
    Gemma3Layout,
    ImageLayout,
    PreparedImage,
    QwenLayout,
    layout_of,
)
from instep_router.prompts.images.urls import Fetcher, is_data_url, read_data_url
from instep_router.types.request import Encoded

Source = tuple[str, str | bytes]
"""Where in the request an image stands, and its URL or its file."""

_MAX_WAITING_CHATS = 64


class ImageLoader:
    """The image processor: fetches, decodes and resizes images, and expands their tokens."""

    def __init__(self, config: RouterConfig, files: ModelFiles, tokenizer: Tokenizer) -> None:
        self._layout = layout_of(files, tokenizer)
        self._advice = (
            "give the server its projector with --mmproj" if files.gguf else "serve a vision model"
        )
        self._fetcher = Fetcher(config)
        self._threads = ThreadPoolExecutor(2, "instep-images")
        self._waiting = 0
        self._held_bytes = 0
        self._max_held_bytes = config.max_queued_image_bytes
        self._cache = _Cache(config.prepared_image_bytes)

    def check(self, sources: Sequence[Source]) -> None:
        """The refusals that need no look at an image."""
        if not sources:
            return
        if self._layout is None:
            field = sources[0][0]
            raise InvalidRequestError(
                f"{field} is an image, but the served model reads only text. "
                f"Leave the image out, or {self._advice}.",
                field,
            )
        check_count(sources[0][0].partition("[")[0], len(sources), MAX_IMAGES, "images")

    async def add(
        self, chat: Encoded, sources: Sequence[Source], max_context: int | None
    ) -> Encoded:
        """Puts each of the checked images where the chat template wrote its token."""
        assert self._layout is not None
        if isinstance(self._layout, Gemma3Layout):
            chat = self._layout.margins.add(chat)
        places = [at for at, token in enumerate(chat.tokens) if token == self._layout.image_token]
        if len(places) != len(sources):
            raise InvalidRequestError(
                f"messages has {len(sources)} images, but the chat template made room for "
                f"{len(places)}. It must write the model's image token once for each.",
                "messages",
            )
        return _expand(chat, places, await self._load_all(self._layout, sources, max_context))

    async def alone(self, sources: Sequence[Source]) -> Encoded:
        """Images outside any message, one after another."""
        self.check(sources)
        assert self._layout is not None
        written: tuple[int, ...] = (self._layout.image_token,)
        if isinstance(self._layout, QwenLayout):
            written = (self._layout.frame[0], *written, self._layout.frame[1])
        return await self.add(Encoded(written * len(sources)), sources, None)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _load_all(
        self, layout: ImageLayout, sources: Sequence[Source], max_context: int | None
    ) -> list[PreparedImage]:
        """One at a time, so that a request's first fault ends its work."""
        if self._waiting >= _MAX_WAITING_CHATS:
            raise OverloadedError(
                f"{self._waiting} requests are waiting for their images to be read, which is the "
                "limit. Try again shortly."
            )
        self._waiting += 1
        images: list[PreparedImage] = []
        try:
            for field, source in sources:
                try:
                    images.append(await self._load(layout, source))
                except ImageError as error:
                    raise InvalidRequestError(f"The image in {field} {error}", field) from None
                self._held_bytes += images[-1].size
                if self._waiting > 1 and self._held_bytes > self._max_held_bytes:
                    raise OverloadedError(
                        f"The requests being read hold {self._held_bytes} bytes of pixels; the "
                        f"limit is {self._max_held_bytes}. Try again shortly."
                    )
                tokens = sum(len(image.tokens) for image in images)
                if max_context is not None and tokens > max_context:
                    raise ContextLengthError(
                        f"The images up to {field} came to {tokens} tokens, but the context holds "
                        f"{max_context}. Send fewer images.",
                        "messages",
                    )
            return images
        finally:
            self._waiting -= 1
            self._held_bytes -= sum(image.size for image in images)

    async def _load(self, layout: ImageLayout, source: str | bytes) -> PreparedImage:
        if isinstance(source, str) and not is_data_url(source):
            # Fetched every time, since what a URL holds may change.
            source = await self._fetcher.fetch(source)
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._threads, self._read, layout, source)

    def _read(self, layout: ImageLayout, source: str | bytes) -> PreparedImage:
        data = read_data_url(source) if isinstance(source, str) else source
        key = hashlib.sha256(data).digest()
        image = self._cache.get(key)
        if image is None:
            image = layout.prepare(decode(data))
            self._cache.put(key, image)
        return image


def _expand(chat: Encoded, places: Sequence[int], images: Sequence[PreparedImage]) -> Encoded:
    tokens: list[int] = []
    spans, done = [], 0
    for place, image in zip(places, images, strict=True):
        tokens += chat.tokens[done:place]
        spans += [replace(span, start=span.start + len(tokens)) for span in image.spans]
        tokens += image.tokens
        done = place + 1
    gains = [(at, len(image.tokens) - 1) for at, image in zip(places, images, strict=True)]
    ends = (end + sum(gain for at, gain in gains if at < end) for end in chat.message_ends)
    return replace(
        chat, tokens=(*tokens, *chat.tokens[done:]), message_ends=tuple(ends), images=tuple(spans)
    )


class _Cache:
    """Forgets the least recently used. Safe to share among threads."""

    def __init__(self, max_bytes: int) -> None:
        self._free_bytes = max_bytes
        self._images: OrderedDict[bytes, PreparedImage] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: bytes) -> PreparedImage | None:
        with self._lock:
            if key in self._images:
                self._images.move_to_end(key)
            return self._images.get(key)

    def put(self, key: bytes, image: PreparedImage) -> None:
        with self._lock:
            if key not in self._images:
                self._images[key] = image
                self._free_bytes -= image.size
            while self._free_bytes < 0:
                self._free_bytes += self._images.popitem(last=False)[1].size
