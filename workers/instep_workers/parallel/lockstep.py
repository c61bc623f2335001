"""Keeps a worker's GPU ranks in the same sequence of transfers, with no wait for the host."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from instep_core.errors import DeviceFullError
from instep_kernels.batch import Batch
from instep_kernels.gpu.program import GpuProgram
from instep_kernels.ops import Forward, Program
from instep_workers.kv_cache.profile_run import USUAL_OUTPUTS, ProfileRun
from instep_workers.parallel.communicator import Communicator, Gather
from instep_workers.sharding.shard import Shard

if TYPE_CHECKING:
    from instep_kernels.gpu.backend import GpuBackend


@dataclass(slots=True)
class _Script:
    """A program's all-gathers, in order. Each one's size is linear in a step's rows and outputs."""

    per_row: list[Gather]
    per_output: list[int]
    result_width: int
    holds: bool = True
    """Whether every step so far has followed it."""

    def gathers(self, rows: int, outputs: int) -> list[Gather]:
        sized = (
            Gather(dtype, rows * count + outputs * more)
            for (dtype, count), more in zip(self.per_row, self.per_output, strict=True)
        )
        return [gather for gather in sized if gather.elements]


class GpuLockstep:
    """One rank's means to share sampled tokens, and to outlive a lack of memory within a step.

    The other ranks cannot be called back from a collective. So a rank that fails takes part in the
    rest of the step's transfers with zeros, in a buffer kept for that, and rank 0 drops the step.
    That cannot serve a step that the others replay: NCCL needs all ranks to replay, or none.
    """

    def __init__(self, backend: "GpuBackend", communicator: Communicator, shard: Shard) -> None:
        self._backend, self._communicator = backend, communicator
        self._shard, self._tp_size = shard, shard.tp_size
        self._spare = backend.reserve(1, 0)[0]
        self._scripts: dict[Forward, _Script] = {}
        self._result_widths: dict[Program, int] = {}

    def rehearse(self, run: ProfileRun) -> None:
        """Learns a program's all-gathers, and grows the spare buffer to hold any of its transfers.

        Every rank of the stage calls this at once, before the cache is sized.
        """
        program = self._backend.compile(run.forward, run.scratch_cache(self._backend))
        probe = replace(run, outputs=min(run.outputs, 1))
        _, one = self._logged(program, probe.batch(1, 1))
        results, two = self._logged(program, probe.batch(1, 2))
        per_row = [Gather(a.dtype, b.elements - a.elements) for a, b in zip(one, two, strict=True)]
        per_output = [a.elements - b.elements for a, b in zip(one, per_row, strict=True)]
        width = results[0].shape[1]
        self._scripts[run.forward] = script = _Script(per_row, per_output, width)

        rows = max(run.rows, program.padded_size(run.batch(1, run.rows))[0])
        # A failed step with more outputs must find room for them.
        gathers = script.gathers(rows, min(rows, run.outputs, USUAL_OUTPUTS))
        passed_on = [*run.input_widths, 0 if self._shard.last else width]
        size = max(
            *(self._tp_size * count * dtype.itemsize for dtype, count in gathers),
            *(4 * rows * columns for columns in passed_on),
            8 * rows * self._tp_size,
        )
        if size > len(self._spare):
            self._spare = self._backend.reserve(1, size)[0]

    def capture_together(self, program: GpuProgram) -> None:
        """Keeps its graphs the same on every rank of the stage, if they hold all-gathers."""
        if self._tp_size > 1:
            program.capture_together(self._communicator.all_agree)

    def watch(self, program: GpuProgram, run: ProfileRun) -> Program:
        """The program, which now raises DeviceFullError only with all of its all-gathers made.

        `run` has been rehearsed, and the program has yet to run.
        """
        self.capture_together(program)
        script = self._scripts[run.forward]
        watched = partial(self._run, program, script)
        self._result_widths[watched] = script.result_width
        return watched

    def spare(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Valid until the next call. Only a step of unusual size makes this allocate."""
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._spare):
            return torch.empty(shape, dtype=dtype, device=self._spare.device)
        return self._spare[:size].view(dtype).view(shape)

    def blank_result(self, program: Program, rows: int) -> Tensor:
        """What the next stage gets from a step that failed."""
        return self.spare(torch.float32, rows, self._result_widths[program]).zero_()

    def share_sampled(self, count: int) -> None:
        """Gives every rank of the stage the first tokens that rank 0 is sampling."""
        backend, sampled_here = self._backend, self._shard.leads
        gathered = self.spare(torch.int32, self._tp_size, count, 2)
        if sampled_here:
            gathered[0] = backend.latest_sampled[0, :count]
        self._communicator.gather_in_place(gathered)
        if not sampled_here:
            backend.latest_sampled = gathered[:1]

    def _logged(self, program: Program, batch: Batch) -> tuple[Sequence[Tensor], list[Gather]]:
        with self._communicator.logging() as made:
            return program(batch), made

    def _run(self, program: GpuProgram, script: _Script, batch: Batch) -> Sequence[Tensor]:
        with self._communicator.logging() as made:
            try:
                results = program(batch)
            except DeviceFullError as error:
                # Only the message, so that the step's activations are freed.
                failure = str(error)
            else:
                # A replayed graph logs nothing.
                if made and made != script.gathers(*program.padded_size(batch)):
                    script.holds = False
                return results
        wanted = script.gathers(*program.padded_size(batch))
        if wanted and program.has_graph(batch):
            raise RuntimeError(f"{failure}, in a step that the other ranks replay as a graph")
        if not script.holds or made != wanted[: len(made)]:
            raise RuntimeError(f"{failure}, at an unknown place among the step's transfers")
        for dtype, count in wanted[len(made) :]:
            self._communicator.gather_in_place(self.spare(dtype, self._tp_size, 1, count).zero_())
        raise DeviceFullError(failure)
