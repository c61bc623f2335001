"""The router's only view of a worker, so that it runs the same over Ray or in one process."""

from collections.abc import Sequence
from typing import Protocol

from instep_core.errors import InstepError
from instep_core.messages import Command, Report


class WorkerLostError(InstepError):
    """The worker is gone, and will send nothing more over this link."""

    def __init__(self, message: str, crashed: bool = True) -> None:
        """Without `crashed`, the worker is well, and its jobs are under no suspicion."""
        super().__init__(message)
        self.crashed = crashed


class WorkerLink(Protocol):
    def send(self, commands: Sequence[Command]) -> None:
        """Queues the commands in order, without blocking."""

    async def receive(self) -> Report:
        """Waits for the worker's next report, or raises `WorkerLostError`.

        An idle worker must still report at least four times in each stall timeout.
        """

    def disconnect(self) -> None:
        """Tells the worker, without blocking, to cancel this link's jobs. It is the last call."""
