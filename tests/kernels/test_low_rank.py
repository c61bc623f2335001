"""Low-rank updates by each row's own adapter."""

import weakref

import numpy as np
import pytest
import torch

from instep_kernels.batch import NO_SLOT, Batch
from instep_kernels.comparisons import CASES, compare
from instep_kernels.comparisons.case import Weights
from instep_kernels.comparisons.runner import CaseRunner
from instep_kernels.cpu.backend import CpuBackend, supported_isas
from instep_kernels.low_rank import MAX_ADAPTER_SLOTS, MAX_RANK, LowRank, Site

OUTPUTS, INPUTS = 600, 75
NAMES = [name for name in CASES if name.startswith("low-rank/")]


def normal(seed, *shape):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape, np.float32))


class Adapted:
    """One compiled matmul, and its table."""

    def __init__(self, quantize=None, **options):
        backend = CpuBackend(**options)
        matrix = backend.matrix(normal(0, OUTPUTS, INPUTS), None, quantize)
        self.site = Site(index=0, matrix=matrix, outputs=OUTPUTS, inputs=INPUTS)
        self.table = backend.adapter_table([self.site])

        def forward(ops):
            x = ops.input(0, INPUTS)
            return ops.add_low_rank(self.table, x, [self.site], ops.project(x, matrix))

        self.program = backend.compile(forward)

    def put(self, slot, rank, dtype=torch.float32):
        down, up = normal(rank, rank, INPUTS).to(dtype), normal(rank, OUTPUTS, rank).to(dtype)
        update = LowRank(down=down, up=up, scale=0.3)
        self.table.put(slot, self.table.pack({self.site: update}))
        return update

    def run(self, x, slots):
        rows = np.arange(len(x), dtype=np.int32)
        batch = Batch(
            tokens=rows,
            positions=rows,
            span_starts=np.array([0, len(x)], np.int32),
            adapter_slots=np.array(slots, np.int32),
            inputs=(x.numpy(),),
        )
        return self.program(batch)[0].clone()


@pytest.mark.parametrize("name", NAMES)
def test_every_instruction_set_matches_the_reference_with_equal_bits(name):
    outcome = compare(CASES[name], CpuBackend())
    assert outcome.passed, outcome
    found = set()
    for isa in supported_isas():
        for threads in (1, 3):
            backend = CpuBackend(threads, isa)
            results = CaseRunner(CASES[name], backend, Weights(backend)).whole()
            found.add(b"".join(rows.tobytes() for rows in results))
    assert len(found) == 1


@pytest.mark.parametrize("quantize", [None, "q8_0"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_row_depends_on_neither_its_slot_nor_its_neighbours(dtype, quantize):
    ranks = {0: 1, 5: 16, 6: 35, MAX_ADAPTER_SLOTS - 1: MAX_RANK}
    mixed, x = Adapted(quantize, threads=2), normal(1, 30, INPUTS)
    updates = {slot: mixed.put(slot, rank, dtype) for slot, rank in ranks.items()}
    slots = [*[6] * 11, NO_SLOT, 0, 0, 5, NO_SLOT, *[MAX_ADAPTER_SLOTS - 1] * 7, *[5, 6, 0] * 2, 5]
    found, base = mixed.run(x, slots), mixed.run(x, [])
    for row, slot in enumerate(slots):
        if slot == NO_SLOT:
            assert torch.equal(found[row], base[row])
            continue
        alone, update = Adapted(quantize, isa=supported_isas()[row % 2 - 1]), updates[slot]
        alone.put(2, ranks[slot], dtype)
        assert torch.equal(found[row], alone.run(x[row : row + 1], [2])[0])
        wanted = 0.3 * update.up.double() @ (update.down.double() @ x[row].double())
        error = (found[row] - base[row] - wanted).norm() / wanted.norm()
        assert error < (0.04 if quantize else 1e-5)


def test_a_slot_can_be_filled_again_and_frees_its_memory():
    op, x = Adapted(), normal(1, 1, INPUTS)
    op.put(0, 4)
    first = op.run(x, [0])
    packed = op.table.pack({})
    op.table.put(0, packed)
    assert torch.equal(op.run(x, [0]), op.run(x, []))
    arena = weakref.ref(packed.updates[1])
    del packed
    assert arena() is not None
    op.table.put(0, None)
    assert arena() is None
    with pytest.raises(ValueError, match="holds no adapter"):
        op.run(x, [0])
    op.put(0, 4)
    assert torch.equal(op.run(x, [0]), first)


@pytest.mark.parametrize("slots", [[MAX_ADAPTER_SLOTS], [-2], [0, 0]])
def test_bad_slots_are_refused(slots):
    op = Adapted()
    op.put(0, 4)
    with pytest.raises(ValueError, match="slot"):
        op.run(normal(1, 1, INPUTS), slots)
