"""One admitted request: the stream of deltas that a frontend reads."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from typing import Literal, Self

from instep_core.errors import PositionError
from instep_core.messages import Job, Progress, Started
from instep_router.limits.pacing import ENDINGS
from instep_router.observability.metrics import Metrics
from instep_router.requests.choice import ChoiceState
from instep_router.requests.meter import Meter
from instep_router.requests.unread_logprobs import UnreadLogprobs
from instep_router.types.events import Delta, Usage
from instep_router.types.timeline import Timeline

logger = logging.getLogger(__name__)

Outcome = Literal["completed", "cancelled", "failed"]


class Generation:
    """A running request: the dispatcher writes progress into it, and a frontend iterates it.

    Use it in a `with` block: leaving the block, however that happens, releases the request.
    """

    def __init__(
        self,
        *,
        id: str,
        model: str,
        fingerprint: str,
        choices: Sequence[ChoiceState],
        n: int,
        arrived: float,
        metrics: Metrics,
        meter: Meter,
        on_exit: Callable[["Generation"], None],
        unread_logprobs: "UnreadLogprobs[Generation] | None" = None,
    ) -> None:
        self.id = id
        self.created = int(time.time())
        self.model = model
        self.seed = choices[0].job.sampling.seed
        self.priority = choices[0].job.priority
        self.adapter = choices[0].job.adapter
        self.fingerprint = fingerprint
        self.choices = choices
        self.n = n
        self.prompts = tuple(choice.job.prompt for choice in choices[::n])
        self.timeline = Timeline(time.monotonic())
        self._arrived = arrived
        self._metrics = metrics
        self._meter = meter
        resumed = sum(len(choice.tokens) for choice in choices if not choice.finish)
        meter.admitted(sum(map(len, self.prompts)), resumed)
        self._on_exit = on_exit
        sampling = choices[0].job.sampling
        scored = sampling.logprobs is not None or sampling.score_prompt
        self._unread_logprobs = unread_logprobs if scored else None
        self._unfinished = sum(not choice.finish for choice in choices)
        self._last_token_times: dict[int, float] = {}
        self._unread: dict[int, ChoiceState] = {}
        self._readable = asyncio.Event()
        self._ended = asyncio.Event()
        self._error: Exception | None = None
        if not self._unfinished:  # It was resumed after its last token.
            self._end("completed")

    @property
    def jobs(self) -> list[Job]:
        return [choice.job for choice in self.choices]

    @property
    def ended(self) -> bool:
        return self._ended.is_set()

    @property
    def usage(self) -> Usage:
        cached = 0
        for first in range(0, len(self.choices), self.n):
            # Later choices may hit what the first one computed, which saved the caller nothing.
            starts = (choice.started for choice in self.choices[first : first + self.n])
            least = min((start.cached_tokens for start in starts if start), default=0)
            # A resumed choice may find its answer so far in the cache too.
            cached += min(least, len(self.choices[first].job.prompt))
        return Usage(
            prompt_tokens=sum(map(len, self.prompts)),
            completion_tokens=sum(len(choice.tokens) for choice in self.choices),
            cached_tokens=cached,
            accepted_drafts=sum(choice.accepted_drafts for choice in self.choices),
            rejected_drafts=sum(choice.rejected_drafts for choice in self.choices),
            reasoning_tokens=sum(choice.reasoning_tokens for choice in self.choices),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end("cancelled")
        if self._unread_logprobs:
            self._unread_logprobs.keep(self, 0)
        self._on_exit(self)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Delta]:
        """All that arrived since the last read, so a slow reader gets fewer, larger deltas."""
        if self._unread_logprobs:  # The last read has been sent by now.
            held = sum(choice.unread_logprobs for choice in self._unread.values())
            self._unread_logprobs.keep(self, held)
        while not self._unread:
            if self._error:
                raise self._error
            if self.ended:
                await ENDINGS.wait()
                raise StopAsyncIteration
            self._readable.clear()
            await self._readable.wait()
        unread, self._unread = self._unread, {}
        return [choice.read() for choice in unread.values()]

    async def collect(self) -> list[Delta]:
        """Waits for the end, and returns each choice whole. Use it instead of iterating."""
        await self._ended.wait()
        await ENDINGS.wait()
        if self._error:
            raise self._error
        return [choice.read(whole=True) for choice in self.choices]

    def advance(self, choice: ChoiceState, progress: Progress) -> list["Generation"]:
        """Takes one job's progress, and returns the generations that have ended by it.

        Beside this one, that may be another, whose unread logprobs were dropped to make room.
        """
        ended: list[Generation] = []
        was_started, before = choice.started is not None, len(choice.tokens)
        held_before = choice.unread_logprobs
        try:
            choice.advance(progress)
        except Exception as error:
            # A worker counts the breaches that it finds itself.
            if isinstance(error, PositionError) and error is not progress.error:
                self._metrics.position_violations.inc()
            self.fail(error)
            return [self]
        if choice.started and not was_started:
            self._observe_start(choice, choice.started)
        if gained := len(choice.tokens) - before:
            self._observe_tokens(choice.index, gained)
        self._unread[choice.index] = choice
        self._readable.set()
        if self._unread_logprobs and not self.ended:
            added = choice.unread_logprobs - held_before
            if abandoned := self._unread_logprobs.add(self, added):
                ended.append(abandoned)
        if choice.finish:
            self._unfinished -= 1
            if not self._unfinished:
                self._end("completed")
                ended.append(self)
        return ended

    def placed(self, choice: ChoiceState, worker_id: str) -> None:
        """Notes, for the log and the trace, that `choice` was sent to a worker."""
        if move := self.timeline.place(time.monotonic(), choice.index, worker_id):
            fields = {"request_id": choice.job.request_id, "choice": choice.index}
            fields |= {"from": move.source, "to": move.target, "tokens": len(choice.tokens)}
            logger.info("Moved a job", extra=fields)

    def fail(self, error: Exception) -> None:
        if not self.ended:
            self._error = error
            self._end("failed")

    def abandon(self, error: Exception) -> None:
        """Fails, and drops what has not been read."""
        unread, self._unread = self._unread, {}
        for choice in unread.values():
            choice.read()
        self.fail(error)

    def _end(self, outcome: Outcome) -> None:
        if self.ended:
            return
        self.timeline.ended = time.monotonic()
        self._ended.set()
        self._readable.set()
        self._meter.ended()
        self._metrics.finished.labels(outcome).inc()
        if outcome == "completed":
            self._metrics.request_seconds.observe(time.monotonic() - self._arrived)

    def _observe_start(self, choice: ChoiceState, started: Started) -> None:
        if self.timeline.first_progress is None:
            self.timeline.first_progress = time.monotonic()
            self.timeline.queue_seconds = started.queue_seconds
        if not choice.job.choice:
            self._meter.cached(min(started.cached_tokens, len(choice.job.prompt)))
        if not choice.resumed:
            self._metrics.observe_start(len(choice.job.prompt), started)

    def _observe_tokens(self, index: int, count: int) -> None:
        now = time.monotonic()
        self._metrics.generated_tokens.inc(count)
        self._meter.generated(count)
        if not self._last_token_times and not any(choice.resumed for choice in self.choices):
            self._metrics.first_token_seconds.observe(now - self._arrived)
            self._meter.first_token(now - self._arrived)
        if (last := self._last_token_times.get(index)) is not None:
            self._metrics.between_tokens_seconds.observe(now - last, count)
        self._last_token_times[index] = now
