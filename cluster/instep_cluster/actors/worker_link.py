"""A router's connection to one worker actor."""

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from ray.actor import ActorHandle
from ray.exceptions import RayError, RayTaskError

from instep_cluster.actors.adapter_pieces import Piece, pieces
from instep_cluster.process.threads import off_loop
from instep_core.messages import AdapterContent, Command, Job, LinkClosedError, Probe, Report
from instep_router.dispatch.link import WorkerLostError

# How long an idle worker holds a poll open. A report that falls due ends it at once.
POLL_SECONDS = 2.0
# Past 100 kB Ray puts an argument in its object store, and blocks while that is full.
INLINE_BYTES = 64_000


class RayWorkerLink:
    """A `WorkerLink` over Ray: one actor call for each batch of commands, and for each report."""

    def __init__(self, actor: ActorHandle[Any], link: int, stall_timeout: float) -> None:
        self.closed = asyncio.Event()
        self._actor = actor
        self._link = link
        # Reports are also the worker's sign of life.
        self._poll_seconds = min(POLL_SECONDS, stall_timeout / 4)
        # Bounded by the router's admission: at most a job and its cancellation for each choice.
        self._unsent: list[Command] = []
        self._sender: asyncio.Task[None] | None = None
        # Adapters go beside the commands, so that no job waits for another's.
        self._adapters: deque[Iterator[Piece]] = deque()
        self._adapter_sender: asyncio.Task[None] | None = None
        self._send_failure: RayError | None = None

    def send(self, commands: Sequence[Command]) -> None:
        for command in commands:
            if isinstance(command, AdapterContent) and command.snapshot is not None:
                self._adapters.append(pieces(command.adapter, command.snapshot))
            else:
                self._unsent.append(command)
        if self._unsent and self._sender is None:
            self._sender = asyncio.create_task(self._send_batches())
        if self._adapters and self._adapter_sender is None:
            self._adapter_sender = asyncio.create_task(self._send_adapters())

    async def receive(self) -> Report:
        # A worker that may have missed a command is of no use over this link.
        if self._send_failure:
            raise _lost(self._send_failure)
        try:
            report: Report = await self._actor.receive.remote(self._link, self._poll_seconds)
        except RayError as error:
            raise _lost(error) from error
        return report

    def disconnect(self) -> None:
        self.closed.set()
        for sender in filter(None, (self._sender, self._adapter_sender)):
            sender.cancel()
        # If this never arrives, the worker closes the link when the polls stop.
        self._actor.disconnect.remote(self._link)

    async def _send_batches(self) -> None:
        # Ray keeps no order among the calls to an async actor, so only one is ever in flight.
        try:
            while self._unsent:
                batch, self._unsent = self._unsent, []
                send: Any = self._actor.send
                submit = partial(send.remote, self._link, batch)
                inline = sum(map(_pickled_bytes, batch)) <= INLINE_BYTES
                await (submit() if inline else await off_loop(submit))
        except RayError as error:
            self._send_failure = error
        else:
            self._sender = None

    async def _send_adapters(self) -> None:
        send: Any = self._actor.send_adapter
        try:
            while self._adapters:
                for piece in self._adapters.popleft():
                    await (await off_loop(partial(send.remote, self._link, piece)))
        except RayError as error:
            self._send_failure = error
        else:
            self._adapter_sender = None


def _pickled_bytes(command: Command) -> int:
    """A generous estimate, which costs the same however long the prompt is."""
    if not isinstance(command, Job | Probe):
        return 100
    size = 1000 + 5 * len(command.prompt) + 4 * len(command.cache_salt)
    size += sum(100 + len(image.pixels) for image in command.images)
    if isinstance(command, Job):
        sampling = command.sampling
        size += 5 * (len(command.generated) + len(command.message_ends))
        size += 16 * (len(sampling.logit_bias) + len(sampling.stop_token_ids))
        size += 4 * len(sampling.grammar or "")
        size += sum(5 * (1 + len(word)) for word in sampling.bad_words)
    return size


def _lost(error: RayError) -> WorkerLostError:
    if not isinstance(error, RayTaskError):
        return WorkerLostError("Its process is gone, or out of reach.")
    return WorkerLostError(str(error.cause), crashed=not isinstance(error.cause, LinkClosedError))
