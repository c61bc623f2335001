"""Threads for work that may hang."""

import threading
from collections import deque
from collections.abc import Callable


class Lane:
    """A queue of work with up to `threads` of its own, which start when needed and end when idle.

    Unlike an executor's they are daemons, so a disk that hangs cannot keep the process alive.
    """

    def __init__(self, name: str, threads: int) -> None:
        self._name, self._spare = f"instep-{name}", threads
        self._lock = threading.Lock()
        self._queue: deque[tuple[object, Callable[[], None]]] = deque()
        self._changed = threading.Condition(self._lock)
        self._idle = 0

    def add(self, owner: object, work: Callable[[], None]) -> None:
        """`work` must not raise."""
        with self._lock:
            self._queue.append((owner, work))
            self._changed.notify()
            if self._idle >= len(self._queue) or not self._spare:
                return
            self._spare -= 1
        threading.Thread(target=self._serve, name=self._name, daemon=True).start()

    def remove(self, owner: object) -> None:
        """Drops its work that has not begun."""
        with self._lock:
            self._queue = deque(entry for entry in self._queue if entry[0] is not owner)

    def _serve(self) -> None:
        while work := self._next():
            work()
            del work  # Frees any block that it holds before the thread goes idle.

    def _next(self, idle_seconds: float = 2.0) -> Callable[[], None] | None:
        with self._lock:
            self._idle += 1
            self._changed.wait_for(lambda: self._queue, idle_seconds)
            self._idle -= 1
            if self._queue:
                return self._queue.popleft()[1]
            self._spare += 1
            return None
