"""The convolution and both recurrences: right, and the same bits however a sequence is run."""

from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate

import numpy as np
import pytest
import torch

from instep_kernels.batch import NO_SLOT, Batch
from instep_kernels.cache_layers import CacheMemory, StateLayer
from instep_kernels.cpu.backend import CpuBackend, supported_isas
from instep_kernels.mixer_ops import Convolution, Decay, GatedDelta, Mamba2
from instep_kernels.reference.backend import ReferenceBackend

ROWS, SLOTS, OFFSET = 37, 48, 64


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def slow_decay(backend, heads):
    rates = -(noise(heads, seed=1) - 2.5).exp()
    return Decay(rates=backend.vector(rates), step_bias=backend.vector(noise(heads, seed=2)))


@dataclass(frozen=True)
class Convolving:
    channels: int
    taps: int
    biased: bool

    def describe(self, backend):
        """The op's name, the widths of its inputs, and its layer."""
        layer = Convolution(
            taps=backend.vector(noise(self.taps, self.channels, seed=3)),
            bias=backend.vector(noise(self.channels, seed=4)) if self.biased else None,
            silu=self.biased,
            state=StateLayer((self.taps - 1) * self.channels),
        )
        return "convolve", [self.channels], layer


@dataclass(frozen=True)
class Mamba:
    heads: int
    size: int
    groups: int
    depth: int
    limits: tuple = (0.0, float("inf"))

    def describe(self, backend):
        layer = Mamba2(
            decay=slow_decay(backend, self.heads),
            step_limits=self.limits,
            skip=backend.vector(noise(self.heads, seed=5)),
            groups=self.groups,
            state=StateLayer(self.heads * self.size * self.depth),
        )
        shared = self.groups * self.depth
        return "mamba2", [self.heads * self.size, shared, shared, self.heads], layer


@dataclass(frozen=True)
class Delta:
    heads: int
    size: int
    key_heads: int
    depth: int
    tiled: bool = False

    def describe(self, backend):
        layer = GatedDelta(
            decay=slow_decay(backend, self.heads),
            key_heads=self.key_heads,
            tiled=self.tiled,
            state=StateLayer(self.heads * self.size * self.depth),
        )
        keys = self.key_heads * self.depth
        return "gated_delta", [keys, keys, self.heads * self.size, self.heads, self.heads], layer


CASES = [
    Convolving(75, 3, biased=False),
    Convolving(512, 4, biased=True),
    Convolving(7, 1, biased=True),
    Mamba(4, 64, 2, 128),
    Mamba(18, 21, 3, 7, limits=(0.3, 1.5)),
    Delta(4, 128, 2, 128),
    Delta(18, 21, 3, 19),
    Delta(6, 8, 2, 16, tiled=True),
]
every_case = pytest.mark.parametrize("case", CASES, ids=repr)


def ints(values):
    return np.array(values, np.int32)


class Machine:
    """One op and its slots, which start as NaNs so that a stray read shows."""

    def __init__(self, case, backend=None, change=lambda layer: layer):
        backend = backend or CpuBackend()
        name, widths, layer = case.describe(backend)
        layer = change(layer)
        self.width = sum(widths)
        self.states = backend.reserve(SLOTS, 2 * OFFSET + 4 * layer.state.size).fill_(255)
        memory = CacheMemory(
            pages=backend.reserve(1, 64),
            kv_dtype=torch.float32,
            kv_places={},
            states=self.states,
            state_offsets={layer.state: OFFSET},
        )

        def forward(ops):
            x = ops.input(0, self.width)
            ends = zip(accumulate(widths), widths, strict=True)
            return [getattr(ops, name)(*(ops.columns(x, end - n, n) for end, n in ends), layer)]

        self._program = backend.compile(forward, memory)

    def inputs(self, rows=ROWS, seed=9):
        return noise(rows, self.width, seed=seed)

    def step(self, spans, reads, writes):
        x = torch.cat(spans)
        batch = Batch(
            tokens=ints([0] * len(x)),
            positions=ints([0] * len(x)),
            span_starts=ints([0, *accumulate(map(len, spans))]),
            state_reads=ints(reads),
            state_writes=ints(writes),
            inputs=(x.numpy(),),
        )
        return self._program(batch)[0].clone()

    def run(self, x, read=NO_SLOT, write=0):
        return self.step([x], [read], only_last(len(x), write))


def only_last(rows, slot):
    return [NO_SLOT] * (rows - 1) + [slot]


@cache
def whole(case):
    """A lone run's outputs and last state."""
    machine = Machine(case)
    return machine.run(machine.inputs()), machine.states[0].clone()


@every_case
def test_agrees_with_the_reference(case):
    reference = Machine(case, ReferenceBackend())
    x = reference.inputs()
    expected = torch.cat([reference.run(x[:20]), reference.run(x[20:], read=0, write=1)])
    torch.testing.assert_close(whole(case)[0], expected, atol=2e-5 * expected.abs().max(), rtol=0)


@pytest.mark.parametrize("case", [Mamba(18, 21, 3, 7), Delta(18, 21, 3, 19)], ids=repr)
def test_steps_far_from_zero(case):
    machine, reference = Machine(case), Machine(case, ReferenceBackend())
    x = machine.inputs()
    x[:, -36:] *= 60
    expected = reference.run(x)
    torch.testing.assert_close(machine.run(x), expected, atol=2e-5 * expected.abs().max(), rtol=0)


@every_case
@pytest.mark.parametrize("size", [1, 2, 16])
def test_any_chunks(case, size):
    machine = Machine(case)
    chunks = machine.inputs().split(size)
    outputs = [machine.run(chunk, read=i - 1, write=i) for i, chunk in enumerate(chunks)]
    assert torch.equal(torch.cat(outputs), whole(case)[0])
    assert torch.equal(machine.states[len(chunks) - 1], whole(case)[1])


@every_case
def test_a_state_saved_in_mid_span_resumes_exactly(case):
    machine = Machine(case)
    x, saved = machine.inputs(), {0: 1, 1: 2, 17: 3, ROWS - 2: 4}
    writes = [saved.get(row, NO_SLOT) for row in range(ROWS - 1)] + [0]
    assert torch.equal(machine.step([x], [NO_SLOT], writes), whole(case)[0])
    for row, slot in saved.items():
        assert torch.equal(machine.run(x[row + 1 :], slot, 5), whole(case)[0][row + 1 :])
        assert torch.equal(machine.states[5], whole(case)[1])


@every_case
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("isa", supported_isas())
def test_in_a_crowd_on_any_threads_and_instruction_set(case, threads, isa):
    machine = Machine(case, CpuBackend(threads, isa))
    x = machine.inputs()
    machine.run(x[:10], write=7)
    before = machine.states.clone()
    spans = [machine.inputs(1, seed=1), x[10:], machine.inputs(5, seed=2)]
    writes = [1, *only_last(ROWS - 10, 2), *only_last(5, 3)]
    outputs = machine.step(spans, [7, 7, NO_SLOT], writes)
    assert torch.equal(outputs[1:-5], whole(case)[0][10:])
    assert torch.equal(machine.states[2], whole(case)[1])

    before[1:4, OFFSET:-OFFSET] = machine.states[1:4, OFFSET:-OFFSET]
    assert torch.equal(machine.states, before), "memory outside the written slots changed"


each_op = pytest.mark.parametrize("case", [CASES[0], CASES[4], CASES[6]], ids=repr)


@each_op
@pytest.mark.parametrize(
    ("reads", "writes", "complaint"),
    [
        ([], [0, 1], "needs a slot"),
        ([0], [1], "needs a slot"),
        ([SLOTS], [0, 1], "outside the cache"),
        ([0], [-2, 1], "outside the cache"),
        ([0], [NO_SLOT, SLOTS], "outside the cache"),
        ([0], [1, NO_SLOT], "last row"),
        ([0], [0, 1], "both read and written"),
        ([0], [1, 1], "written twice"),
    ],
)
def test_wrong_slots_are_refused_before_any_is_written(case, reads, writes, complaint):
    machine = Machine(case)
    with pytest.raises(ValueError, match=complaint):
        machine.step([machine.inputs(2)], reads, writes)
    assert (machine.states == 255).all()


@each_op
def test_a_state_of_the_wrong_size_is_refused(case):
    with pytest.raises(ValueError, match="state has the wrong size"):
        Machine(case, change=lambda layer: replace(layer, state=StateLayer(layer.state.size - 1)))


@pytest.mark.parametrize("case", [Mamba(4, 8, 3, 8), Delta(4, 8, 3, 8)], ids=repr)
def test_heads_that_do_not_fit_their_groups_are_refused(case):
    with pytest.raises(ValueError, match="do not fit its groups"):
        Machine(case)
