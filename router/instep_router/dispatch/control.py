"""What an administrator may ask of whoever keeps the workers running."""

from typing import Protocol


class Control(Protocol):
    """Each call returns once the change has begun, or raises an InstepError that says why not."""

    async def drain(self, worker_id: str) -> None:
        """Ends the worker once its requests have finished or moved."""

    async def scale(self, workers: int) -> None: ...

    async def load_weights(self, source: str) -> None:
        """Unlike the others, it returns only when every worker has the checkpoint's weights.

        An empty `source` means those that the server started with.
        """
