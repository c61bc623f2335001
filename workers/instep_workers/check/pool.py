"""Runs cases side by side in child processes, as far as the GPU's memory allows."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import wait

from instep_workers.check.case import CheckError, Needs, Outcome, SkipError
from instep_workers.check.child import Child, ChildLostError


@dataclass(frozen=True, slots=True)
class _Running:
    name: str
    gpu_bytes: int
    since: float


class Pool:
    """A process in which a case fails is replaced: after a fault, CUDA fails every later call."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._idle: list[Child] = []
        self._running: dict[Child, _Running] = {}

    def call(self, call: Callable[[], object]) -> object:
        """Runs something that is no case, and waits for it."""
        self._idle = self._idle or [Child()]
        self._idle[0].start(call)
        return self._idle[0].result(self._timeout)

    def run(
        self,
        run_case: Callable[[str], str],
        cases: Mapping[str, Needs],
        jobs: int,
        gpu_bytes: float,
    ) -> Iterator[Outcome]:
        """Outcomes as they come. Large cases are also the slow ones, so they start first."""
        while len(self._idle) > jobs:
            self._idle.pop().close()
        waiting = sorted(cases, key=lambda name: -cases[name].gpu_bytes)
        while waiting or self._running:
            for name in list(waiting):
                needed = cases[name].gpu_bytes
                taken = sum(running.gpu_bytes for running in self._running.values())
                fits = not (needed and taken) or taken + needed <= gpu_bytes
                if fits and len(self._running) < jobs:
                    waiting.remove(name)
                    child = self._idle.pop() if self._idle else Child()
                    self._running[child] = _Running(name, needed, time.monotonic())
                    child.start(partial(run_case, name))
            yield self._finish(self._next_to_end())

    def close(self) -> None:
        for child in (*self._idle, *self._running):
            child.close()
        self._idle, self._running = [], {}

    def _next_to_end(self) -> Child:
        """One that has answered, or else the oldest once its time is up."""
        oldest, running = next(iter(self._running.items()))
        left = max(running.since + self._timeout - time.monotonic(), 0)
        ready = wait([child.connection for child in self._running], left)
        return next((child for child in self._running if child.connection in ready), oldest)

    def _finish(self, child: Child) -> Outcome:
        running = self._running.pop(child)
        seconds = round(time.monotonic() - running.since, 2)
        try:
            outcome = Outcome(running.name, "ok", child.result(0), seconds)
        except SkipError as error:
            outcome = Outcome(running.name, "skipped", str(error), seconds)
        except Exception as error:
            child.close()
            plain = isinstance(error, CheckError | ChildLostError) or type(error) is RuntimeError
            text = ("" if plain else f"{type(error).__name__}: ") + " ".join(str(error).split())
            trace = "".join(getattr(error, "__notes__", ()))
            return Outcome(running.name, "failed", text, seconds, trace)
        self._idle.append(child)
        return outcome
