"""A chunked scan gives a row the same bits wherever spans start and end."""

from itertools import accumulate

import numpy as np
import pytest
import torch

from instep_kernels.batch import NO_SLOT, Batch
from instep_kernels.cache_layers import CacheMemory
from instep_kernels.gpu.backend import GpuBackend
from instep_kernels.mixer_ops import Decay, GatedDelta, Mamba2
from instep_kernels.reference.backend import ReferenceBackend
from instep_kernels.scan_layout import ScanShape

SIZE, DEPTH, LENGTH = 8, 16, 36
both = pytest.mark.parametrize("op", ["mamba2", "gated_delta"])


class Scan:
    """Some of a layer's two heads, each with its own keys, on one sequence."""

    def __init__(self, backend, op, heads=(0,), length=LENGTH):
        random, own = np.random.default_rng(0), list(heads)
        widths = (SIZE, DEPTH, DEPTH, 1) if op == "mamba2" else (DEPTH, DEPTH, SIZE, 1, 1)
        self.inputs = [
            random.standard_normal((length, 2, width), np.float32)[:, own].reshape(length, -1)
            for width in widths
        ]
        rates = backend.vector(torch.tensor([-0.01, -0.3])[own])
        decay = Decay(rates=rates, step_bias=rates)
        state = ScanShape(heads=len(own), size=SIZE, key_heads=len(own), depth=DEPTH).state_layer()
        if op == "mamba2":
            layer = Mamba2(
                decay=decay, step_limits=(0, np.inf), skip=rates, groups=len(own), state=state
            )
        else:
            layer = GatedDelta(decay=decay, key_heads=len(own), state=state)
        slots = backend.reserve(8, state.slot_bytes).fill_(255)
        cache = CacheMemory(
            pages=slots,
            kv_dtype=torch.float32,
            kv_places={},
            states=slots,
            state_offsets={state: 0},
        )

        def forward(ops):
            inputs = [ops.input(index, x.shape[1]) for index, x in enumerate(self.inputs)]
            return [getattr(ops, op)(*inputs, layer)]

        self._program = backend.compile(forward, cache)

    def run(self, *spans):
        """Each span has its positions, the slot to read, and a slot for some lengths."""
        positions = np.array([at for span, _, _ in spans for at in span], np.int32)
        writes = [saved.get(at + 1, NO_SLOT) for span, _, saved in spans for at in span]
        batch = Batch(
            tokens=0 * positions,
            positions=positions,
            span_starts=np.array([0, *accumulate(len(span[0]) for span in spans)], np.int32),
            state_reads=np.array([read for _, read, _ in spans], np.int32),
            state_writes=np.array(writes, np.int32),
            inputs=tuple(x[positions] for x in self.inputs),
        )
        return torch.as_tensor(self._program(batch)[0]).cpu().numpy().copy()

    def cold(self):
        length = len(self.inputs[0])
        return self.run((range(length), NO_SLOT, {length: 0}))


@pytest.fixture
def backend(device):
    return GpuBackend(device)


@both
def test_snapshots_on_either_side_of_a_boundary_resume_with_the_cold_bits(backend, op):
    scan, lengths = Scan(backend, op), {15: 1, 16: 2, 17: 3}
    cold = scan.cold()
    assert scan.run((range(20), NO_SLOT, lengths | {20: 4})).tobytes() == cold[:20].tobytes()
    resumed = scan.run(*((range(at, 34), slot, {34: slot + 4}) for at, slot in lengths.items()))
    assert resumed.tobytes() == np.concatenate([cold[at:34] for at in lengths]).tobytes()


@both
def test_decoding_past_a_boundary_forgets_rejected_drafts_even_of_nan(backend, op):
    scan = Scan(backend, op, length=18)
    cold, inputs = scan.cold(), [x.copy() for x in scan.inputs]
    scan.run((range(13), NO_SLOT, {13: 1}))
    for x in scan.inputs:
        x[15:] = np.nan
    drafted = scan.run((range(13, 17), 1, {14: 2, 15: 3, 16: 4, 17: 5}))
    assert drafted[:2].tobytes() == cold[13:15].tobytes() and np.isnan(drafted[2:]).all()
    scan.inputs = inputs
    for at in range(15, 18):
        decoded = scan.run((range(at, at + 1), at - 12, {at + 1: at - 11}))
        assert decoded.tobytes() == cold[at].tobytes()


@both
def test_a_head_has_the_same_bits_on_a_rank_that_holds_only_it(backend, op):
    whole, share = (Scan(backend, op, heads, 18).cold() for heads in ((0, 1), (1,)))
    assert whole[:, SIZE:].tobytes() == share.tobytes()


def test_a_repeated_key_does_not_upset_the_delta_rule(backend):
    """A chunk's triangular system is then at its worst."""
    scans = [Scan(each, "gated_delta") for each in (backend, ReferenceBackend())]
    for scan in scans:
        _, keys, _, _, beta = scan.inputs
        keys[:], beta[:] = keys[0], 10
    found, wanted = (scan.cold() for scan in scans)
    assert np.abs(found - wanted).max() < 1e-4 * np.abs(wanted).max()


@pytest.mark.parametrize(
    ("heads", "size", "key_heads"),
    [(64, 64, 8), (8, 64, 1), (32, 128, 16), (1, 128, 1)],
    ids=["nemotron", "one of its groups", "qwen3.5", "one head"],
)
def test_a_real_layers_open_chunk_takes_no_more_memory(heads, size, key_heads):
    state = ScanShape(heads=heads, size=size, key_heads=key_heads, depth=128).state_layer()
    assert state.slot_bytes == 4 * heads * size * 128
