"""A worker's links to its routers: whose each job is, and who hears what."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count

from instep_core.messages import Cancel, Command, Isolate, Job, LinkClosedError, Load, Report
from instep_workers.service.command_queue import StepOutput
from instep_workers.service.report_buffer import LOAD_SECONDS, ReportBuffer

_log = logging.getLogger(__name__)

MAX_UNREAD = 250_000
"""Steps of jobs that one router has not fetched."""
MAX_COMMANDS = 100_000
# After this long without a report, another router's metrics show the worker.
_COUNTER_ABSENT_SECONDS = 10.0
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
    ) -> None:
        self._load = load
        self._lease_seconds = lease_seconds
        self._clock = clock
        self._numbers = count()
        self._outboxes: dict[int, ReportBuffer] = {}
        self._commands: list[tuple[int, Command]] = []
        self._owners: dict[str, tuple[int, int]] = {}
        """Each job's link and charge."""
        self._reserved: set[str] = set()
        """These keep their owner after their end, until it cancels them."""
        self._charge = 0
        self._askers: dict[str, int] = {}
        self._has_orphans = False
        self._listed: set[int] = set()
        self._counter: int | None = None
        self._counted = Load()
        self._owed_since: float | None = None
        """Since when the engine has had work and computed nothing."""
        self._ops_run = ops_run
        self._ops_seen = ops_run()
        self._empty_steps = 0

    @property
    def has_commands(self) -> bool:
        return bool(self._commands) or self._has_orphans

    def load(self, memory_bytes: int = 0) -> Load:
        now, ops_before, self._ops_seen = self._clock(), self._ops_seen, self._ops_run()
        computing = self._ops_seen > ops_before and self._empty_steps < MAX_EMPTY_STEPS
        if computing and self._owed_since is not None:
            self._owed_since = now
        stalled = 0.0 if self._owed_since is None else now - self._owed_since
        return replace(self._load, stalled_seconds=stalled, memory_bytes=memory_bytes)

    def connect(self) -> int:
        link = next(self._numbers)
        self._outboxes[link] = ReportBuffer(self._clock(), self._listed)
        return link

    def disconnect(self, link: int) -> None:
        if (outbox := self._outboxes.pop(link, None)) and outbox.jobs:
            self._has_orphans = True

    def post(self, link: int, commands: Sequence[Command]) -> None:
        if len(self._commands) >= MAX_COMMANDS:
            self._close(link, "it sent more commands than can wait")
        self._outbox(link)
        self._commands += ((link, command) for command in commands)
        if commands and self._owed_since is None:
            self._owed_since = self._clock()

    def due(self, link: int) -> float:
        """When the link's next report should leave. Infinite if there is no news."""
        return self._outbox(link).due

    def take_report(self, link: int, memory_bytes: int = 0) -> Report:
        outbox, now, load = self._outbox(link), self._clock(), self.load(memory_bytes)
        progress, replies, changes = outbox.take(now)
        self._close_silent_links()
        counted_before = None
        counter = None if self._counter is None else self._outboxes.get(self._counter)
        if counter is None or now - counter.last_taken > _COUNTER_ABSENT_SECONDS:
            self._counter, counted_before = link, self._counted
        if self._counter == link:
            self._counted = load
        return Report(
            progress,
            load,
            replies,
            listed=tuple(name for name, listed in changes.items() if listed),
            unlisted=tuple(name for name, listed in changes.items() if not listed),
            other_jobs=len(self._owners) - outbox.jobs,
            other_charge=self._charge - outbox.charge,
            counted=self._counter == link,
            counted_before=counted_before,
        )

    def take_commands(self) -> list[Command]:
        """For the engine, which must obey them before its next step."""
        self._close_silent_links()
        taken: list[Command] = []
        if self._has_orphans:
            orphans = [id_ for id_, (link, _) in self._owners.items() if link not in self._outboxes]
            taken += map(Cancel, orphans)
            for job_id in orphans:
                self._disown(job_id)
            self._reserved.difference_update(orphans)
        posted, self._commands, self._has_orphans = self._commands, [], False
        return taken + [command for link, command in posted if self._record(link, command)]

    def publish(self, news: StepOutput) -> bool:
        """Returns whether some report is now due sooner."""
        dues = [outbox.due for outbox in self._outboxes.values()]
        computed = news.load.computed_tokens_total > self._load.computed_tokens_total
        if not (news.busy or self._commands):
            self._owed_since, self._empty_steps = None, 0
        elif computed or news.progress or self._owed_since is None:
            self._owed_since, self._empty_steps = self._clock(), 0
        else:
            self._empty_steps += 1
        self._load = news.load
        for progress in news.progress:
            if owner := self._owners.get(progress.id):
                if outbox := self._outboxes.get(owner[0]):
                    outbox.add_progress(progress)
                if (progress.finish or progress.error) and progress.id not in self._reserved:
                    self._disown(progress.id)
        for reply in news.replies:
            owner = self._owners.get(reply.id)
            link = owner[0] if owner else self._askers.pop(reply.id, -1)
            if outbox := self._outboxes.get(link):
                outbox.add_reply(reply)
        for name, listed in news.cache_changes.items():
            (self._listed.add if listed else self._listed.discard)(name)
        for link, outbox in list(self._outboxes.items()):
            outbox.add_changes(news.cache_changes)
            outbox.hasten(LOAD_SECONDS if news.busy else 0.0)
            if outbox.unread > MAX_UNREAD:
                self._close(link, "it has left too much unread")
        return dues != [outbox.due for outbox in self._outboxes.values()]

    def _record(self, link: int, command: Command) -> bool:
        """Returns whether the command still stands."""
        if (outbox := self._outboxes.get(link)) is None:
            return False
        if not isinstance(command, Job | Isolate | Cancel):
            self._askers[command.id] = link
            return True
        # A router that links anew may send a job again, and its old link's words may come late.
        if (owner := self._owners.get(command.id)) and owner[0] > link:
            return False
        self._disown(command.id)
        if isinstance(command, Isolate):
            self._reserved.add(command.id)
        if isinstance(command, Cancel):
            self._reserved.discard(command.id)
        else:
            charge = command.charge if isinstance(command, Job) else 0
            self._owners[command.id] = link, charge
            self._charge += charge
            outbox.jobs += 1
            outbox.charge += charge
        return True

    def _disown(self, job_id: str) -> None:
        if owner := self._owners.pop(job_id, None):
            link, charge = owner
            self._charge -= charge
            if outbox := self._outboxes.get(link):
                outbox.jobs -= 1
                outbox.charge -= charge

    def _outbox(self, link: int) -> ReportBuffer:
        if link not in self._outboxes:
            raise LinkClosedError("The worker has closed this link and cancelled its jobs.")
        return self._outboxes[link]

    def _close_silent_links(self) -> None:
        oldest = self._clock() - self._lease_seconds
        for link in [link for link, box in self._outboxes.items() if box.last_taken < oldest]:
            self._close(link, f"it fetched no report for {self._lease_seconds:g} seconds")

    def _close(self, link: int, reason: str) -> None:
        _log.warning("Closed a router's link, because %s", reason)
        self.disconnect(link)
