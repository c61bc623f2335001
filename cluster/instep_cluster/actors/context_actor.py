"""The Ray actors that keep contexts, stored responses and a model's registry for all routers.

Like the tables, this code is sent to the head, and may import nothing else of instep.
"""

import threading
import time
import warnings
from typing import Any

import ray

from instep_router.contexts.table import ContextTable
from instep_router.registry.table import RegistryTable
from instep_router.responses.table import ResponseTable

SWEEP_SECONDS = 2.0


def data_size(value: object) -> int:
    if isinstance(value, tuple):
        return sum(map(data_size, value))
    return len(value) if isinstance(value, bytes) else 0


class TableActor:
    """A detached actor around a table. It ends itself once it is empty and unused."""

    def __init__(self, table: ContextTable | ResponseTable | RegistryTable, linger: float) -> None:
        runtime = ray.get_runtime_context()
        self._table = table
        self._lock = threading.Lock()
        self._needed_until = time.monotonic() + linger
        threading.Thread(target=self._sweep, args=[runtime.current_actor], daemon=True).start()

    def call(self, largest: float, linger: float, method: str, *arguments: object) -> Any:
        """Calls the table, and stays for at least `linger` seconds.

        Returns a list with the result, or an empty one if that has more than `largest` bytes.
        """
        with self._lock:
            self._needed_until = time.monotonic() + linger
            result = getattr(self._table, method)(*arguments)
        return [result] if data_size(result) <= largest else []

    def _sweep(self, actor: Any) -> None:
        while True:
            time.sleep(SWEEP_SECONDS)
            with self._lock:
                if not self._table.expire() and time.monotonic() > self._needed_until:
                    ray.kill(actor)
                    # The lock is kept, so that no write is accepted and then lost.
                    threading.Event().wait()


class ContextActor(TableActor):
    def __init__(self, linger: float) -> None:
        with warnings.catch_warnings(action="ignore"):  # Ray warns of its own use of an old API.
            restarted = ray.get_runtime_context().was_current_actor_reconstructed
        super().__init__(ContextTable(restarted=restarted), linger)


class ResponseActor(TableActor):
    def __init__(self, linger: float) -> None:
        super().__init__(ResponseTable(), linger)


class RegistryActor(TableActor):
    def __init__(self, linger: float) -> None:
        super().__init__(RegistryTable(), linger)
