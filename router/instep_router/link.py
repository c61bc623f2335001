"""The router's only view of a worker, so that it runs the same over Ray or in one process."""

from collections.abc import Sequence
from typing import Protocol

from instep_core.errors import InstepError
from instep_core.messages import Command, Report


class WorkerLostError(InstepError):
    """The worker is gone, and will send nothing more over this link."""


class WorkerLink(Protocol):
    def send(self, commands: Sequence[Command]) -> None:
        """Queues the commands in order, without blocking."""

    async def receive(self) -> Report:
        """Waits for the worker's next report, or raises `WorkerLostError`."""
