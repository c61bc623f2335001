"""A worker's links to its routers: which owns each job, and what each is to be sent."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count

from instep_core.gpu_messages import GpuLoad
from instep_core.kv_messages import Tier, TierEvents
from instep_core.messages import (
    AdapterContent,
    Cancel,
    Command,
    Isolate,
    Job,
    LinkClosedError,
    Load,
    Release,
    Report,
)
from instep_core.tenants import Holding, Holdings, Tenant
from instep_workers.service.command_queue import StepOutput
from instep_workers.service.report_buffer import JOIN_SECONDS, LOAD_SECONDS, Listing, ReportBuffer

_log = logging.getLogger(__name__)

MAX_UNREAD = 250_000
"""Steps of jobs that one router has not fetched."""
MAX_COMMANDS = 100_000
# One router counts this worker in its metrics. Another takes over after this long without a report.
_METRICS_HANDOVER_SECONDS = 10.0
# After this many steps in a row that commit nothing, running ops no longer counts as progress.
MAX_EMPTY_STEPS = 32


class RouterLinks:
    """Tracks which router owns each job, and buffers its reports. Not thread-safe.

    A job changes hands only between two steps. `ops_run` shows progress inside one.
    """

    def __init__(
        self,
        load: Load,
        lease_seconds: float,
        clock: Callable[[], float] = time.monotonic,
        ops_run: Callable[[], int] = lambda: 0,
        join_seconds: float = JOIN_SECONDS,
    ) -> None:
        self._join_seconds = join_seconds
        self._published = clock()
        self._load = load
        self._lease_seconds = lease_seconds
        self._clock = clock
        self._numbers = count()
        self.buffers: dict[int, ReportBuffer] = {}
        self._commands: list[tuple[int, Command]] = []
        self._owners: dict[str, tuple[int, int, Tenant]] = {}
        """Each job's link, charge and tenant."""
        self._isolated: set[str] = set()
        """Isolated jobs keep their owner after they end, until it releases them."""
        self._charge = 0
        self._awaiting_ack: dict[str, int] = {}
        """The link that awaits the `Ack` of each `Probe`, `ResetCache` or `LoadAdapter`."""
        self._asked: dict[str, int] = {}
        """The link that was last asked for each adapter, until it answers."""
        self._has_orphans = False
        """Whether a closed link has left jobs that are not cancelled yet."""
        self.listed: set[Listing] = set()
        """The prefix hashes in the cache and the tiers. A new link's first report has them all."""
        self._metrics_link: int | None = None
        self._counted = Load()
        """The last load that went into a router's metrics."""
        self._stalled_since: float | None = None
        """Since when the engine has had work and computed nothing."""
        self._ops_run = ops_run
        self._ops_seen = ops_run()
        self._empty_steps = 0

    @property
    def has_commands(self) -> bool:
        return bool(self._commands) or self._has_orphans

    @property
    def holds_jobs(self) -> bool:
        return bool(self._owners or self._awaiting_ack or self._isolated or self._charge)

    def load(self, memory_bytes: int = 0, gpus: tuple[GpuLoad, ...] = ()) -> Load:
        now, ops_before, self._ops_seen = self._clock(), self._ops_seen, self._ops_run()
        computing = self._ops_seen > ops_before and self._empty_steps < MAX_EMPTY_STEPS
        if computing and self._stalled_since is not None:
            self._stalled_since = now
        stalled = 0.0 if self._stalled_since is None else now - self._stalled_since
        return replace(self._load, stalled_seconds=stalled, memory_bytes=memory_bytes, gpus=gpus)

    def connect(self) -> int:
        link = next(self._numbers)
        self.buffers[link] = ReportBuffer(self._clock(), self.listed)
        return link

    def disconnect(self, link: int) -> None:
        buffer = self.buffers.pop(link, None)
        if buffer and (buffer.jobs or link in self._awaiting_ack.values()):
            self._has_orphans = True
        self._asked = {digest: asked for digest, asked in self._asked.items() if asked != link}

    def post(self, link: int, commands: Sequence[Command]) -> None:
        if len(self._commands) >= MAX_COMMANDS:
            self._close(link, "it sent more commands than can wait")
        self._buffer(link)
        self._commands += ((link, command) for command in commands)
        if commands and self._stalled_since is None:
            self._stalled_since = self._clock()

    def due(self, link: int) -> float:
        """When the link's next report should leave. Infinite if there is nothing to report."""
        return self._buffer(link).due

    def take_report(
        self, link: int, memory_bytes: int = 0, gpus: tuple[GpuLoad, ...] = ()
    ) -> Report:
        buffer, now, load = self._buffer(link), self._clock(), self.load(memory_bytes, gpus)
        progress, replies, changes = buffer.take(now)
        self._close_silent_links()
        counted_before = None
        metrics_buffer = (
            None if self._metrics_link is None else self.buffers.get(self._metrics_link)
        )
        if metrics_buffer is None or now - metrics_buffer.last_taken > _METRICS_HANDOVER_SECONDS:
            self._metrics_link, counted_before = link, self._counted
        if self._metrics_link == link:
            self._counted = load
        return Report(
            progress,
            load,
            replies,
            *_events(changes, None),
            other_jobs=len(self._owners) - buffer.jobs,
            other_charge=self._charge - buffer.charge,
            other_holdings=self._holdings_beside(buffer),
            counted=self._metrics_link == link,
            counted_before=counted_before,
            wanted=buffer.take_wanted(),
            tiers=tuple(
                TierEvents(tier, *_events(changes, tier))
                for tier in sorted({tier for tier, _ in changes if tier})
            ),
        )

    def take_commands(self) -> list[Command]:
        """For the engine, which must apply them before its next step."""
        self._close_silent_links()
        taken: list[Command] = []
        if self._has_orphans:
            orphans = [id_ for id_, (link, *_) in self._owners.items() if link not in self.buffers]
            taken += map(Cancel, orphans)
            for job_id in orphans:
                self._disown(job_id)
            self._isolated.difference_update(orphans)
            for id_ in [
                id_ for id_, link in self._awaiting_ack.items() if link not in self.buffers
            ]:
                del self._awaiting_ack[id_]
                taken.append(Cancel(id_))
        posted, self._commands, self._has_orphans = self._commands, [], False
        return taken + [command for link, command in posted if self._record(link, command)]

    def publish(self, output: StepOutput) -> bool:
        """Returns whether some report is now due sooner."""
        dues = [buffer.due for buffer in self.buffers.values()]
        computed = output.load.computed_tokens_total > self._load.computed_tokens_total
        if not (output.busy or self._commands):
            self._stalled_since, self._empty_steps = None, 0
        elif computed or output.progress or self._stalled_since is None:
            self._stalled_since, self._empty_steps = self._clock(), 0
        else:
            self._empty_steps += 1
        self._load = output.load
        now, began = self._clock(), self._published
        self._published, next_step_ends = now, now + (now - began)
        for progress in output.progress:
            if owner := self._owners.get(progress.id):
                if buffer := self.buffers.get(owner[0]):
                    # Waiting saves a report only if the next step's tokens can join these.
                    joins = next_step_ends < buffer.last_taken + self._join_seconds
                    buffer.add_progress(progress, self._join_seconds if joins else 0.0)
                if (progress.finish or progress.error) and progress.id not in self._isolated:
                    self._disown(progress.id)
        for reply in output.replies:
            owner = self._owners.get(reply.id)
            link = owner[0] if owner else self._awaiting_ack.pop(reply.id, -1)
            if buffer := self.buffers.get(link):
                buffer.add_reply(reply)
        for digest, waiter in output.wanted.items():
            owner = self._owners.get(waiter)
            link = owner[0] if owner else self._awaiting_ack.get(waiter, -1)
            if buffer := self.buffers.get(link):
                self._asked[digest] = link
                buffer.add_wanted(digest)
        changes: dict[Listing, bool] = {(None, n): on for n, on in output.cache_changes.items()}
        changes.update(output.tier_changes.items())
        for name, listed in changes.items():
            (self.listed.add if listed else self.listed.discard)(name)
        for link, buffer in list(self.buffers.items()):
            buffer.add_changes(changes)
            buffer.due_within(LOAD_SECONDS if output.busy else 0.0)
            if buffer.unread > MAX_UNREAD:
                self._close(link, "it has left too much unread")
        return dues != [buffer.due for buffer in self.buffers.values()]

    def _record(self, link: int, command: Command) -> bool:
        """Returns whether the command still stands."""
        if (buffer := self.buffers.get(link)) is None:
            return False
        if isinstance(command, AdapterContent):
            # A router whose jobs were cancelled may lack what another is being asked for by now.
            if is_answer := self._asked.get(command.adapter) == link:
                del self._asked[command.adapter]
            return is_answer or command.snapshot is not None
        if not isinstance(command, Job | Isolate | Release | Cancel):
            self._awaiting_ack[command.id] = link
            return True
        # A router that reconnects may send a job again, and its old link's commands may come late.
        if (owner := self._owners.get(command.id)) and owner[0] > link:
            return False
        self._disown(command.id)
        if isinstance(command, Isolate):
            self._isolated.add(command.id)
        if isinstance(command, Cancel | Release):
            self._isolated.discard(command.id)
        else:
            charge = command.charge if isinstance(command, Job) else 0
            tenant = command.tenant if isinstance(command, Job) else Tenant()
            self._owners[command.id] = link, charge, tenant
            buffer.holdings.add(tenant, 1, charge)
            self._charge += charge
            buffer.jobs += 1
            buffer.charge += charge
        return True

    def _disown(self, job_id: str) -> None:
        if owner := self._owners.pop(job_id, None):
            link, charge, tenant = owner
            self._charge -= charge
            if buffer := self.buffers.get(link):
                buffer.jobs -= 1
                buffer.charge -= charge
                buffer.holdings.add(tenant, -1, -charge)

    def _holdings_beside(self, own: ReportBuffer) -> tuple[Holding, ...]:
        others = Holdings()
        for buffer in self.buffers.values():
            for holding in buffer.holdings if buffer is not own else ():
                others.add(*holding)
        return tuple(others)

    def _buffer(self, link: int) -> ReportBuffer:
        if link not in self.buffers:
            raise LinkClosedError("The worker has closed this link and cancelled its jobs.")
        return self.buffers[link]

    def _close_silent_links(self) -> None:
        oldest = self._clock() - self._lease_seconds
        for link in [link for link, buffer in self.buffers.items() if buffer.last_taken < oldest]:
            self._close(link, f"it fetched no report for {self._lease_seconds:g} seconds")

    def _close(self, link: int, reason: str) -> None:
        _log.warning("Closed a router's link, because %s", reason)
        self.disconnect(link)


def _events(
    changes: dict[Listing, bool], tier: Tier | None
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The hashes that one tier has listed, and those that it has unlisted."""
    own = [(name, listed) for (where, name), listed in changes.items() if where == tier]
    return tuple(n for n, listed in own if listed), tuple(n for n, listed in own if not listed)
