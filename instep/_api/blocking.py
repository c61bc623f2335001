"""The blocking form of each call, with the same signature and docstring."""

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from instep._api.calls import Calls
from instep._api.contexts import AsyncContext
from instep._api.loop import Loop
from instep._api.transport import Transport

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(method)
    def call(self: "Context | BlockingCalls", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._loop.run(method(self._async, *args, **kwargs))

    return call


def _streaming(
    method: Callable[Concatenate[Any, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate[Any, P], Generator[T, None, None]]:
    @functools.wraps(method)
    def call(
        self: "Context | BlockingCalls", /, *args: P.args, **kwargs: P.kwargs
    ) -> Generator[T, None, None]:
        return self._loop.iterate(method(self._async, *args, **kwargs))

    # Or `help` would promise an asynchronous generator.
    shown = inspect.signature(method).replace(return_annotation="Generator[Chunk, None, None]")
    vars(call)["__signature__"] = shown
    return call


class Context:
    """A named token sequence that is kept warm. Leaving its `with` block deletes it.

    With `expected_length`, a call raises `ConflictError` and changes nothing unless the context
    has that many tokens.
    """

    def __init__(self, loop: Loop, context: AsyncContext) -> None:
        self.id = context.id
        self._loop = loop
        self._async = context

    append = _blocking(AsyncContext.append)
    generate = _blocking(AsyncContext.generate)
    stream_generate = _streaming(AsyncContext.stream_generate)
    read = _blocking(AsyncContext.read)
    truncate = _blocking(AsyncContext.truncate)
    reset = _blocking(AsyncContext.reset)
    delete = _blocking(AsyncContext.delete)

    def fork(self, id: str | None = None, *, expected_length: int | None = None) -> "Context":
        """Makes a copy that shares this one's cached pages. By default its `id` is random."""
        copy = self._loop.run(self._async.fork(id, expected_length=expected_length))
        return Context(self._loop, copy)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.run(self._async.__aexit__())


class BlockingCalls:
    """`Calls` as blocking methods, run on a private event loop."""

    def __init__(self, loop: Loop, transport: Transport) -> None:
        self._loop = loop
        self._async = Calls(transport)

    chat = _blocking(Calls.chat)
    stream_chat = _streaming(Calls.stream_chat)
    chat_batch = _blocking(Calls.chat_batch)
    generate = _blocking(Calls.generate)
    stream_generate = _streaming(Calls.stream_generate)
    generate_batch = _blocking(Calls.generate_batch)
    infill = _blocking(Calls.infill)
    stream_infill = _streaming(Calls.stream_infill)
    embed = _blocking(Calls.embed)
    rerank = _blocking(Calls.rerank)
    tokenize = _blocking(Calls.tokenize)
    detokenize = _blocking(Calls.detokenize)
    reset = _blocking(Calls.reset)
    load_weights = _blocking(Calls.load_weights)
    load_adapter = _blocking(Calls.load_adapter)
    unload_adapter = _blocking(Calls.unload_adapter)
    info = _blocking(Calls.info)
    models = _blocking(Calls.models)

    def create_context(
        self, id: str | None = None, *, cache_salt: str = "", model: str | None = None
    ) -> Context:
        """Makes an empty context for `model`. Without an `id`, it gets a random one."""
        made = self._loop.run(self._async.create_context(id, cache_salt=cache_salt, model=model))
        return Context(self._loop, made)

    def context(self, id: str) -> Context:
        """A handle on a context that was made earlier. Nothing is checked until it is used."""
        return Context(self._loop, self._async.context(id))

    def close(self) -> None:
        """Cancels the calls that are running, and frees everything. It may be called again."""
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
