"""What one rank runs, and rank 0's commands to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch

from instep_kernels.batch import Batch
from instep_kernels.ops import Program
from instep_workers.parallel.communicator import Communicator


@dataclass(frozen=True, slots=True)
class RunStep:
    """A command to run one forward pass."""

    batch: Batch
    head: int | None = None
    """Which of a drafting head's programs to run, in place of the model."""


@dataclass(frozen=True, slots=True)
class CopyPage:
    """A command to copy one page of the KV cache."""

    source: int
    destination: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Stage:
    """One rank's compiled pipeline stage."""

    program: Program
    input_width: int
    """The width of what the previous stage sends. Zero on the first stage."""
    last: bool
    copy_page: Callable[[int, int], None]
    head_programs: list[Program] = field(default_factory=list)

    def execute(
        self, command: RunStep | CopyPage, communicator: Communicator
    ) -> Sequence[torch.Tensor]:
        if isinstance(command, CopyPage):
            self.copy_page(command.source, command.destination)
            return ()
        batch = command.batch
        if command.head is not None:
            return self.head_programs[command.head](batch)
        # Transfers stay outside the program, which may pad a step and replay it as a graph.
        if self.input_width:
            x = communicator.receive_from_previous_stage(len(batch.tokens), self.input_width)
            batch = replace(batch, inputs=(x.numpy() if x.is_cpu else x,))
        results = self.program(batch)
        if not self.last:
            communicator.send_to_next_stage(results[0])
        return results
