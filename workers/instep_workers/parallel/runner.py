"""Executes a step plan on all of a worker's ranks, from rank 0."""

import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import torch

from instep_core.errors import DeviceFullError
from instep_kernels.batch import Batch
from instep_kernels.cache_layers import CacheMemory
from instep_kernels.ops import Backend, Compile, Forward, Program
from instep_kernels.sampling import SampledToken, SampleRequest
from instep_workers.engine.image_encoder import ImageEncoder
from instep_workers.engine.model_runner import (
    Runner,
    StartSampling,
    Wait,
    build_batch,
    without_embeddings,
)
from instep_workers.engine.plan import StepPlan
from instep_workers.parallel.group import Leader
from instep_workers.parallel.stage import CopyPage, RunStep, Stage, StepStarted


class GroupRunner(Runner):
    """The model runner of a worker with several ranks.

    The other ranks get each command at once. In a pipeline rank 0 is on the last stage, and defers
    its own until the tokens are wanted, so that it can first start more steps for earlier stages.
    One stage of GPUs overlaps its steps as one GPU does.
    """

    def __init__(
        self, backend: Backend, leader: Leader, stage: Stage, encoder: ImageEncoder | None
    ) -> None:
        self.backend, self.leader, self._stage = backend, leader, stage
        self._commands: deque[RunStep | CopyPage] = deque()
        self._unfinished: deque[threading.Event] = deque()
        """One for each of those, and for the one that is being executed."""
        self.encoder = encoder
        self.feeds_sampled = bool(stage.lockstep) and leader.shard.stages == 1
        self.steps_in_flight = 2 if self.feeds_sampled else leader.shard.stages
        self._started = self._answered = 0
        """How many steps the other ranks were sent, and for how many their answers were read."""

    @property
    def queued_commands(self) -> int:
        """How many commands the other ranks have been sent, and rank 0 has yet to execute."""
        return len(self._commands)

    def caught_up(self) -> threading.Event:
        """Is set once rank 0 has executed the commands so far. Safe from any thread."""
        try:
            return self._unfinished[-1]
        except IndexError:
            (done := threading.Event()).set()
            return done

    def run(self, plan: StepPlan, requests: list[SampleRequest]) -> list[SampledToken]:
        return self.start(plan)(requests)()

    def start(self, plan: StepPlan) -> StartSampling:
        leader, batch = self.leader, build_batch(plan, self.encoder)
        bare = without_embeddings(batch)
        # The first stage has the last ranks, and the others wait for it.
        for rank in reversed(range(1, len(leader.hosts))):
            embeds = rank >= len(leader.hosts) - leader.shard.tp_size
            leader.send(rank, RunStep(batch if embeds else bare))
        # An image decides whether a step is padded and replayed, so a stage's ranks get it alike.
        self._enqueue(RunStep(batch if leader.shard.first else bare))
        self._started += 1
        if self.feeds_sampled:
            return partial(self._start_sampling, self._started, self._run_next())
        return partial(self._defer, self._started)

    def copy_page(self, source: int, destination: int) -> None:
        command = CopyPage(source, destination)
        for rank in range(1, len(self.leader.hosts)):
            self.leader.send(rank, command)
        self._enqueue(command)
        self._make_copies()

    def compile_head(self, compile_own: Compile, forward: Forward, memory: CacheMemory) -> Program:
        """The last stage's other ranks compile the same programs, in the same order."""
        programs, leader = self._stage.head_programs, self.leader
        index = len(programs)
        programs.append(compile_own(forward, memory))
        if leader.shard.tp_size == 1:
            return programs[index]

        def run(batch: Batch) -> Sequence[torch.Tensor]:
            inputs = (x.cpu().numpy() if isinstance(x, torch.Tensor) else x for x in batch.inputs)
            command = RunStep(replace(batch, inputs=tuple(inputs)), index)
            for rank in range(1, leader.shard.tp_size):
                leader.send(rank, command)
            return self._execute(command)

        return run

    def ops_run(self) -> int:
        return self.backend.ops_run() + self.leader.others_ops_run

    def close(self) -> None:
        self.leader.close()

    def _defer(self, step: int, requests: list[SampleRequest] | None) -> Wait:
        return lambda: self._start_sampling(step, self._run_next(), requests)()

    def _run_next(self) -> torch.Tensor:
        """Rank 0's part of the oldest queued step. Returns its logits."""
        try:
            return self._execute_next()[0]
        finally:
            self._make_copies()

    def _start_sampling(
        self, step: int, logits: torch.Tensor, requests: list[SampleRequest] | None
    ) -> Wait:
        wait = self.backend.start_sampling(logits, requests) if requests else list

        def finish() -> list[SampledToken]:
            sampled = wait()
            if self._stage.lockstep:
                self._check_others(step)
            # A GPU finishes a step whose transfers were aborted, with whatever their buffers held.
            self.leader.check()
            return sampled

        return finish

    def _check_others(self, step: int) -> None:
        """Raises if a rank had no memory for it. Skips the answers to steps that failed here."""
        answers: list[StepStarted] = []
        while self._answered < step:
            answers = cast(list[StepStarted], self.leader.receive_from_all())
            self._answered += 1
        for rank, answer in enumerate(answers, 1):
            if answer.error:
                raise DeviceFullError(f"Rank {rank}: {answer.error}")

    def _make_copies(self) -> None:
        """Runs the queued page copies that no unfinished step comes before."""
        while self._commands and isinstance(self._commands[0], CopyPage):
            self._execute_next()

    def _enqueue(self, command: RunStep | CopyPage) -> None:
        self._commands.append(command)
        self._unfinished.append(threading.Event())

    def _execute_next(self) -> Sequence[torch.Tensor]:
        try:
            return self._execute(self._commands.popleft())
        finally:
            self._unfinished.popleft().set()

    def _execute(self, command: RunStep | CopyPage) -> Sequence[torch.Tensor]:
        assert self.leader.communicator is not None
        with self.leader.in_lockstep():
            results = self._stage.execute(command, self.leader.communicator)
        if isinstance(results, DeviceFullError):
            raise results
        return results
