"""What one rank runs, and the orders that tell it to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch

from instep_kernels.batch import Batch
from instep_kernels.ops import Program
from instep_workers.parallel.peers import Peers


@dataclass(frozen=True, slots=True)
class Step:
    batch: Batch
    head: int | None = None
    """Which of a drafting head's programs to run, in place of the model."""


@dataclass(frozen=True, slots=True)
class Copy:
    source: int
    destination: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Stage:
    program: Program
    input_width: int
    """Of what the stage before hands on. Zero on the first."""
    last: bool
    copy_page: Callable[[int, int], None]
    head_programs: list[Program] = field(default_factory=list)

    def obey(self, order: Step | Copy, peers: Peers) -> Sequence[torch.Tensor]:
        if isinstance(order, Copy):
            self.copy_page(order.source, order.destination)
            return ()
        batch = order.batch
        if order.head is not None:
            return self.head_programs[order.head](batch)
        # Stages meet outside their programs, which may pad a step and replay it as a graph.
        if self.input_width:
            x = peers.take_over(len(batch.tokens), self.input_width)
            batch = replace(batch, inputs=(x.numpy() if x.is_cpu else x,))
        results = self.program(batch)
        if not self.last:
            peers.hand_on(results[0])
        return results
