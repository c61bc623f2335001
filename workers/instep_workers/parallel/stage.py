"""What one rank runs, and rank 0's commands to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch

from instep_core.errors import DeviceFullError
from instep_kernels.batch import Batch
from instep_kernels.ops import Program
from instep_workers.parallel.communicator import Communicator
from instep_workers.parallel.lockstep import GpuLockstep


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


@dataclass(frozen=True, slots=True)
class StepStarted:
    """A GPU rank's answer to each step of the model, once it has launched all its work."""

    error: DeviceFullError | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Stage:
    """One rank's compiled pipeline stage."""

    program: Program
    input_width: int
    """The width of what the previous stage sends. Zero on the first stage."""
    last: bool
    copy_page: Callable[[int, int], None]
    lockstep: GpuLockstep | None = None
    """On each GPU of several."""
    head_programs: list[Program] = field(default_factory=list)

    def execute(
        self, command: RunStep | CopyPage, communicator: Communicator
    ) -> Sequence[torch.Tensor] | DeviceFullError:
        """Returns a lack of memory that has left the ranks in step, and raises any other error."""
        if isinstance(command, CopyPage):
            self.copy_page(command.source, command.destination)
            return ()
        try:
            if command.head is not None:
                return self.head_programs[command.head](command.batch)
            return self._run_model(command.batch, communicator)
        except DeviceFullError as error:
            if not self.lockstep:
                raise
            if not self.last:
                rows = len(command.batch.tokens)
                communicator.send_to_next_stage(self.lockstep.blank_result(self.program, rows))
            return error

    def _run_model(self, batch: Batch, communicator: Communicator) -> Sequence[torch.Tensor]:
        # Transfers stay outside the program, which may pad a step and replay it as a graph.
        lockstep, rows, width = self.lockstep, len(batch.tokens), self.input_width
        if lockstep and len(batch.fed_samples):
            lockstep.share_sampled(int(batch.fed_samples.max()) + 1)
        if width:
            into = lockstep.spare(torch.float32, rows, width) if lockstep else None
            x = communicator.receive_from_previous_stage(rows, width, into)
            batch = replace(batch, inputs=(x.numpy() if x.is_cpu else x,))
        results = self.program(batch)
        if not self.last:
            communicator.send_to_next_stage(results[0])
        return results
