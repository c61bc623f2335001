"""The pieces of a parsed output."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

OutputFinish = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class CallDelta:
    index: int
    id: str | None = None
    """Only on a call's first delta, like `name`."""
    name: str | None = None
    arguments: str = ""


@dataclass(frozen=True, slots=True)
class OutputDelta:
    content: str = ""
    reasoning: str = ""
    calls: tuple[CallDelta, ...] = ()
    malformed: frozenset[int] = frozenset()
    """Calls that had begun and then broke their format. Their whole text went to `content`."""


def join_calls(deltas: Iterable[CallDelta]) -> tuple[CallDelta, ...]:
    """One delta for each call."""
    if not (deltas := list(deltas)):  # The usual case, once for each token.
        return ()
    groups = (list(group) for _, group in groupby(deltas, lambda delta: delta.index))
    return tuple(
        replace(group[0], arguments="".join(delta.arguments for delta in group)) for group in groups
    )


def join_deltas(deltas: Iterable[OutputDelta]) -> OutputDelta:
    """A whole output. Unlike a stream, it can take back the calls that turned out malformed."""
    deltas = list(deltas)
    malformed = {index for delta in deltas for index in delta.malformed}
    calls = join_calls(c for delta in deltas for c in delta.calls if c.index not in malformed)
    return OutputDelta(
        "".join(delta.content for delta in deltas),
        "".join(delta.reasoning for delta in deltas),
        tuple(replace(call, index=index) for index, call in enumerate(calls)),
    )
