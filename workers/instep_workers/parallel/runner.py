"""Executes a step plan on all of a worker's ranks, from rank 0."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from instep_kernels.batch import Batch
from instep_kernels.cache_layers import CacheMemory
from instep_kernels.ops import Backend, Compile, Forward, Program
from instep_kernels.sampling import SampledToken, SampleRequest
from instep_workers.engine.image_encoder import ImageEncoder
from instep_workers.engine.model_runner import Runner, StartSampling, build_batch
from instep_workers.engine.plan import StepPlan
from instep_workers.parallel.group import Leader
from instep_workers.parallel.stage import CopyPage, RunStep, Stage


class GroupRunner(Runner):
    """The model runner of a worker with several ranks.

    The other ranks get each command at once. Rank 0 is on the last stage, and defers its own until
    the tokens are wanted, so that it can first start more steps for the earlier stages.
    """

    def __init__(
        self, backend: Backend, leader: Leader, stage: Stage, encoder: ImageEncoder | None
    ) -> None:
        self.backend, self.leader, self._stage = backend, leader, stage
        self._commands: deque[RunStep | CopyPage] = deque()
        self.encoder = encoder
        self.steps_in_flight = leader.shard.stages

    @property
    def queued_commands(self) -> int:
        """How many commands the other ranks have been sent, and rank 0 has yet to execute."""
        return len(self._commands)

    def run(self, plan: StepPlan, requests: list[SampleRequest]) -> list[SampledToken]:
        return self.start(plan)(requests)()

    def start(self, plan: StepPlan) -> StartSampling:
        leader, batch = self.leader, build_batch(plan, self.encoder)
        bare = replace(
            batch, image_rows=batch.image_rows[:0], image_embeddings=batch.image_embeddings[:0]
        )
        # The first stage has the last ranks, and the others wait for it.
        for rank in reversed(range(1, len(leader.hosts))):
            embeds = rank >= len(leader.hosts) - leader.shard.tp_size
            leader.send(rank, RunStep(batch if embeds else bare))
        self._commands.append(RunStep(batch))
        return lambda requests: partial(self._finish, requests or [])

    def copy_page(self, source: int, destination: int) -> None:
        command = CopyPage(source, destination)
        for rank in range(1, len(self.leader.hosts)):
            self.leader.send(rank, command)
        self._commands.append(command)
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

    def _finish(self, requests: list[SampleRequest]) -> list[SampledToken]:
        logits = self._execute(self._commands.popleft())[0]
        self._make_copies()
        sampled = self.backend.sample(logits, requests) if requests else []
        # A GPU finishes a step whose transfers were aborted, with whatever was in their buffers.
        self.leader.check()
        return sampled

    def _make_copies(self) -> None:
        """Runs the queued page copies that no unfinished step comes before."""
        while self._commands and isinstance(self._commands[0], CopyPage):
            self._execute(self._commands.popleft())

    def _execute(self, command: RunStep | CopyPage) -> Sequence[torch.Tensor]:
        assert self.leader.communicator is not None
        with self.leader.in_lockstep():
            return self._stage.execute(command, self.leader.communicator)
