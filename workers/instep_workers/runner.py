"""Executes a step plan on a back end."""

from collections.abc import Iterable
from itertools import accumulate, chain
from typing import Protocol

import numpy as np

from instep_kernels.batch import NO_SLOT, Batch, Ints
from instep_kernels.ops import Backend, Program
from instep_kernels.sampling import Draw, Pick
from instep_workers.plan import StepPlan


class Runner(Protocol):
    def run(self, plan: StepPlan, draws: list[Draw]) -> list[Pick]:
        """Computes the spans, then makes one draw for each of their outputs, in order."""


class ModelRunner(Runner):
    def __init__(self, backend: Backend, program: Program) -> None:
        self._backend = backend
        self._program = program

    def run(self, plan: StepPlan, draws: list[Draw]) -> list[Pick]:
        logits = self._program(build_batch(plan))[0]
        return self._backend.sample(logits, draws) if draws else []


def _ints(values: Iterable[int]) -> Ints:
    return np.fromiter(values, np.int32)


def build_batch(plan: StepPlan) -> Batch:
    starts = list(accumulate((len(span.tokens) for span in plan), initial=0))
    outputs: list[int] = []
    state_writes = np.full(starts[-1], NO_SLOT, np.int32)
    for span, first_row in zip(plan, starts, strict=False):
        outputs += (first_row + position - span.start for position in span.outputs)
        for length, slot in span.state_writes:
            state_writes[first_row + length - 1 - span.start] = slot
    tables = [table for span in plan for table in span.pages]
    return Batch(
        tokens=_ints(chain.from_iterable(span.tokens for span in plan)),
        positions=_ints(chain.from_iterable(range(span.start, span.end) for span in plan)),
        span_starts=_ints(starts),
        outputs=_ints(outputs),
        pages=_ints(chain.from_iterable(tables)),
        page_starts=_ints(accumulate(map(len, tables), initial=0)),
        state_reads=_ints([span.state_read for span in plan]),
        state_writes=state_writes,
    )
