"""A matrix unit gives the bits of the instruction set that it extends, or does not serve.

AMX's logic runs on scalar tiles everywhere, and its instructions only where they exist.
`make test-neon` runs i8mm's under qemu.
"""

import platform
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from instep_core.config import EngineConfig
from instep_kernels.cpu import _native
from instep_kernels.cpu.backend import CpuBackend, supported_isas
from instep_kernels.cpu.matrix_unit import start_matrix_unit
from instep_kernels.ops import ExpertWeights
from instep_workers.hardware.devices import open_backend
from tests.kernels.test_linear import (
    KINDS,
    NATIVE_KINDS,
    batch_of,
    block_size,
    make_blocks,
    make_matrix,
    make_unscaled,
    normal,
    permuted,
    product,
)

HARDWARE = _native.detect_matrix_unit()
SCALAR = [("scalar-amx", isa) for isa in ("avx512", "portable") if isa in supported_isas()]
FEWEST_ROWS = {"amx": 64, "scalar-amx": 64, "i8mm": 12}
on_x86_linux = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="AMX needs Linux on x86-64"
)


@pytest.fixture(autouse=True)
def no_unit_at_first():
    start_matrix_unit()
    _native.stop_matrix_unit()
    yield
    _native.plant_tile_fault(False)
    _native.stop_matrix_unit()
    start_matrix_unit.cache_clear()


class Unit:
    def __init__(self, name, isa):
        self.name, self.isa, self.fewest_rows = name, isa, FEWEST_ROWS[name]
        self.backend = CpuBackend(3, isa)

    def check(self, compute, *inputs):
        """Compares bits with and without the unit, and returns how many panels it took."""
        _native.stop_matrix_unit()
        expected = [np.array(compute(each)) for each in inputs]
        _native.start_matrix_unit(self.name, self.isa)
        before = _native.unit_panels()
        for each, wanted in zip(inputs, expected, strict=True):
            found = np.array(compute(each))
            np.testing.assert_array_equal(found.view(np.uint32), wanted.view(np.uint32))
        return _native.unit_panels() - before


@pytest.fixture(params=[*SCALAR, HARDWARE], ids=[*(isa for _, isa in SCALAR), "hardware"])
def unit(request, no_unit_at_first):
    if request.param is None:
        pytest.skip("this CPU has neither AMX nor i8mm, so their instructions were not run")
    return Unit(*request.param)


def test_every_format_at_the_edges_of_tiles_and_chunks(unit):
    """One op has all formats of its width, so a thread must change its tiles' shapes."""
    for width in (32, 64, 96, 256, 544, 576, 1280):
        kinds = [kind for kind in NATIVE_KINDS if width % block_size(kind)[0] == 0]
        matrices = [make_matrix(kind, 37, width) for kind in (*kinds, "rounded", "float16")]
        x = normal(81, width) * normal(81, 1).exp()
        steps = [x[:rows] for rows in (unit.fewest_rows, 65, 79, 81)]

        panels = unit.check(product(unit.backend, *matrices), *steps)

        assert panels == len(steps) * 2 * (len(kinds) + 1)
    assert kinds == list(NATIVE_KINDS)


def test_a_last_block_that_is_not_whole(unit):
    multiply = product(unit.backend, make_matrix("rounded", 5, 517))
    assert unit.check(multiply, normal(65, 517)) == 1


def test_few_rows_stay_with_the_vector_kernels(unit):
    multiply = product(unit.backend, *(make_matrix(kind, 8, 256) for kind in KINDS))
    assert unit.check(multiply, normal(1, 256), normal(unit.fewest_rows - 1, 256)) == 0


def test_the_largest_codes_and_activations(unit):
    matrices = []
    for kind in NATIVE_KINDS:
        for fill in (0x00, 0x77, 0x80, 0xFF):
            one = make_unscaled(kind, 3, fill)
            matrices.append((replace(one, inputs=256, rows=np.tile(one.rows, 256 // one.inputs)),))
    x = 127 * torch.cat([torch.ones(1, 256), -torch.ones(1, 256), normal(64, 256).sign()])

    assert unit.check(product(unit.backend, *matrices), x) == len(matrices)


def test_a_broken_row_spoils_no_other_in_its_tile_or_a_later_step(unit):
    multiply = product(unit.backend, *(make_matrix(kind, 8, 256) for kind in NATIVE_KINDS))
    x = normal(68, 256)
    x[3, 0], x[67, -1] = torch.nan, torch.inf

    assert unit.check(lambda rows: np.delete(multiply(rows)[:67], 3, 0), x, x[:67])
    assert not np.isfinite(multiply(x)[[3, 67]]).any()


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K", "Q6_K", "MXFP4", "act-order"])
def test_busy_experts_use_it_and_quiet_ones_do_not(unit, kind):
    backend, width, visits = unit.backend, 256, (81, 3, 0, unit.fewest_rows)
    stacked = make_blocks(kind.replace("act-order", "I4Z_64"), 12 * width, width)
    blocks = [replace(stacked, rows=rows) for rows in np.split(stacked.rows, 12)]
    if kind == "act-order":
        blocks = [permuted(each, seed) for seed, each in enumerate(blocks)]
    matrices = [backend.matrix(each) for each in blocks]
    weights = ExpertWeights(
        activation="silu", gate=matrices[:4], up=matrices[4:8], down=matrices[8:]
    )
    program = backend.compile(
        lambda ops: [ops.experts(ops.input(0, width), ops.input(1, 2), weights)]
    )
    ids = np.random.default_rng(0).permutation(np.repeat(range(4), visits))
    routes = np.stack([ids, np.ones_like(ids)], 1).astype(np.float32)
    batch = batch_of(range(len(ids)), normal(len(ids), width).numpy(), routes)

    assert unit.check(lambda step: program(step)[0].numpy(), batch) == 2 * 3 * width // 32


def test_a_matrix_for_each_head(unit):
    backend = unit.backend
    heads = [backend.matrix(weight, quantize="q8_0") for weight in normal(3, 40, 64)]
    program = backend.compile(lambda ops: [ops.project_heads(ops.input(0, 3 * 72), heads)])
    batch = batch_of(range(69), normal(69, 3 * 72).numpy())

    assert unit.check(lambda step: program(step)[0].numpy(), batch) == 3 * 2


@pytest.fixture
def start_with(monkeypatch):
    """Opens two back ends as a new process would, on a CPU that reports this unit."""

    def start(name, isa):
        monkeypatch.setattr(_native, "detect_matrix_unit", lambda: (name, isa))
        start_matrix_unit.cache_clear()
        backend = [CpuBackend(1, isa) for _ in range(2)][-1]
        before = _native.unit_panels()
        product(backend, make_matrix("Q8_0", 32, 64))(normal(64, 64))
        return backend.name, _native.unit_panels() - before

    return start


@pytest.mark.parametrize(("name", "isa"), SCALAR)
def test_a_unit_that_passes_its_check_serves(start_with, caplog, name, isa):
    assert start_with(name, isa) == (f"cpu/{isa}/{name}", 1)
    assert not caplog.messages


def test_the_flag_turns_it_off(start_with):
    name, isa = SCALAR[0]
    start_with(name, isa)

    open_backend(EngineConfig(model="", device="cpu"), 1)
    assert _native.matrix_unit_of(isa) == name
    open_backend(EngineConfig(model="", device="cpu", no_matrix_unit=True), 1)
    assert _native.matrix_unit_of(isa) is None


@pytest.mark.parametrize(("name", "isa"), SCALAR)
def test_a_unit_that_miscounts_by_one_does_not_serve(start_with, caplog, name, isa):
    _native.plant_tile_fault(True)

    assert start_with(name, isa) == (f"cpu/{isa}", 0)
    assert caplog.messages == [
        f"Not using {name}: its results differ from those of {isa}. "
        f"Answers are the same with {isa} alone."
    ]


@on_x86_linux
@pytest.mark.skipif(
    HARDWARE is not None or "avx512" not in supported_isas(),
    reason="needs AVX-512 without AMX, where Linux refuses the permission",
)
def test_a_refused_permission_costs_one_line_of_the_log(start_with, caplog):
    assert start_with("amx", "avx512") == ("cpu/avx512", 0)
    (message,) = caplog.messages
    assert message.startswith("Not using amx: Linux refused the permission: ")


@on_x86_linux
def test_the_compiled_instructions_name_the_tiles_that_the_scalar_ones_do():
    """Intel's syntax has the manual's order of operands: sums, activations, codes."""

    def disassemble(symbol):
        command = ["objdump", "-Mintel", f"--disassemble={symbol}", _native.__file__]
        return subprocess.check_output(command, text=True)

    symbols = subprocess.check_output(["nm", "-j", _native.__file__], text=True).split()
    text = "".join(disassemble(symbol) for symbol in symbols if "HardwareTiles" in symbol)

    assert "ldtilecfg" in text and "tilerelease" in text
    found = " ".join(
        f"{name}:{','.join(re.findall(r'tmm(.)', operands))}"
        for name, operands in re.findall(r"\t(tile(?:loadd|zero)|tdp\w+) +(.*)", text)
    )
    turns = {
        f"tileloadd:{rows} tileloadd:{codes} tilezero:{sums} tdpbssd:{sums},{rows},{codes}"
        for sums, rows, codes in [(0, 4, 6), (1, 5, 7), (2, 4, 6), (3, 5, 7)]
    }
    assert set(re.findall(r"\S.*?tdp\S+", found)) == turns
    assert set(re.findall(r"tilestored .*,tmm(.)", text)) == set("0123")
