"""Many log-probabilities, packed into arrays."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Self, overload

from instep_core.messages import Logprob


class PackedLogprobs(Sequence[Logprob]):
    """The log-probabilities of one job, which all have the same number of alternatives.

    A log-probability takes 12 bytes here and 120 as Python objects. Millions of those objects
    would also stop the process for seconds whenever they are pickled or garbage is collected.
    """

    __slots__ = ("_ids", "_logprobs", "_width")

    def __init__(self, entries: Iterable[Logprob] = ()) -> None:
        self._width = 1
        self._logprobs = array("d")  # A row for each token: its own, then its alternatives'.
        self._ids = array("i")  # Of the alternatives.
        self.extend(entries)

    @property
    def logprobs(self) -> "array[float]":
        """All of them, alternatives included. They may be changed in place."""
        return self._logprobs

    @property
    def nbytes(self) -> int:
        return sum(len(each) * each.itemsize for each in (self._logprobs, self._ids))

    def part(self, start: int, stop: int, alternatives: int) -> "PackedLogprobs":
        """A copy of entries [start, stop), each with at most its best `alternatives`."""
        part, width = PackedLogprobs(), self._width
        part._width = min(width, 1 + alternatives)
        for row in range(start, stop):
            part._logprobs += self._logprobs[row * width : row * width + part._width]
            part._ids += self._ids[row * (width - 1) : row * (width - 1) + part._width - 1]
        return part

    def extend(self, entries: Iterable[Logprob]) -> None:
        if isinstance(entries, PackedLogprobs) and entries:
            self._set_width(entries._width)
            self._logprobs += entries._logprobs
            self._ids += entries._ids
            return
        for entry in entries:
            self._set_width(1 + len(entry.alternatives))
            self._logprobs.append(entry.logprob)
            if entry.alternatives:
                ids, logprobs = zip(*entry.alternatives, strict=True)
                self._ids.extend(ids)
                self._logprobs.extend(logprobs)

    def __iadd__(self, entries: Iterable[Logprob]) -> Self:
        self.extend(entries)
        return self

    def __len__(self) -> int:
        return len(self._logprobs) // self._width

    def __iter__(self) -> Iterator[Logprob]:
        return map(self._row, range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Logprob: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Logprob]: ...
    def __getitem__(self, index: int | slice) -> Logprob | Sequence[Logprob]:
        rows = range(len(self))[index]
        return self._row(rows) if isinstance(rows, int) else tuple(map(self._row, rows))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"<{len(self)} entries with {self._width - 1} alternatives>"

    def _set_width(self, width: int) -> None:
        if self._logprobs and width != self._width:
            raise ValueError(f"An entry has {width - 1} alternatives, not {self._width - 1}.")
        self._width = width

    def _row(self, row: int) -> Logprob:
        width, others = self._width, self._width - 1
        logprob, *logprobs = self._logprobs[row * width : (row + 1) * width]
        ids = self._ids[row * others : (row + 1) * others]
        return Logprob(logprob, tuple(zip(ids, logprobs, strict=True)))
