"""Matrix products and embedding look-ups, in every weight format."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

from instep_kernels.batch import Batch
from instep_kernels.comparisons.case import random_blocks
from instep_kernels.cpu import _native
from instep_kernels.cpu.backend import CpuBackend, supported_isas
from instep_kernels.cpu.tuner import Tuner
from instep_kernels.quantization.blocks import BLOCK_KINDS, GGUF_KINDS, INTEGER_KINDS, Blocks
from instep_kernels.quantization.codes import SCHEMES, read_blocks, to_floats
from instep_kernels.reference.backend import ReferenceBackend
from instep_kernels.reference.weights import dequantize, round_activations

FLOAT_KINDS = ("float32", "float16", "bfloat16")
# Each native format of integers, and each size of group.
SOME_INTEGERS = ("I4_32", "I4Z_128", "I8_128", "I8Z_64")
NATIVE_KINDS = (*GGUF_KINDS, *SOME_INTEGERS)
KINDS = (*FLOAT_KINDS, "rounded", *NATIVE_KINDS)
# Where a block keeps its float16 numbers. Any value of its other bytes is valid.
HALF_OFFSETS = {
    **dict.fromkeys(["Q8_0", "Q4_0", "Q5_0", "IQ4_NL", "IQ4_XS"], (0,)),
    **dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
}
# Where a block keeps its other scales, and bytes that make them all one.
UNIT_SCALES = {
    **dict.fromkeys(["Q4_K", "Q5_K"], (4, [1] * 8 + [0x11] * 4)),
    **dict.fromkeys(INTEGER_KINDS, (0, list(np.float32(1).tobytes()))),
    "Q2_K": (0, [0x11] * 16),
    "Q3_K": (96, [0x11] * 8 + [0xAA] * 4),
    "Q6_K": (192, [1] * 16),
    "IQ4_XS": (2, [0xAA] * 2 + [0x11] * 4),
    "MXFP4": (0, [128]),
    "NVFP4": (0, [0x40] * 4),
}

every_isa = pytest.mark.parametrize("isa", supported_isas())


def block_size(kind):
    """In weights, and in bytes."""
    if kind in INTEGER_KINDS:
        return SCHEMES[kind].block, SCHEMES[kind].block_bytes
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]


def make_blocks(kind, outputs, inputs):
    return random_blocks(kind, outputs, inputs, np.random.default_rng(outputs))


def make_unscaled(kind, outputs, fill):
    """One block a row, with every scale at one, so that no sum needs rounding."""
    width, size = block_size(kind)
    rows = np.full((outputs, size), fill, np.uint8)
    for offset in HALF_OFFSETS.get(kind, ()):
        rows[:, offset : offset + 2].view(np.float16)[:] = 1
    offset, ones = UNIT_SCALES.get(kind, (0, []))
    rows[:, offset : offset + len(ones)] = ones
    if kind in INTEGER_KINDS and INTEGER_KINDS[kind].zero_points:
        rows[:, 4:6].view(np.float16)[:] = 3
    return Blocks(kind, width, rows)


def permuted(blocks, seed=0):
    order = np.random.default_rng(seed).permutation(blocks.inputs)
    return replace(blocks, order=order.astype(np.int32))


def as_floats(blocks):
    """By the `gguf` library, for the kinds that it knows."""
    return dequantize(blocks).numpy()


def normal(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def make_matrix(kind, outputs, inputs):
    """The arguments of `Backend.matrix`."""
    bias = normal(outputs)
    if kind in BLOCK_KINDS:
        return make_blocks(kind, outputs, inputs), bias
    if kind == "rounded":
        return normal(outputs, inputs), bias, "q8_0"
    return normal(outputs, inputs).to(getattr(torch, kind)), bias


def odd_width(kind, blocks=3):
    return blocks * block_size(kind)[0] if kind in BLOCK_KINDS else blocks * 32 + 5


def batch_of(tokens, *inputs):
    tokens = np.array(tokens, np.int32)
    starts = np.array([0, len(tokens)], np.int32)
    return Batch(tokens=tokens, positions=tokens, span_starts=starts, inputs=inputs)


def product(backend, *matrices):
    """A function from activations to all the matrices' outputs, side by side."""
    width = matrices[0][0].shape[1]
    packed = [backend.matrix(*matrix) for matrix in matrices]
    program = backend.compile(lambda ops: ops.project(ops.input(0, width), *packed))
    return lambda x: np.hstack(program(batch_of(range(len(x)), x.contiguous().numpy())))


def embeddings(backend, *matrix):
    table = backend.matrix(*matrix)
    program = backend.compile(lambda ops: [ops.embed(table)])
    return program(batch_of(range(matrix[0].shape[0])))[0].numpy().copy()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("outputs", "blocks"), [(1, 1), (17, 2), (64, 5), (101, 3)])
@pytest.mark.parametrize("with_bias", [False, True])
def test_matmul_matches_the_reference(kind, outputs, blocks, with_bias):
    width = odd_width(kind, blocks)
    weight, bias, *quantize = make_matrix(kind, outputs, width)
    matrix = (weight, bias if with_bias else None, *quantize)
    x = normal(11, width) * normal(11, 1).exp()

    expected = product(ReferenceBackend(), matrix)(x)

    found = product(CpuBackend(), matrix)(x)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("kind", NATIVE_KINDS)
def test_rounding_the_activations_costs_under_a_percent(kind):
    blocks, x = make_blocks(kind, 64, 512), normal(8, 512)
    exact = x.numpy() @ as_floats(blocks).T

    error = product(CpuBackend(), (blocks,))(x) - exact

    assert np.linalg.norm(error) < 0.01 * np.linalg.norm(exact)


@every_isa
@pytest.mark.parametrize("kind", KINDS)
def test_bits_depend_on_neither_rows_nor_threads_nor_instruction_set(kind, isa):
    width = odd_width(kind)
    matrix, x = make_matrix(kind, 101, width), normal(41, width)
    plain = product(CpuBackend(1, "portable"), matrix)
    alone = np.vstack([plain(row[None]) for row in x])

    for threads in (1, 3):
        multiply = product(CpuBackend(threads, isa), matrix)
        for rows in (*range(1, 18), 41):
            assert multiply(x[-rows:]).tobytes() == alone[-rows:].tobytes(), (threads, rows)


@every_isa
@pytest.mark.parametrize("kind", ["bfloat16", "Q8_0", "Q4_K"])
def test_no_way_of_prefetching_changes_a_bit(kind, isa, monkeypatch):
    matrix, x = make_matrix(kind, 101, 2048), normal(9, 2048)
    expected = product(CpuBackend(1, "portable"), matrix)(x)
    multiply = product(CpuBackend(2, isa), matrix)

    for way in _native.Fetching:
        monkeypatch.setattr(Tuner, "choose", lambda self, rows, way=way: way)
        for rows in (1, 4, 9):
            assert multiply(x[:rows]).tobytes() == expected[:rows].tobytes(), (way, rows)


@every_isa
@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"])
def test_unpacking_a_panel_for_many_rows_changes_no_bit(kind, isa):
    matrix, x = make_matrix(kind, 101, 768), normal(515, 768)
    expected = product(CpuBackend(1, "portable"), matrix)(x)
    multiply = product(CpuBackend(2, isa), matrix)

    for rows in (127, 128, 515):
        assert multiply(x[:rows]).tobytes() == expected[:rows].tobytes(), rows


@every_isa
@pytest.mark.parametrize("kind", NATIVE_KINDS)
@pytest.mark.parametrize("fill", [0x00, 0x77, 0x7F, 0x80, 0xFF])
def test_integer_sums_do_not_saturate(kind, fill, isa):
    blocks = make_unscaled(kind, 33, fill)
    signs = [[1, 1, 1, 1], [-1, -1, -1, -1], [1, -1, 1, -1], [1, 1, -1, -1], [-1, 1, 1, 1]]
    x = 127.0 * torch.tensor(signs).repeat(1, blocks.inputs // 4)
    exact = x.double().numpy() @ as_floats(blocks).T

    found = product(CpuBackend(1, isa), (blocks,))(x)

    np.testing.assert_array_equal(found, exact)


@every_isa
def test_one_op_may_mix_formats(isa):
    matrices = [make_matrix(kind, 20 + 7 * i, 512) for i, kind in enumerate(KINDS)]
    matrices[1:1] = [(permuted(make_blocks("I4Z_32", 9 + i, 512), i % 2),) for i in range(3)]
    backend, x = CpuBackend(2, isa), normal(7, 512)

    apart = np.hstack([product(backend, matrix)(x) for matrix in matrices])

    assert product(backend, *matrices)(x).tobytes() == apart.tobytes()


@every_isa
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_broken_activation_spoils_its_own_row_only(kind, poison, isa):
    width = odd_width(kind)
    multiply = product(CpuBackend(1, isa), make_matrix(kind, 40, width))
    x = normal(5, width)
    clean = multiply(x)
    x[1, 0] = x[3, -1] = poison

    found = multiply(x)

    assert not np.isfinite(found[1::2]).any()
    assert found[::2].tobytes() == clean[::2].tobytes()


@every_isa
@pytest.mark.parametrize(
    ("kind", "offset"), [(kind, offset) for kind, some in HALF_OFFSETS.items() for offset in some]
)
def test_a_nan_scale_spoils_its_own_output_even_against_zeros(kind, offset, isa):
    blocks = make_blocks(kind, 40, 256)
    blocks.rows[21, offset : offset + 2].view(np.float16)[:] = np.nan

    found = product(CpuBackend(1, isa), (blocks,))(torch.zeros(1, 256))

    assert np.flatnonzero(found).tolist() == np.flatnonzero(np.isnan(found)).tolist() == [21]


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_rounding_does_not_hide_a_broken_weight(poison):
    weight = normal(8, 64)
    weight[3, 40] = poison

    found = product(CpuBackend(), (weight, None, "q8_0"))(normal(1, 64))

    assert np.flatnonzero(np.isnan(found)).tolist() == [3]


@every_isa
def test_activations_round_as_the_reference_does(isa):
    identity = np.zeros((64, 2, 34), np.uint8)
    identity[..., :2].view(np.float16)[:] = 1
    identity[..., 2:] = np.eye(64).reshape(64, 2, 32)
    ties = torch.cat([torch.arange(-15.5, 15), torch.tensor([127])]).repeat(1, 2)
    x = torch.cat([normal(6, 64) * 1e-12, normal(5, 64) * 1e30, ties, torch.zeros(1, 64)])

    found = product(CpuBackend(1, isa), (Blocks("Q8_0", 64, identity.reshape(64, -1)),))(x)

    np.testing.assert_array_equal(found, round_activations(x))


@pytest.mark.parametrize("kind", BLOCK_KINDS)
def test_repacking_loses_no_bit(kind):
    blocks = make_blocks(kind, 101, odd_width(kind))

    assert embeddings(CpuBackend(3), blocks).tobytes() == as_floats(blocks).tobytes()


@pytest.mark.parametrize(("kind", "scales"), [("MXFP4", 1), ("NVFP4", 4)])
def test_every_scale_of_fp4_unpacks_as_ggufs(kind, scales):
    blocks = make_blocks(kind, 256, block_size(kind)[0])
    blocks.rows[:, :scales] = np.arange(256)[:, None]
    scheme = SCHEMES[kind]
    with np.errstate(over="ignore"):
        expected = as_floats(blocks)

    assert embeddings(CpuBackend(), blocks).tobytes() == expected.tobytes()
    parts = read_blocks(scheme, torch.from_numpy(blocks.rows))
    np.testing.assert_array_equal(to_floats(scheme, parts) * blocks.scale, expected)


@every_isa
def test_permuted_columns_multiply_the_inputs_that_their_order_names(isa):
    blocks, x = make_blocks("I4Z_128", 40, 640), normal(9, 640)
    moved, backend = permuted(blocks), CpuBackend(2, isa)

    found = product(backend, (moved,))(x)

    assert found.tobytes() == product(backend, (blocks,))(x[:, moved.order]).tobytes()
    expected = product(ReferenceBackend(), (moved,))(x)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def test_an_order_is_refused_where_it_would_be_ignored():
    backend, blocks = CpuBackend(), make_blocks("I4_32", 4, 64)
    matrix = backend.matrix(permuted(blocks))

    with pytest.raises(ValueError, match="cannot be permuted"):
        backend.compile(lambda ops: [ops.embed(matrix)])
    with pytest.raises(ValueError, match="cannot be permuted"):
        backend.compile(lambda ops: [ops.project_heads(ops.input(0, 64), [matrix])])
    with pytest.raises(ValueError, match="no permutation"):
        replace(blocks, order=np.zeros(64, np.int32))


@pytest.mark.parametrize("kind", FLOAT_KINDS)
def test_float_embeddings_are_the_weights(kind):
    weight, _ = make_matrix(kind, 37, 45)

    assert embeddings(CpuBackend(), weight).tobytes() == weight.float().numpy().tobytes()


@pytest.mark.parametrize("backend", [CpuBackend, ReferenceBackend])
@pytest.mark.parametrize("kind", FLOAT_KINDS)
def test_our_rounding_equals_ggufs(backend, kind):
    weight = normal(70, 96) * normal(70, 1).exp()
    weight[0] = 0
    weight[1, :32] = torch.cat([torch.arange(-15.5, 15), torch.tensor([127])])
    weight[2, :32] = torch.nextafter(weight[1, :32], torch.zeros(1))
    weight[2, 31] = 127
    weight = weight.to(getattr(torch, kind))
    theirs = gguf.quantize(weight.float().numpy(), gguf.GGMLQuantizationType.Q8_0)

    ours = embeddings(backend(), weight, None, "q8_0")

    np.testing.assert_array_equal(ours, as_floats(Blocks("Q8_0", 96, theirs)))


@pytest.mark.parametrize("kind", BLOCK_KINDS)
def test_packed_weights_are_hardly_larger_than_the_file(kind):
    blocks = make_blocks(kind, 64, 512)

    packed = CpuBackend().matrix(blocks, quantize="q8_0")

    gained = SCHEMES[kind].widening * 64 * 512 // SCHEMES[kind].block
    assert packed.bytes == blocks.rows.nbytes + gained <= 1.2 * blocks.rows.nbytes


def test_blocks_may_be_a_read_only_view_at_an_odd_address():
    blocks = make_blocks("Q6_K", 10, 256)
    rows = np.frombuffer(b"\0" + blocks.rows.tobytes(), np.uint8, offset=1).reshape(10, -1)

    for part in (slice(None), slice(None, None, 3)):
        found = embeddings(CpuBackend(), Blocks("Q6_K", 256, rows[part]))
        assert found.tobytes() == as_floats(blocks)[part].tobytes()


@pytest.mark.parametrize(("inputs", "complaint"), [(512, "wrong size"), (288, "whole blocks")])
def test_blocks_of_the_wrong_size_are_refused(inputs, complaint):
    rows = make_blocks("Q4_K", 4, 256).rows

    with pytest.raises(ValueError, match=complaint):
        CpuBackend().matrix(Blocks("Q4_K", inputs, rows))


def test_every_native_format_is_tested():
    integers = (kind.partition("_")[0] for kind in SOME_INTEGERS)
    assert set(_native.Format.__members__) == {
        kind.lower() for kind in (*FLOAT_KINDS, *GGUF_KINDS, *integers)
    }
