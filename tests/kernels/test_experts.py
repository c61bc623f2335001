"""Routing and grouped expert products: right, and the same bits in any batch."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from instep_kernels.batch import Batch
from instep_kernels.cpu.backend import CpuBackend, supported_isas
from instep_kernels.mixer_ops import ClampedSwiglu, ExpertWeights, Routing
from instep_kernels.reference.backend import ReferenceBackend
from tests.kernels.test_linear import NATIVE_KINDS, make_blocks, permuted

ROWS, HIDDEN, INNER, EXPERTS, CHOSEN = 45, 72, 40, 20, 3


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def run(program, *inputs):
    zeros = np.zeros(len(inputs[0]), np.int32)
    batch = Batch(
        tokens=zeros,
        positions=zeros,
        span_starts=np.array([0, len(zeros)], np.int32),
        inputs=tuple(x.contiguous().numpy() for x in inputs),
    )
    return program(batch)[0].clone()


def router(backend, experts=EXPERTS, chosen=CHOSEN, **settings):
    settings = {k: backend.vector(v) if torch.is_tensor(v) else v for k, v in settings.items()}
    routing = Routing(chosen=chosen, **settings)
    return backend.compile(lambda ops: [ops.route(ops.input(0, experts), routing)])


ROUTINGS = {
    "softmax": {},
    "scaled": {"renormalize": True, "expert_scales": noise(EXPERTS, seed=1)},
    "sigmoid": {"scoring": "sigmoid", "selection_bias": noise(EXPERTS, seed=2), "scale": 2.5},
    "groups": {
        "scoring": "sigmoid",
        "selection_bias": noise(EXPERTS, seed=3) * 0.2 - 1,
        "groups": 5,
        "chosen_groups": 2,
        "renormalize": True,
    },
}
every_routing = pytest.mark.parametrize("settings", ROUTINGS.values(), ids=ROUTINGS)


@every_routing
def test_routes_agree_with_the_reference(settings):
    logits = noise(ROWS, EXPERTS) * 2
    expected = run(router(ReferenceBackend(), **settings), logits)
    torch.testing.assert_close(run(router(CpuBackend(), **settings), logits), expected)


@every_routing
@pytest.mark.parametrize("isa", supported_isas())
def test_routes_are_the_same_alone_and_in_a_crowd(settings, isa):
    logits, lone = noise(200, EXPERTS), router(CpuBackend(1, "portable"), **settings)
    expected = torch.cat([run(lone, row) for row in logits.split(1)])
    assert torch.equal(run(router(CpuBackend(3, isa), **settings), logits), expected)


@pytest.mark.parametrize("backend", [CpuBackend, ReferenceBackend])
def test_ties_go_to_the_lowest_id(backend):
    logits = torch.tensor([[0.0, 1, 0, 1, 0, 1, 0, 1]])
    assert run(router(backend(), 8), logits)[0, :CHOSEN].tolist() == [1, 3, 5]
    grouped = router(backend(), 8, groups=4, chosen_groups=2)
    assert run(grouped, logits)[0, :CHOSEN].tolist() == [1, 3, 0]


@every_routing
def test_a_row_of_nans_keeps_valid_ids_and_stays_nan(settings):
    logits = torch.full((1, EXPERTS), torch.nan)
    ids, weights = run(router(CpuBackend(), **settings), logits).chunk(2, 1)
    assert set(ids[0].tolist()) <= set(range(EXPERTS)) and weights.isnan().all()


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"chosen": 0}, "at least one"),
        ({"chosen": EXPERTS + 1}, "no more than"),
        ({"groups": 10, "chosen_groups": 1}, "no more than"),
        ({"groups": 3}, "do not fit their groups"),
        ({"groups": 0}, "do not fit their groups"),
        ({"selection_bias": noise(EXPERTS - 1)}, "for each expert"),
    ],
)
def test_impossible_routing_is_refused(settings, complaint):
    with pytest.raises(ValueError, match=complaint):
        router(CpuBackend(), **settings)


def mixture(backend, form="separate", activation="silu", precision=torch.float32, width=HIDDEN):
    def matrices(weights):
        if precision == "q8_0":
            return [backend.matrix(weight, quantize="q8_0") for weight in weights]
        return [backend.matrix(weight.to(precision)) for weight in weights]

    gate, up = noise(2, EXPERTS, INNER, HIDDEN, seed=1) / HIDDEN**0.5
    weights = ExpertWeights(
        activation=activation,
        gate=matrices(gate) if form == "separate" else (),
        up=matrices(torch.cat([gate, up], 1) if form == "fused" else up),
        down=matrices(noise(EXPERTS, HIDDEN, INNER, seed=2) / INNER**0.5),
    )
    return backend.compile(
        lambda ops: [ops.experts(ops.input(0, width), ops.input(1, 2 * CHOSEN), weights)]
    )


def rows_and_routes():
    """Expert 0 gets every row, and the last one gets none."""
    logits = noise(ROWS, EXPERTS, seed=4)
    logits[:, 0], logits[:, -1] = 3.5, -9
    return noise(ROWS, HIDDEN, seed=5), run(router(ReferenceBackend(), renormalize=True), logits)


# About a third of the values reach this limit.
CLAMPED = ClampedSwiglu(slope=1.702, limit=1.0)
every_form = pytest.mark.parametrize(
    ("form", "activation"),
    [("separate", "silu"), ("fused", "gelu_tanh"), ("ungated", "relu2"), ("separate", CLAMPED)],
    ids=["separate", "fused", "ungated", "clamped"],
)
every_precision = pytest.mark.parametrize(
    "precision", [torch.float32, torch.float16, torch.bfloat16, "q8_0"], ids=str
)


@every_form
@every_precision
def test_experts_agree_with_the_reference(form, activation, precision):
    ours, expected = (
        run(mixture(backend, form, activation, precision), *rows_and_routes())
        for backend in (CpuBackend(), ReferenceBackend())
    )
    torch.testing.assert_close(ours, expected, atol=2e-5, rtol=1e-5)


@every_form
@every_precision
@pytest.mark.parametrize("isa", supported_isas())
def test_experts_are_the_same_alone_and_in_a_crowd(form, activation, precision, isa):
    x, routes = rows_and_routes()
    lone = mixture(CpuBackend(1, "portable"), form, activation, precision)
    expected = torch.cat([run(lone, x[row, None], routes[row, None]) for row in range(ROWS)])
    crowd = mixture(CpuBackend(3, isa), form, activation, precision)
    assert torch.equal(run(crowd, x, routes), expected)


def test_a_clamped_swiglu_needs_a_gate():
    with pytest.raises(ValueError, match="needs a gate"):
        mixture(CpuBackend(), "ungated", CLAMPED)


@every_precision
def test_fused_and_separate_gates_give_the_same_bits(precision):
    fused, separate = (
        run(mixture(CpuBackend(), form, precision=precision), *rows_and_routes())
        for form in ("fused", "separate")
    )
    assert torch.equal(fused, separate)


@pytest.mark.parametrize("kind", [*NATIVE_KINDS, "act-order"])
def test_an_expert_in_blocks_gives_the_bits_of_a_dense_mlp(kind):
    """Its gate is in floats, so that its rows are gathered in both forms.

    The first expert gets enough rows for a panel of K-quants to be unpacked, and the second few.
    """
    backend, width = CpuBackend(2), 256
    gates = [backend.matrix(weight) for weight in noise(2, width, width)]
    stacked = make_blocks(kind.replace("act-order", "I4Z_64"), 4 * width, width)
    blocks = [replace(stacked, rows=rows) for rows in np.split(stacked.rows, 4)]
    if kind == "act-order":
        gates[1] = backend.matrix(permuted(blocks[0], 9))
        blocks[:3] = [permuted(each, seed) for seed, each in enumerate(blocks[:3])]
    matrices = [backend.matrix(each) for each in blocks]
    weights = ExpertWeights(activation="silu", gate=gates, up=matrices[:2], down=matrices[2:])
    x, ids = noise(140, width, seed=1), (torch.arange(140)[:, None] % 32 == 1).float()

    def dense(expert):
        def forward(ops):
            gate, up = ops.project(ops.input(0, width), gates[expert], weights.up[expert])
            return [ops.linear(ops.gate(gate, up, "silu"), weights.down[expert])]

        program = backend.compile(forward)
        return torch.cat([run(program, rows) for rows in x.split(70)])

    routed = backend.compile(
        lambda ops: [ops.experts(ops.input(0, width), ops.input(1, 2), weights)]
    )
    found = run(routed, x, torch.cat([ids, torch.ones_like(ids)], 1))
    assert torch.equal(found, torch.where(ids == 0, dense(0), dense(1)))


@pytest.mark.parametrize("expert", [-1, EXPERTS, torch.nan])
def test_a_route_to_no_expert_is_refused(expert):
    x, routes = rows_and_routes()
    routes[7, 1] = expert
    with pytest.raises(ValueError, match="no expert"):
        run(mixture(CpuBackend()), x, routes)


def test_experts_of_another_width_are_refused():
    with pytest.raises(ValueError, match="do not fit"):
        mixture(CpuBackend(), width=HIDDEN + 1)
