"""Runs a case's sequence in one step, and again in chunks batched with other sequences."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from instep_kernels.batch import NO_SLOT, Batch, Ints
from instep_kernels.cache_layers import (
    PAGE_TOKENS,
    CacheMemory,
    KvLayer,
    KvPlace,
    PagedLayer,
    StateLayer,
    first_visible,
)
from instep_kernels.comparisons.case import ADAPTER_RANKS, VOCABULARY, Case, Weights
from instep_kernels.ops import Backend
from instep_kernels.reference.backend import ReferenceBackend

Floats = NDArray[np.float32]

_NAN = 255
"""As every byte of a float."""
_GAP = 64
_NEIGHBOURS = (2, 1)
"""How many rows come before and after a piece."""
_REJECTED = 2
_SLOTS = 8
_ROWS_PER_ADAPTER = 5


@dataclass(frozen=True, slots=True)
class Comparison:
    """A case's result on one back end: its accuracy and its batch invariance."""

    error: float
    """The largest difference from the reference, as a share of its largest value."""
    tolerance: float
    invariant: bool
    """Whether both runs gave the same bits."""
    contained: bool
    """Whether the pages and slots that no step names were left alone."""

    @property
    def close(self) -> bool:
        return self.error <= self.tolerance and self.contained

    @property
    def passed(self) -> bool:
        return self.close and self.invariant


def compare(case: Case, backend: Backend) -> Comparison:
    reference = ReferenceBackend()
    expected = CaseRunner(case, reference, Weights(reference, unpacks=True)).whole()
    runner = CaseRunner(case, backend, Weights(backend))
    whole = runner.whole()
    contained = runner.contained()
    pieces = runner.in_pieces()
    errors = [
        np.abs(found - wanted).max() / np.abs(wanted).max()
        for run in (whole, pieces)
        for found, wanted in zip(run, expected, strict=True)
    ]
    return Comparison(
        error=float(np.max(errors)),
        tolerance=case.tolerance,
        invariant=_equal(whole, pieces),
        contained=contained and runner.contained(),
    )


def unequal_step_sizes(case: Case, backend: Backend, sizes: Sequence[int]) -> list[int]:
    """The sizes of step that give the sequence's first rows other bits than the largest does."""
    runner = CaseRunner(replace(case, length=max(sizes)), backend, Weights(backend))
    whole = runner.whole()

    def agrees(rows: int) -> bool:
        found = runner.first(rows)
        return _equal(
            found, [all_rows[: len(some)] for all_rows, some in zip(whole, found, strict=True)]
        )

    return [rows for rows in sorted(sizes)[:-1] if not agrees(rows)]


def equal_far_away(case: Case, backend: Backend, skipped_bytes: int) -> bool:
    """Whether the bits stay when the case's pages or slots lie that far into the cache."""
    near = CaseRunner(case, backend, Weights(backend)).whole()
    far = CaseRunner(case, backend, Weights(backend), skipped_bytes)
    return _equal(near, far.whole()) and _equal(near, far.in_pieces()) and far.contained()


def _equal(these: Sequence[Floats], those: Sequence[Floats]) -> bool:
    return all(a.tobytes() == b.tobytes() for a, b in zip(these, those, strict=True))


class _Span(NamedTuple):
    sequence: int
    positions: range
    read: int = NO_SLOT
    write: int = 1
    rejected: int = 0
    """Rows after `positions`, as of drafts that a later step takes back."""


class CaseRunner:
    """One case compiled for one back end, with its inputs and cache.

    The cache starts full of NaN, with its pages in a random order. Page and slot 0 are spare.
    With `skipped_bytes`, that much memory lies before the others, and is never touched.
    """

    def __init__(
        self, case: Case, backend: Backend, weights: Weights, skipped_bytes: int = 0
    ) -> None:
        self._case, random = case, np.random.default_rng(1)
        rows = case.length + _REJECTED
        # The compared sequence, two neighbours, and the rows that get rejected.
        self._tokens = random.integers(0, VOCABULARY, (4, rows), np.int32)
        self._inputs = [self._random_inputs(random, rows, width) for width in case.widths]
        width = case.widths[0] if case.widths else 0
        self._image = random.standard_normal((len(case.image), width), np.float32)
        pages_each = -(-rows // PAGE_TOKENS)
        self._tables = 1 + random.permutation(3 * pages_each).reshape(3, -1).astype(np.int32)

        places: dict[PagedLayer, KvPlace] = {}
        offsets: dict[StateLayer, int] = {}
        page_bytes = slot_bytes = _GAP
        for layer in case.layers:
            if isinstance(layer, StateLayer):
                offsets[layer] = slot_bytes
                slot_bytes += -(-layer.slot_bytes // _GAP) * _GAP
            else:
                # Group 0 has only decoys, which name page 0.
                places[layer] = KvPlace(1, page_bytes)
                page_bytes += layer.page_bytes(case.kv_dtype)
        self._skipped_pages = -(-skipped_bytes // page_bytes) if places else 0
        self._skipped_slots = -(-skipped_bytes // slot_bytes) if offsets else 0
        self._tables += self._skipped_pages
        self._cache = CacheMemory(
            pages=backend.reserve(1 + self._skipped_pages + self._tables.size, page_bytes),
            kv_dtype=case.kv_dtype,
            kv_places=places,
            states=backend.reserve(self._skipped_slots + _SLOTS, slot_bytes),
            state_offsets=offsets,
        )
        self._program = backend.compile(case.forward(weights), self._cache)

    def whole(self) -> list[Floats]:
        return self.first(self._case.length)

    def first(self, rows: int) -> list[Floats]:
        """The start of the sequence, in one step."""
        return self._run([[_Span(0, range(rows))]])

    def in_pieces(self) -> list[Floats]:
        """The first row alone; a long piece, batched and with drafts; then the last row alone.

        A sequence that cannot be cut is only batched.
        """
        length, (before, after) = self._case.length, _NEIGHBOURS
        if self._case.whole_spans:
            between = [_Span(1, range(before)), _Span(0, range(length)), _Span(2, range(after))]
            return self._run([between])
        cuts = [0, 1, length // 3, length - 1, length]
        cuts = [cut for cut in cuts if cut not in self._case.image[1:]]
        steps = []
        for turn, (start, end) in enumerate(pairwise(cuts)):
            own = _Span(0, range(start, end), 2 - turn % 2 if turn else NO_SLOT, 1 + turn % 2)
            if end - start == 1:
                steps.append([own])
            else:
                neighbours = _Span(1, range(before), write=3), _Span(2, range(after), write=4)
                steps.append([neighbours[0], own._replace(rejected=_REJECTED), neighbours[1]])
        return self._run(steps)

    def contained(self) -> bool:
        return all(
            bool((spare == _NAN).all() & (used[:, :_GAP] == _NAN).all())
            for spare, used in self._memories()
        )

    def _memories(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Of pages and of slots: the spare one, and those in use."""
        pages, states = self._cache.pages, self._cache.states
        return [
            (pages[0], pages[1 + self._skipped_pages :]),
            (states[0], states[1 + self._skipped_slots :]),
        ]

    def _slots(self, slots: list[int]) -> Ints:
        return _ints([slot if slot == NO_SLOT else slot + self._skipped_slots for slot in slots])

    def _random_inputs(self, random: np.random.Generator, rows: int, width: int) -> Floats:
        if not self._case.coarse:
            return random.standard_normal((4, rows, width), np.float32)
        whole = random.integers(-127, 128, (4, rows, width))
        whole[..., ::32] = random.choice([-127, 127], whole[..., ::32].shape)
        return (whole / 64).astype(np.float32)

    def _run(self, steps: list[list[_Span]]) -> list[Floats]:
        for spare, used in self._memories():
            spare.fill_(_NAN)
            used.fill_(_NAN)
        found = []
        for spans in steps:
            batch, own = self._batch(spans)
            results = [torch.as_tensor(rows).cpu().numpy() for rows in self._program(batch)]
            found.append([rows.copy() if self._case.selects else rows[own] for rows in results])
        return [np.concatenate(pieces) for pieces in zip(*found, strict=True)]

    def _batch(self, spans: list[_Span]) -> tuple[Batch, NDArray[np.bool_]]:
        """And which rows are the compared sequence's."""
        sources: list[int] = []
        at: list[int] = []
        writes: list[int] = []
        tables = []
        for span in spans:
            kept = len(span.positions)
            sources += [span.sequence] * kept + [3] * span.rejected
            at += range(span.positions.start, span.positions.stop + span.rejected)
            writes += [NO_SLOT] * (kept - 1) + [span.write, *range(5, 5 + span.rejected)]
            table = self._table(span)
            tables += [np.zeros_like(table), table]
        positions, own, image = _ints(at), np.array(sources) == 0, self._case.image
        pictured = own & (positions >= image.start) & (positions < image.stop)
        lengths = (len(span.positions) + span.rejected for span in spans)
        turns = (positions // _ROWS_PER_ADAPTER + sources + 1) % (len(ADAPTER_RANKS) + 1)
        batch = Batch(
            tokens=self._tokens[sources, at],
            positions=positions,
            span_starts=_ints(list(accumulate(lengths, initial=0))),
            outputs=_ints(np.flatnonzero(own & (positions % 2 == 1))),
            pages=np.concatenate(tables),
            page_starts=_ints(list(accumulate(map(len, tables), initial=0))),
            state_reads=self._slots([span.read for span in spans]),
            state_writes=self._slots(writes),
            image_rows=_ints(np.flatnonzero(pictured)),
            image_embeddings=self._image[positions[pictured] - image.start],
            visible_ends=_ints(
                np.where(pictured, image.stop, positions + 1) if pictured.any() else []
            ),
            rotary_shifts=_ints((positions[:, None] % [2, 3, 5] - positions[:, None] // 2).ravel()),
            adapter_slots=_ints(turns + NO_SLOT if self._case.adapted else []),
            inputs=tuple(values[sources, at] for values in self._inputs),
        )
        return batch, own

    def _table(self, span: _Span) -> Ints:
        """Pages that have left the window are given back, and spoiled."""
        table: Ints = self._tables[span.sequence].copy()
        window = next(
            (each.window for each in self._case.layers if isinstance(each, KvLayer)), None
        )
        behind = first_visible(span.positions.start, window) // PAGE_TOKENS
        for page in table[:behind].tolist():
            self._cache.pages[page].fill_(_NAN)
        table[:behind] = NO_SLOT
        return table


def _ints(values: object) -> Ints:
    return np.array(values, np.int32)
