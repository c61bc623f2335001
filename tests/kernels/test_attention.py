"""Paged attention. Every cache starts full of NaN, with its pages in a random order."""

from dataclasses import replace
from itertools import accumulate, pairwise, product

import gguf
import numpy as np
import pytest
import torch

from instep_kernels.batch import NO_SLOT, Batch
from instep_kernels.cache_layers import (
    INT16,
    PAGE_TOKENS,
    Q8_0,
    CacheMemory,
    KvLayer,
    KvPlace,
    first_visible,
)
from instep_kernels.cpu.backend import CpuBackend, supported_isas
from instep_kernels.reference.backend import ReferenceBackend

LENGTH, SEQUENCES, PAGES_EACH = 300, 3, 19
RUN = 512
LONG = 3 * RUN + 20
# The second is longer than a window, and crosses a block of keys. The third crosses a run.
IMAGES = (range(3, 8), range(100, 170), range(2 * RUN - 5, 2 * RUN + 4))
WHOLE = [[(0, 0, LENGTH)]]

SHAPES = {
    "grouped": (KvLayer(2, 64), 3),
    "ragged-head": (KvLayer(3, 20), 1),
    "one-key-head": (KvLayer(1, 72), 7),
    "head-of-512": (KvLayer(1, 512), 2),
    "short-window": (KvLayer(2, 24, window=37), 2),
    "long-window": (KvLayer(1, 256, window=131), 1),
    "window-of-one": (KvLayer(1, 16, window=1), 2),
}
VARIANTS = {
    "sinks": (KvLayer(2, 24, window=37), 3),
    "latent": (KvLayer(1, 72, latent=64), 3),
    "latent-window": (KvLayer(1, 104, window=37, latent=96), 2),
}
LONG_SHAPES = {
    "full": (KvLayer(2, 20), 2),
    "window-over-runs": (KvLayer(1, 16, window=RUN + 9), 2),
    "full-sinks": (KvLayer(1, 16), 2),
    "full-latent": (KvLayer(1, 40, latent=32), 2),
}
# With an int16 cache, queries and weights are rounded too, and the reference leaves them as floats.
TOLERANCES = {INT16: 3e-3}
each_kind = pytest.mark.parametrize(
    ("shape", "dtype", "bidirectional"),
    [
        *product(SHAPES, [torch.float32, torch.float16, INT16], [False, True]),
        *product(VARIANTS, [INT16], [False]),
        *product(["grouped", "ragged-head", "one-key-head", *VARIANTS], [Q8_0], [False]),
        ("short-window", Q8_0, True),
        ("sinks", torch.float16, True),
        ("latent", torch.float16, False),
        ("latent-window", torch.float32, True),
    ],
    ids=str,
)


def ints(values):
    return np.array(list(values), np.int32)


def visible_end(position):
    return next((image.stop for image in IMAGES if position in image), position + 1)


class Bench:
    """A step is a list of spans, each a sequence, a start and an end."""

    def __init__(self, backend, shape="grouped", dtype=torch.float32, bidirectional=False):
        self.layer, sharing = (SHAPES | VARIANTS | LONG_SHAPES)[shape]
        length = LONG if shape in LONG_SHAPES else LENGTH
        layer, random = self.layer, np.random.default_rng(0)
        widths = [layer.heads * layer.head_size * times for times in (sharing, 1, 1)]
        self.inputs = [random.standard_normal((SEQUENCES, length, w), np.float32) for w in widths]
        pages = SEQUENCES * -(-length // PAGE_TOKENS)
        self.tables = random.permutation(pages).reshape(SEQUENCES, -1)
        self.pages = backend.reserve(self.tables.size, 64 + layer.page_bytes(dtype)).fill_(255)
        memory = CacheMemory(
            pages=self.pages,
            kv_dtype=dtype,
            kv_places={layer: KvPlace(group=0, offset=64)},
            states=torch.empty(0, 0, dtype=torch.uint8),
            state_offsets={},
        )

        scores = torch.linspace(-2, 9, layer.heads * sharing)
        sinks = backend.vector(scores) if "sinks" in shape else None

        def forward(ops):
            queries, keys, values = (ops.input(i, width) for i, width in enumerate(widths))
            if layer.latent:
                ops.store_latent(keys, layer)
            else:
                ops.store_kv(keys, values, layer)
            scale = 2 / layer.head_size**0.5
            return [ops.attend(queries, layer, scale, bidirectional=bidirectional, sinks=sinks)]

        self.program, self._with_images = backend.compile(forward, memory), bidirectional

    def batch(self, spans):
        positions = [position for _, start, end in spans for position in range(start, end)]
        tables = [self.tables[sequence].copy() for sequence, _, _ in spans]
        for table, (sequence, start, _) in zip(tables, spans, strict=True):
            given_back = first_visible(start, self.layer.window) // PAGE_TOKENS
            self.pages[self.tables[sequence, :given_back]] = 255
            table[:given_back] = NO_SLOT
        return Batch(
            tokens=ints(0 for _ in positions),
            positions=ints(positions),
            span_starts=ints(accumulate((end - start for _, start, end in spans), initial=0)),
            pages=ints(np.concatenate(tables)),
            page_starts=ints(accumulate(map(len, tables), initial=0)),
            visible_ends=ints(map(visible_end, positions) if self._with_images else ()),
            inputs=tuple(np.concatenate([x[s, a:b] for s, a, b in spans]) for x in self.inputs),
        )

    def run(self, steps=WHOLE):
        """The rows of sequence 0."""
        results = []
        for spans in steps:
            owners = np.concatenate([np.full(end - start, s) for s, start, end in spans])
            results.append(self.program(self.batch(spans))[0].numpy()[owners == 0])
        rows = np.concatenate(results)
        assert np.isfinite(rows).all()
        return rows


@each_kind
def test_matches_the_reference(shape, dtype, bidirectional):
    ours, expected = (
        Bench(backend, shape, dtype, bidirectional).run()
        for backend in (CpuBackend(), ReferenceBackend())
    )
    np.testing.assert_allclose(ours, expected, rtol=0, atol=TOLERANCES.get(dtype, 2e-5))


@each_kind
def test_bits_depend_on_the_sequence_alone(shape, dtype, bidirectional):
    def bits(steps=WHOLE, threads=1, isa=None):
        return Bench(CpuBackend(threads, isa), shape, dtype, bidirectional).run(steps).tobytes()

    whole_images = [at for at in range(LENGTH + 1) if visible_end(at - 1) == at]
    cuts = whole_images if bidirectional else range(LENGTH + 1)
    uneven = [0, 1, 15, 16, 49, 97, 255, 257, LENGTH]
    crowd = [[(1, a, b), (0, a, b), (2, 0, 9)] for a, b in pairwise(uneven)]
    expected = bits()
    assert bits([[(0, a, b)] for a, b in pairwise(cuts)]) == expected
    for isa in supported_isas():
        assert bits(crowd, 3, isa) == expected, isa


@pytest.mark.parametrize("shape", ["grouped", "ragged-head", "one-key-head"])
@pytest.mark.parametrize("isa", supported_isas())
@pytest.mark.parametrize("shared", [(256, 256), (272, 128), (128, 256), (112, 144), (0, 256)])
@pytest.mark.parametrize(
    ("threads", "dtype"), [(1, torch.float32), (2, torch.float16), (2, INT16)], ids=str
)
def test_sequences_that_share_pages_get_the_bits_of_lone_ones(shape, isa, shared, threads, dtype):
    """`shared` says how many of sequence 0's tokens each of the other two starts with."""
    bench = Bench(CpuBackend(threads, isa), shape, dtype)
    for other, tokens in enumerate(shared, 1):
        pages = tokens // PAGE_TOKENS
        bench.tables[other, :pages] = bench.tables[0, :pages]
        for values in bench.inputs:
            values[other, :tokens] = values[0, :tokens]
    alone = [bench.program(bench.batch([(s, 0, LENGTH)]))[0].clone() for s in range(SEQUENCES)]

    # Sequences come several times, since a step with few tasks does not join any.
    spans = [(0, 299, 300), (1, 280, 283), (2, 273, 274), (0, 140, 141), (2, 290, 292)] * 8
    before = bench.program.device.shared_reads
    together = bench.program(bench.batch(spans))[0]
    assert bench.program.device.shared_reads > before
    assert torch.equal(together, torch.cat([alone[s][start:end] for s, start, end in spans]))


@pytest.mark.parametrize("shape", ["grouped", "latent"])
@pytest.mark.parametrize("dtype", [torch.float16, INT16, Q8_0], ids=str)
def test_sequences_share_pages_of_every_type(shape, dtype):
    isa = supported_isas()[0]
    test_sequences_that_share_pages_get_the_bits_of_lone_ones(shape, isa, (272, 128), 1, dtype)


@pytest.mark.parametrize(
    ("shape", "bidirectional"),
    [*product(LONG_SHAPES, [False]), ("full", True), ("window-over-runs", True)],
)
@pytest.mark.parametrize("dtype", [torch.float32, INT16], ids=str)
def test_threads_that_share_a_long_context_give_the_bits_of_one(shape, bidirectional, dtype):
    whole = [[(0, 0, LONG)]]
    expected = Bench(CpuBackend(1), shape, dtype, bidirectional).run(whole)
    reference = Bench(ReferenceBackend(), shape, dtype, bidirectional).run(whole)
    np.testing.assert_allclose(expected, reference, rtol=0, atol=TOLERANCES.get(dtype, 2e-5))

    # Single rows on both sides of a run's start, an image and drafts across one, and the end.
    cuts = [0, RUN - 1, RUN, RUN + 1, 2 * RUN - 6, 2 * RUN + 5, 3 * RUN - 2, 3 * RUN + 11]
    steps = [[(0, a, b)] for a, b in pairwise([*cuts, LONG - 1, LONG])]
    for isa in supported_isas():
        bench = Bench(CpuBackend(3, isa), shape, dtype, bidirectional)
        found, before = bench.run(steps[:-1]), bench.program.device.split_teams
        found = np.concatenate([found, bench.run(steps[-1:])])
        assert bench.program.device.split_teams == before + 1 > 3
        assert found.tobytes() == expected.tobytes(), isa


def test_sequences_that_share_pages_are_split_into_runs_together():
    bench, shared = Bench(CpuBackend(2), "full"), RUN + 128
    bench.tables[1, : shared // PAGE_TOKENS] = bench.tables[0, : shared // PAGE_TOKENS]
    for values in bench.inputs:
        values[1, :shared] = values[0, :shared]
    alone = [bench.program(bench.batch([(s, 0, LONG)]))[0].clone() for s in range(SEQUENCES)]
    device = bench.program.device
    assert device.split_teams == 0  # A prompt has tasks enough.

    # The short span gives the step rows enough to form teams.
    spans = [(0, LONG - 1, LONG), (1, 2 * RUN - 1, 2 * RUN + 1), (2, 0, 30)]
    before = device.shared_reads
    together = bench.program(bench.batch(spans))[0]
    assert (device.shared_reads, device.split_teams) == (before + 1, 1)
    assert torch.equal(together, torch.cat([alone[s][start:end] for s, start, end in spans]))


@pytest.mark.parametrize("backend", [CpuBackend, ReferenceBackend])
def test_a_window_counts_back_from_the_query_and_an_image_sees_to_its_end(backend):
    """With keys of zero, each row is the mean of the values that it sees."""
    bench = Bench(backend(), "short-window", bidirectional=True)
    bench.inputs[1][:] = 0
    values = bench.inputs[2][0, :, 0]
    expected = [values[max(0, at - 36) : visible_end(at)].mean() for at in range(LENGTH)]
    np.testing.assert_allclose(bench.run()[:, 0], expected, rtol=0, atol=1e-6)


def test_only_a_bidirectional_op_with_visible_ends_looks_ahead():
    causal, looking = Bench(CpuBackend()), Bench(CpuBackend(), bidirectional=True)
    expected = causal.run()
    assert np.array_equal(causal.program(looking.batch(WHOLE[0]))[0], expected)
    assert np.array_equal(looking.program(causal.batch(WHOLE[0]))[0], expected)
    changed = np.flatnonzero((looking.run() != expected).any(1))
    assert changed.tolist() == [at for image in IMAGES[:2] for at in image[:-1]]


def test_float16_saturates():
    results = []
    for backend in (CpuBackend(), ReferenceBackend()):
        bench = Bench(backend, dtype=torch.float16)
        bench.inputs[1][0, 5, 0], bench.inputs[2][0, 0, 0] = 1e6, -1e6
        results.append(bench.run())
    assert results[0][0, 0] == results[1][0, 0] == -65504


def stored_values(backend, values, dtype=Q8_0):
    """What a cache gives back for some values, each of which only its own query sees."""
    bench = Bench(backend, "window-of-one", dtype)
    bench.inputs[2][0, : len(values)] = values
    return bench.program(bench.batch([(0, 0, len(values))]))[0].numpy()[:, :16]


def test_q8_0_is_as_close_as_gguf_rounds_and_every_back_end_agrees():
    sizes = np.geomspace(1e-3, 1e4, 60)[:, None]
    values = (np.random.default_rng(1).standard_normal((60, 16)) * sizes).astype(np.float32)
    kind = gguf.GGMLQuantizationType.Q8_0
    theirs = gguf.dequantize(gguf.quantize(np.pad(values, ((0, 0), (0, 16))), kind), kind)[:, :16]
    ours = stored_values(ReferenceBackend(), values)
    assert (ours == theirs).mean() > 0.95
    assert (np.abs(ours - values) <= np.abs(theirs - values) + 1e-6 * sizes).all()
    for isa in supported_isas():
        assert np.array_equal(stored_values(CpuBackend(1, isa), values), ours), isa


@pytest.mark.parametrize("isa", supported_isas())
def test_q8_0_saturates_keeps_zeros_and_does_not_hide_nan(isa):
    values = np.zeros((5, 16), np.float32)
    values[1:, 3] = 1e-12, -np.inf, 1e6, np.nan
    found = stored_values(CpuBackend(1, isa), values)
    assert found[:4, 3].tolist() == [0, 0, -65024, 65024] and np.count_nonzero(found[:4]) == 2
    assert np.isnan(found[4]).all()


@pytest.mark.parametrize("isa", supported_isas())
def test_int16_saturates_keeps_zeros_and_does_not_hide_nan(isa):
    values = np.zeros((6, 16), np.float32)
    values[1:, 3] = 1e-22, 1e-12, -np.inf, 1e6, np.nan
    found = stored_values(CpuBackend(1, isa), values, INT16)
    np.testing.assert_allclose(found[:5, 3], [0, 0, 1e-12, -1e12, 1e6], rtol=2e-5)
    assert np.count_nonzero(found[:5]) == 3 and np.isnan(found[5]).all()


@pytest.mark.parametrize("side", [0, 1], ids=["query", "key"])
def test_int16_does_not_hide_nan_in_a_score(side):
    for isa in supported_isas():
        bench = Bench(CpuBackend(1, isa), "window-of-one", INT16)
        bench.inputs[side][0, 4, 0] = np.nan
        found = bench.program(bench.batch([(0, 0, 9)]))[0].numpy()
        assert np.flatnonzero(np.isnan(found[:, 0])).tolist() == [4], isa


@pytest.mark.parametrize("shape", ["grouped", "head-of-512", "latent"])
@pytest.mark.parametrize("spread", ["one dimension", "all"])
def test_int16_sums_do_not_overflow_when_all_vectors_point_one_way(shape, spread):
    """Such vectors have the largest sums. Every score is high, and later ones are higher."""

    def attended(dtype):
        bench = Bench(CpuBackend(), shape, dtype)
        size = bench.layer.head_size
        direction = np.eye(size)[0] if spread == "one dimension" else np.full(size, size**-0.5)
        for values in bench.inputs:
            lengths = np.linspace(5, 10, LENGTH)[:, None]
            values[:] = lengths * np.tile(direction, values.shape[-1] // size)
        return bench.run()

    np.testing.assert_allclose(attended(INT16), attended(torch.float32), rtol=2e-3)


def with_outliers(bench):
    """As trained models have them: keys with a few large dimensions, and a first token that takes
    most of the attention and gives little."""
    queries, keys, values = bench.inputs
    keys[..., :: bench.layer.head_size] += 40
    queries[..., 1 :: bench.layer.head_size] += 4
    keys[:, 0, 1 :: bench.layer.head_size] += 12
    values[:, 0] /= 100
    return bench


@pytest.mark.parametrize("prepare", [lambda bench: bench, with_outliers], ids=["plain", "outliers"])
def test_int16_is_as_close_to_float32_as_float16_is(prepare):
    exact, halves, codes = (
        prepare(Bench(CpuBackend(), dtype=dtype)).run()
        for dtype in (torch.float32, torch.float16, INT16)
    )
    assert np.linalg.norm(codes - exact) < np.linalg.norm(halves - exact)


@pytest.mark.parametrize("dtype", [INT16, Q8_0], ids=str)
def test_each_head_of_a_page_of_codes_has_bytes_of_its_own(dtype):
    """So pages can be cut by head, for another number of ranks."""
    for backend in (CpuBackend, ReferenceBackend):
        same, changed = (Bench(backend(), "ragged-head", dtype) for _ in range(2))
        for values in changed.inputs[1:]:
            values[..., 20:40] *= -3
        same.run(), changed.run()
        differing = (same.pages != changed.pages).any(0).nonzero() - 64
        assert (differing // same.layer.head_bytes(dtype)).unique().tolist() == [1]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"pages": [0, NO_SLOT]}, "outside the cache"),
        ({"pages": [SEQUENCES * PAGES_EACH, 0]}, "outside the cache"),
        ({"pages": [0], "page_starts": [0, 1]}, "shorter than its sequence"),
        ({"pages": [], "page_starts": [0]}, "no page table"),
        ({"page_starts": [0, 3]}, "a page table for each span"),
        ({"positions": [15, 16, 18]}, "not consecutive"),
        ({"positions": [-1, 0, 1]}, "negative"),
        ({"span_starts": [0, 2]}, "must cover its tokens"),
        ({"visible_ends": [18, 18]}, "a visible end for each token"),
        ({"visible_ends": [15, 17, 18]}, "a visible end must"),
        ({"visible_ends": [18, 17, 18]}, "a visible end must"),
        ({"visible_ends": [16, 17, 19]}, "a visible end must"),
    ],
)
def test_a_wrong_step_is_refused_before_anything_is_written(fields, message):
    bench = Bench(CpuBackend())
    good = replace(bench.batch([(0, 15, 18)]), pages=ints([0, 1]), page_starts=ints([0, 2]))
    with pytest.raises(ValueError, match=message):
        bench.program(replace(good, **{name: ints(values) for name, values in fields.items()}))
    assert (bench.pages == 255).all()
    bench.program(good)
    assert not (bench.pages == 255).all()
