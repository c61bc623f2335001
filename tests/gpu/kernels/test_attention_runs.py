"""Attention by runs of keys: the same bits from one program as from a program for each run."""

from dataclasses import replace
from itertools import accumulate

import numpy as np
import pytest
import torch

from instep_kernels.batch import NO_SLOT, Batch
from instep_kernels.cache_layers import (
    PAGE_TOKENS,
    Q8_0,
    CacheMemory,
    KvLayer,
    KvPlace,
    first_visible,
)
from instep_kernels.comparisons import attention as cases
from instep_kernels.comparisons import compare
from instep_kernels.gpu.backend import GpuBackend
from instep_kernels.gpu.kernels import attention, attention_work
from instep_kernels.gpu.kernels.attention import PagedAttention
from instep_kernels.gpu.kernels.cache import kv_views
from instep_kernels.gpu.kernels.launch import redirected
from instep_kernels.gpu.kernels.step import DeviceStep
from instep_kernels.gpu.padding import graph_shape, own_shape, padded

SHARING, SCALE, RUN = 2, 0.5, 64


@pytest.fixture
def short_runs(monkeypatch):
    """The interpreter pays for every key and every program."""
    monkeypatch.setattr(attention, "RUN_KEYS", RUN)
    monkeypatch.setattr(attention, "PROGRAMS_FOR_RUNS", 2)


class Sequence:
    """Stored keys and values, among NaN. A step is some ranges of their positions."""

    def __init__(self, device, layer, length, dtype=torch.float32, image=range(0)):
        self.device, self.layer, self.image = device, layer, image
        generator = torch.Generator().manual_seed(0)
        self.queries, self.keys, self.values = (
            torch.randn(length, heads, layer.head_size, generator=generator).to(dtype)
            for heads in (SHARING * layer.heads, layer.heads, layer.heads)
        )
        self.pages = -(-length // PAGE_TOKENS)
        memory = torch.full((self.pages + 2, layer.page_bytes(dtype)), 255, dtype=torch.uint8)
        self.cache = CacheMemory(
            pages=memory.to(device),
            kv_dtype=dtype,
            kv_places={layer: KvPlace(0, 0)},
            states=memory[:0],
            state_offsets={},
        )
        at = torch.arange(length)
        for view, rows in zip(kv_views(self.cache, layer), (self.keys, self.values), strict=True):
            view[self.pages - at // PAGE_TOKENS, at % PAGE_TOKENS] = rows.to(device)

    def step(self, *spans, padding=False):
        tables = [np.arange(self.pages, 0, -1, dtype=np.int32) for _ in spans]
        for table, span in zip(tables, spans, strict=True):
            table[: first_visible(span.start, self.layer.window) // PAGE_TOKENS] = NO_SLOT
        positions = np.array([at for span in spans for at in span], np.int32)
        batch = Batch(
            tokens=positions,
            positions=positions,
            span_starts=np.array([0, *accumulate(map(len, spans))], np.int32),
            pages=np.concatenate(tables),
            page_starts=np.array([0, *accumulate(map(len, tables))], np.int32),
        )
        shape = own_shape(batch, tables=False)
        arrays = padded(batch, graph_shape(shape) if padding else shape)
        if self.image:
            arrays["visible_ends"] = np.array(self._ends(arrays["positions"]), np.int32)
        tensors = {name: torch.from_numpy(each).to(self.device) for name, each in arrays.items()}
        return DeviceStep(groups=1, **tensors)

    def attend(self, step, layers=1):
        """The real rows' results, and into how many parts each span was split."""
        paged, queries = PagedAttention(step), self.queries.to(self.device)[step.positions]
        for _ in range(layers):
            out = paged.attend(
                self.cache, self.layer, queries.flatten(1), SCALE, bidirectional=bool(self.image)
            )
        (work,) = paged.works.values()
        assert not work.arrivals.any()
        parts = work.table[1:].view(4, -1)[1][step.span_starts.diff() > 0]
        return out[: step.span_starts[-1]].cpu().view(torch.int32), parts.tolist()

    def check_values(self, found, span):
        layer, keys = self.layer, torch.arange(len(self.keys))
        firsts = torch.tensor(
            [max(first_visible(at, layer.window), layer.first_key) for at in span]
        )
        hidden = (keys < firsts[:, None]) | (keys >= torch.tensor(self._ends(span))[:, None])
        queries = self.queries[span].double().unflatten(1, (layer.heads, SHARING))
        scores = torch.einsum("qhgd,khd->hgqk", queries, self.keys.double()) * SCALE
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        expected = torch.einsum("hgqk,khd->qhgd", weights, self.values.double()).flatten(1)
        tolerance = 1e-5 if self.keys.dtype == torch.float32 else 2e-3
        assert (found.view(torch.float32) - expected).abs().max() < tolerance

    def _ends(self, positions):
        own = self.layer.sees_own
        return [self.image.stop if at in self.image else at + own for at in positions]


def in_registers(sequence, span):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention_work, "SCRATCH_SLOTS", 0)
        found, parts = sequence.attend(sequence.step(span))
    assert parts == [1]
    sequence.check_values(found, span)
    return found


def test_a_decoding_step_has_the_bits_of_a_prompt_at_the_real_length_of_runs(device):
    run = attention.RUN_KEYS
    sequence, prompt = Sequence(device, KvLayer(1, 16), 2 * run + 1, torch.float16), 65
    whole, parts = sequence.attend(sequence.step(range(2 * run + 1 - prompt, 2 * run + 1)))
    assert parts == [1]
    sequence.check_values(whole[-1:], range(2 * run, 2 * run + 1))
    last, parts = sequence.attend(sequence.step(range(2 * run, 2 * run + 1)))
    assert parts == [3] and torch.equal(last, whole[-1:])


@pytest.mark.parametrize(
    ("layer", "span", "image", "runs"),
    [
        (KvLayer(1, 20), range(9 * RUN + 3, 9 * RUN + 4), range(0), 10),
        (KvLayer(2, 16), range(3 * RUN - 2, 3 * RUN + 2), range(0), 4),
        (KvLayer(1, 16), range(2 * RUN - 9, 2 * RUN + 2), range(0), 3),
        (KvLayer(1, 16, window=RUN + 3), range(4 * RUN, 4 * RUN + 5), range(0), 3),
        (KvLayer(1, 16, first_key=1, sees_own=False), range(2 * RUN, 2 * RUN + 1), range(0), 3),
        (KvLayer(1, 16), range(2 * RUN - 9, 2 * RUN + 4), range(2 * RUN - 8, 2 * RUN + 3), 3),
    ],
    ids=["many runs", "drafts", "two tiles", "window", "empty run", "image"],
)
def test_a_program_for_each_run_gives_the_bits_of_one(device, short_runs, layer, span, image, runs):
    sequence = Sequence(device, layer, span.stop, image=image)
    found, parts = sequence.attend(sequence.step(span))
    assert parts == [runs]
    assert torch.equal(found, in_registers(sequence, span))


@pytest.mark.parametrize("name", ["q8_0", "sinks", "latent"])
def test_every_kind_of_attention_keeps_its_bits_when_runs_are_split(device, short_runs, name):
    """The last row comes alone, with a program for each run, and again in a long prompt."""
    case = {
        "q8_0": cases.grouped(KvLayer(1, 40), 1, 2 * RUN + 2, Q8_0),
        "sinks": cases.grouped(KvLayer(1, 16), 2, RUN + 2, sinks=True),
        "latent": cases.latent(KvLayer(1, 40, latent=32), 2, RUN + 2),
    }[name]
    parts = []

    def note(launch):
        launch.start()
        if launch.kernel is attention_work.divide_work:
            parts.append(int(launch.arguments[0][1:].view(4, -1)[1, 0]))

    with redirected(note):
        outcome = compare(case, GpuBackend(device, attention="triton"))
    assert outcome.passed, outcome
    assert parts[0] == 1 < parts[-1]


def test_the_length_of_runs_decides_the_bits(device, short_runs, monkeypatch):
    """So the tests above would notice a fold that did not follow the runs."""
    sequence, span = Sequence(device, KvLayer(1, 16), 3 * RUN), range(3 * RUN - 4, 3 * RUN)
    short = in_registers(sequence, span)
    monkeypatch.setattr(attention, "RUN_KEYS", 2 * RUN)
    assert not torch.equal(in_registers(sequence, span), short)


def test_a_span_that_finds_the_scratch_full_keeps_its_bits(device, short_runs, monkeypatch):
    """In a padded step, and in a second layer, which finds the first one's counters."""
    sequence = Sequence(device, KvLayer(1, 16), 3 * RUN)
    spans = range(130, 134), range(70, 71), range(5, 6), range(140, 142), range(80, 81)
    alone = torch.cat([in_registers(sequence, span) for span in spans])
    monkeypatch.setattr(attention_work, "SCRATCH_SLOTS", 9)
    found, parts = sequence.attend(sequence.step(*spans, padding=True), layers=2)
    assert parts == [1, 2, 1, 3, 1]
    assert torch.equal(found, alone)


def test_a_rank_with_some_of_the_heads_has_their_bits(device, short_runs):
    whole, span = Sequence(device, KvLayer(2, 16), 2 * RUN + 1), range(2 * RUN, 2 * RUN + 1)
    shard = Sequence(device, KvLayer(1, 16), span.stop)
    # One query head, of the two that share the second key head.
    shard.queries = whole.queries[:, -1:]
    for own, every in zip(*(kv_views(s.cache, s.layer) for s in (shard, whole)), strict=True):
        own.copy_(every[:, :, 1:])
    found, expected = (each.attend(each.step(span))[0] for each in (shard, whole))
    assert torch.equal(found, expected[:, -16:])


def busy_programs(device, lengths):
    """How many programs get work in each layer of a decoding step at the shape of Llama 3.1 8B."""
    layer, started = KvLayer(8, 128), []
    small = Sequence(device, layer, 1, torch.float16)
    step = small.step(*[range(1)] * len(lengths), padding=True)
    positions = torch.zeros_like(step.positions)
    positions[: len(lengths)] = torch.tensor(lengths) - 1
    paged = PagedAttention(replace(step, positions=positions))
    queries = torch.empty(step.rows, 32 * 128, dtype=torch.float16, device=device)
    with redirected(started.append):
        for _ in range(2):
            paged.attend(small.cache, layer, queries, SCALE, bidirectional=False)
    division, first, _ = started
    division.start()
    (work,) = paged.works.values()
    return min(int(work.table[0]) * layer.heads, first.grid[0]), first.grid


def test_one_stream_at_32k_fills_an_h100_with_the_launch_of_a_short_one(device):
    (long, grid), (short, same) = (busy_programs(device, [n]) for n in (32768, 100))
    assert long >= 128 and short == 8 and grid == same


def test_among_many_streams_only_a_long_one_is_split(device):
    assert busy_programs(device, [1024] * 299 + [32768])[0] == (299 + 64) * 8
