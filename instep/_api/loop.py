"""A private event loop, on which blocking methods run their coroutines."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from typing import Any, Generic, TypeVar

from instep_core.errors import InstepError

T = TypeVar("T")

CLOSED = "This LLM or client is closed. Make a new one."
# A signal that comes just before a wait begins does not end it, so no wait is longer than this.
_SIGNAL_CHECK_SECONDS = 0.2


class Loop:
    """An event loop on its own thread. Thread-safe; it closes when dropped, or else at exit."""

    def __init__(self) -> None:
        self._thread = _LoopThread()
        # The collector may run on a thread that closing waits for, so this one does not wait.
        weakref.finalize(self, self._thread.stop)

    def enter(self, resource: contextlib.AbstractAsyncContextManager[T]) -> T:
        """The resource is left when the loop closes, after all calls have ended."""
        return self.run(self._thread.resources.enter_async_context(resource))

    def submit(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        self._thread.submit(work, future)
        return future

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """An interrupt cancels the work."""
        if threading.current_thread() is self._thread:
            work.close()
            raise InstepError("A call cannot be made while another reads its arguments.")
        # Made first, since the work may be running before `submit` returns.
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        try:
            self._thread.submit(work, future)
            while not future.done():
                with contextlib.suppress(TimeoutError):
                    future.exception(_SIGNAL_CHECK_SECONDS)
            return future.result()
        except concurrent.futures.CancelledError:
            raise InstepError(CLOSED) from None
        finally:
            future.cancel()

    def iterate(self, source: AsyncGenerator[T, None]) -> Generator[T, None, None]:
        """Closing or dropping the result closes `source`."""
        stream = _Stream(source, self._thread.streams)
        try:
            while items := self.run(stream.next()):
                yield items[0]
        finally:
            with contextlib.suppress(InstepError):
                self.submit(stream.close())

    def close(self) -> None:
        self._thread.close()


class _Stream(Generic[T]):
    def __init__(self, source: AsyncGenerator[T, None], open_streams: set["_Stream[Any]"]) -> None:
        self._source = source
        self._open_streams = open_streams
        # A cancelled read may still be unwinding when the stream is closed.
        self._turn = asyncio.Lock()

    async def next(self) -> list[T]:
        """Empty at the end."""
        self._open_streams.add(self)
        async with self._turn:
            async for item in self._source:
                return [item]
        return []

    async def close(self) -> None:
        async with self._turn:
            await self._source.aclose()
        self._open_streams.discard(self)


class _LoopThread(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="instep-loop", daemon=True)
        self.resources = contextlib.AsyncExitStack()
        self.streams: set[_Stream[Any]] = set()
        self._loop = asyncio.new_event_loop()
        self._calls: set[asyncio.Task[Any]] = set()
        self._pid = os.getpid()
        # Reentrant, since the collector can close a stream at any point.
        self._lock = threading.RLock()
        self._stopped = False
        self._stopping = asyncio.Event()
        atexit.register(self.close)
        self.start()

    def submit(self, work: Coroutine[Any, Any, T], result: concurrent.futures.Future[T]) -> None:
        if os.getpid() != self._pid:
            work.close()
            raise InstepError("An LLM or client does not survive a fork. Make one in each process.")
        with self._lock:
            if self._stopped:
                work.close()
                raise InstepError(CLOSED)
            self._loop.call_soon_threadsafe(self._begin, work, result)

    def stop(self) -> None:
        if os.getpid() == self._pid:
            self._soon(self._stopping.set, last=True)

    def close(self) -> None:
        self.stop()
        self.join()

    def run(self) -> None:
        with contextlib.closing(self._loop):
            self._loop.run_until_complete(self._serve())
        atexit.unregister(self.close)

    def _soon(self, callback: Callable[[], object], *, last: bool = False) -> None:
        with self._lock:
            if not self._stopped:
                self._stopped = last
                self._loop.call_soon_threadsafe(callback)

    def _begin(self, work: Coroutine[Any, Any, T], result: concurrent.futures.Future[T]) -> None:
        def settle(call: asyncio.Task[T]) -> None:
            self._calls.discard(call)
            with contextlib.suppress(concurrent.futures.InvalidStateError):
                if call.cancelled():
                    result.cancel()
                elif error := call.exception():
                    result.set_exception(error)
                else:
                    result.set_result(call.result())

        def pass_on_cancel(_: object) -> None:
            if result.cancelled():
                self._soon(call.cancel)

        call = self._loop.create_task(work)
        self._calls.add(call)
        call.add_done_callback(settle)
        result.add_done_callback(pass_on_cancel)

    async def _serve(self) -> None:
        async with self.resources:
            await self._stopping.wait()
            for call in self._calls:
                call.cancel()
            await asyncio.gather(*self._calls, return_exceptions=True)
            for stream in list(self.streams):
                await stream.close()
