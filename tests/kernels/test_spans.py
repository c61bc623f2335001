"""The ops on whole sequences. tests/workers/pooling shows their bits in models."""

import numpy as np
import pytest
import torch

from instep_kernels.batch import Batch
from instep_kernels.comparisons import compare, spans
from instep_kernels.cpu.backend import CpuBackend, supported_isas


def run(forward, x, lengths):
    starts = np.cumsum([0, *lengths], dtype=np.int32)
    zeros = np.zeros(len(x), np.int32)
    batch = Batch(
        tokens=zeros, positions=zeros, span_starts=starts, outputs=starts[:-1], inputs=(x,)
    )
    backend = CpuBackend()
    program = backend.compile(lambda ops: [forward(backend, ops, ops.input(0, x.shape[1]))])
    return program(batch)[0].numpy().copy()


@pytest.mark.parametrize("isa", supported_isas())
@pytest.mark.parametrize("length", [2, 16, 17, 32, 33, 257])
def test_attention_at_the_edges_of_its_tiles(isa, length):
    outcome = compare(spans.attention(2, 9, length, biased=True), CpuBackend(2, isa))
    assert outcome.passed, outcome


@pytest.mark.parametrize("mode", ["mean", "max"])
@pytest.mark.parametrize("attends", [False, True])
def test_nan_stays_in_its_span_and_shows(mode, attends):
    x = np.ones((9, 4), np.float32)
    x[4] = np.nan

    def forward(_, ops, x):
        return ops.pool(ops.attend_spans(x, x, x, 2, 1.0) if attends else x, mode)

    assert np.isnan(run(forward, x, [3, 3, 3])).tolist() == [[False] * 4, [True] * 4, [False] * 4]


def test_a_span_past_its_bias_is_refused():
    def forward(backend, ops, x):
        return ops.attend_spans(x, x, x, 4, 1.0, bias=backend.vector(torch.zeros(5)))

    assert run(forward, np.ones((3, 4), np.float32), [3]).shape == (3, 4)
    with pytest.raises(ValueError, match="longer than its relative bias"):
        run(forward, np.ones((4, 4), np.float32), [4])


@pytest.mark.parametrize("index", [-1, 3, np.nan])
def test_an_index_outside_its_table_is_refused(index):
    def forward(backend, ops, x):
        return ops.look_up(backend.matrix(torch.zeros(3, 4)), x)

    with pytest.raises(ValueError, match="outside its table"):
        run(forward, np.full((1, 1), index, np.float32), [1])
