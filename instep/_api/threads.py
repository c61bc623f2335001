"""Blocking reads for an event loop."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")


class ThreadedReader(Generic[T]):
    """Calls `read` on a daemon thread, once for each `await next()`.

    A thread pool would not do: when the main thread ends, it refuses further work, and the
    interpreter waits for a read that may never return.
    """

    def __init__(self, read: Callable[[], T], name: str) -> None:
        self._read = read
        self._asked: queue.SimpleQueue[Future[T] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    async def next(self) -> T:
        result: Future[T] = Future()
        self._asked.put(result)
        return await asyncio.wrap_future(result)

    def close(self) -> None:
        """The thread ends once its read has returned."""
        self._asked.put(None)

    def _serve(self) -> None:
        while result := self._asked.get():
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(self._read())
                except Exception as error:
                    result.set_exception(error)
