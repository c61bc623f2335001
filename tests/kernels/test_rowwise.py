"""Ops that work on one row at a time."""

from typing import get_args

import numpy as np
import pytest
import torch

from instep_kernels.batch import Batch
from instep_kernels.cpu.backend import CpuBackend, supported_isas
from instep_kernels.handles import Activation
from instep_kernels.reference.backend import ReferenceBackend

# Neither the width nor a run is a whole number of vectors.
ROWS, WIDTH, RUN = 300, 132, 44
KINDS = get_args(Activation)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


A, B = noise(ROWS, WIDTH) * 3 + 1, noise(ROWS, WIDTH, seed=1)
POSITIONS = np.arange(ROWS, dtype=np.int32) * 431


def run(backend, op, a=A, b=B, positions=POSITIONS, **fields):
    """`op(ops, a, b, vector)`, where `vector(size)` gives random weights."""
    batch = Batch(
        tokens=np.zeros(len(a), np.int32),
        positions=positions[: len(a)],
        span_starts=np.array([0, len(a)], np.int32),
        inputs=(a, b[: len(a)]),
        **fields,
    )

    def vector(size, seed=2):
        return backend.vector(torch.from_numpy(noise(size, seed=seed)))

    program = backend.compile(
        lambda ops: [op(ops, ops.input(0, WIDTH), ops.input(1, WIDTH), vector)]
    )
    return program(batch)[0].numpy().copy()


def rotate_on_two_axes(ops, a, b, vector):
    angles = ops.concat(*(ops.rotary_angles(vector(11, seed), 1.0) for seed in (2, 3)))
    return ops.rotate(a, angles, RUN, axes=2)


OPS = {
    "add": lambda ops, a, b, v: ops.add(a, b),
    "multiply": lambda ops, a, b, v: ops.multiply(a, b),
    "views": lambda ops, a, b, v: ops.multiply(ops.columns(a, 3, 21), ops.columns(b, 111, 21)),
    "scale": lambda ops, a, b, v: ops.scale(a, 0.37),
    "clamp": lambda ops, a, b, v: ops.clamp(a, -1.5, 2.5),
    "concat": lambda ops, a, b, v: ops.concat(ops.columns(b, 5, 7), a, ops.columns(a, 1, 1)),
    "rms_norm": lambda ops, a, b, v: ops.rms_norm(a, v(WIDTH), 0.1),
    "rms_norm-heads": lambda ops, a, b, v: ops.rms_norm(a, v(RUN), 0.1),
    "rms_norm-groups": lambda ops, a, b, v: ops.rms_norm(a, v(WIDTH), 0.1, RUN),
    "rms_norm-weightless": lambda ops, a, b, v: ops.rms_norm(a, None, 0.1),
    "rms_norm-weightless-heads": lambda ops, a, b, v: ops.rms_norm(a, None, 0.1, RUN),
    "layer_norm": lambda ops, a, b, v: ops.layer_norm(a, v(WIDTH), v(WIDTH, 3), 0.1),
    "rotate": lambda ops, a, b, v: ops.rotate(a, ops.rotary_angles(v(22), 1.2), RUN),
    "rotate-partly": lambda ops, a, b, v: ops.rotate(a, ops.rotary_angles(v(5), 1.0), RUN),
    "rotate-axes": rotate_on_two_axes,
    **{kind: lambda ops, a, b, v, kind=kind: ops.activate(a, kind) for kind in KINDS},
    **{f"gate-{kind}": lambda ops, a, b, v, kind=kind: ops.gate(a, b, kind) for kind in KINDS},
}


@pytest.mark.parametrize("name", OPS)
def test_matches_the_reference(name):
    expected = run(ReferenceBackend(), OPS[name])
    np.testing.assert_allclose(run(CpuBackend(), OPS[name]), expected, rtol=1e-5, atol=5e-6)


@pytest.mark.parametrize("name", OPS)
def test_bits_depend_on_the_row_alone(name):
    op, rows = OPS[name], slice(17, 18)
    expected = run(CpuBackend(), op)
    for isa in supported_isas():
        assert run(CpuBackend(3, isa), op).tobytes() == expected.tobytes(), isa
    alone = run(CpuBackend(), op, A[rows], B[rows], POSITIONS[rows])
    assert alone.tobytes() == expected[rows].tobytes()


@pytest.mark.parametrize("isa", supported_isas())
@pytest.mark.parametrize("kind", KINDS)
def test_activations_at_the_extremes(kind, isa):
    sizes = np.array([0, 1e-30, 1e-6, 20, 44, 87, 89, 1e4, 1e15, np.nan], np.float32)
    x = np.resize(np.concatenate([sizes, -sizes]), (1, WIDTH))
    expected = run(ReferenceBackend(), OPS[kind], x)
    np.testing.assert_allclose(run(CpuBackend(1, isa), OPS[kind], x), expected, 1e-6, 2e-7)


def test_layer_norm_is_accurate_far_from_zero():
    expected = run(ReferenceBackend(), OPS["layer_norm"])
    np.testing.assert_allclose(run(CpuBackend(), OPS["layer_norm"], A + 2000), expected, atol=2e-3)


def place_beside(ops, a, b, vector):
    return ops.concat(ops.place_images(a), a)


@pytest.mark.parametrize("backend", [CpuBackend, ReferenceBackend])
@pytest.mark.parametrize("rows", [[], [0, 7, 8, ROWS - 1]])
def test_images_replace_their_rows_in_a_copy(backend, rows):
    images = {"image_rows": np.array(rows, np.int32), "image_embeddings": B[: len(rows)]}
    expected = np.hstack([A, A])
    expected[rows, :WIDTH] = B[: len(rows)]
    assert np.array_equal(run(backend(), place_beside, **(images if rows else {})), expected)


@pytest.mark.parametrize(
    ("rows", "shape", "message"),
    [
        ([ROWS], (1, WIDTH), "image row"),
        ([-1], (1, WIDTH), "image row"),
        ([0, 1], (1, WIDTH), "wrong shape"),
        ([0], (1, WIDTH - 1), "wrong shape"),
    ],
)
def test_misplaced_images_are_refused(rows, shape, message):
    images = {"image_rows": np.array(rows, np.int32), "image_embeddings": noise(*shape)}
    with pytest.raises(ValueError, match=message):
        run(CpuBackend(), place_beside, **images)


def test_outputs_are_selected_in_the_order_given():
    outputs = np.array([9, 2, 2, ROWS - 1], np.int32)
    chosen = run(CpuBackend(), lambda ops, a, b, v: ops.select_outputs(a), outputs=outputs)
    assert np.array_equal(chosen, A[outputs])


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (lambda ops, a, b, v: ops.add(a, ops.columns(b, 0, RUN)), "differ in shape"),
        (lambda ops, a, b, v: ops.gate(a, ops.select_outputs(b), "silu"), "differ in shape"),
        (lambda ops, a, b, v: ops.concat(a, ops.select_outputs(b)), "differ in their rows"),
        (lambda ops, a, b, v: ops.concat(), "no activations"),
        (lambda ops, a, b, v: ops.columns(a, 1, WIDTH), "out of range"),
        (lambda ops, a, b, v: ops.rms_norm(a, v(RUN + 1), 0.1), "norm does not fit"),
        (lambda ops, a, b, v: ops.rms_norm(a, v(RUN), 0.1, RUN // 2), "norm does not fit"),
        (lambda ops, a, b, v: ops.rms_norm(a, None, 0.1, 0), "norm does not fit"),
        (lambda ops, a, b, v: ops.layer_norm(a, v(WIDTH), v(RUN), 0.1), "norm does not fit"),
        (lambda ops, a, b, v: ops.rotate(a, b, RUN), "do not fit the heads"),
        (lambda ops, a, b, v: ops.rotate(a, ops.columns(b, 0, 6), RUN, 2), "do not fit the heads"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(op, message):
    with pytest.raises(ValueError, match=message):
        run(CpuBackend(), op)
