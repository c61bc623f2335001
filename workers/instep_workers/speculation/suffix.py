"""Suffix drafting (prompt lookup): proposes what followed the same tokens earlier."""

from array import array
from collections.abc import Sequence as Several
from dataclasses import dataclass, field

from instep_workers.engine.sequence import Sequence
from instep_workers.kv_cache.items import is_token
from instep_workers.kv_cache.prefix_tree import Key
from instep_workers.speculation.drafter import Drafter, DraftSource, DraftToken, TargetCache

_MATCH_LENGTHS = (1, 2, 3, 4, 6, 10, 16, 32)
_MOST_PLACES = 8
# A lone match of this many tokens is right about half of the time.
_EVEN_LENGTH = 2
# An edit interrupts a long match, which is then looked for again just after where it broke off.
_LONG_MATCH, _LONGEST_EDIT, _RESUMED_LENGTH = 8, 8, 6
# Earlier answers take 8 bytes a token. A search reads all of one namespace's.
KEPT_TOKENS, KEPT_TOKENS_EACH = 2**20, 2**16
_NAMESPACE_TOKENS = 64
"""What a namespace counts for by itself."""
_LEAD_TOKENS = 8
"""The end of its prompt is kept with an answer, so that its first tokens can be matched too."""
_NO_TOKEN, _NO_TOKEN_CHARACTER = -1, chr(0x10FFFF)

Place = tuple[Several[int], int]
"""Items, and the index in them that follows a match."""


def _spell(items: Several[int]) -> str:
    """A character for each item, so that a search runs at the speed of `str.rfind`."""
    if is_token(min(items, default=0)):
        return "".join(map(chr, items))
    return "".join(chr(item) if is_token(item) else _NO_TOKEN_CHARACTER for item in items)


@dataclass(frozen=True, slots=True)
class _Answers:
    """One namespace's answers, oldest first. Each ends with `_NO_TOKEN`."""

    items: "array[int]"
    text: str


class _History:
    """Earlier answers by cache namespace. The one that has gained none for longest goes first."""

    def __init__(self) -> None:
        self.answers: dict[Key, _Answers] = {}
        self._tokens = 0

    def add(self, namespace: Key, answer: list[int]) -> None:
        old, new = self._pop(namespace), array("i", [max(item, _NO_TOKEN) for item in answer])
        new.append(_NO_TOKEN)
        items, text = (old.items + new, old.text + _spell(new)) if old else (new, _spell(new))
        kept = _Answers(items[-KEPT_TOKENS_EACH:], text[-KEPT_TOKENS_EACH:])
        self.answers[namespace] = kept
        self._tokens += len(kept.text) + _NAMESPACE_TOKENS
        while self._tokens > KEPT_TOKENS:
            self._pop(next(iter(self.answers)))

    def _pop(self, namespace: Key) -> _Answers | None:
        if answers := self.answers.pop(namespace, None):
            self._tokens -= len(answers.text) + _NAMESPACE_TOKENS
        return answers


@dataclass(slots=True)
class _Match:
    """The longest earlier matches of one sequence's end. It searches only once they all fail."""

    text: str = ""
    """The sequence, without drafts."""
    places: list[Place] = field(default_factory=list)
    length: int = 0
    drafted: list[Place] = field(default_factory=list)
    """Those of `places` that agree with this step's drafts."""
    broken: Place | None = None
    """Where the last long match failed."""
    broken_at: int = 0

    def catch_up(self, items: list[int], answers: _Answers | None) -> None:
        start, places = len(self.text), self.places
        new = items[start:]
        self.text += _spell(new)
        for count, item in enumerate(new):
            if not places:
                break
            going_on = [(old, at + 1) for old, at in places if old[at] == item]
            if not going_on and self.length >= _LONG_MATCH:
                self.broken, self.broken_at = places[0], start + count
            places, self.length = going_on, self.length + 1
        self.places = places
        if not places:
            self._search(items, answers)
        if self.broken and self.length < _RESUMED_LENGTH:
            self._resume(items, *self.broken)
        self.drafted = self.places

    def _search(self, items: list[int], answers: _Answers | None) -> None:
        self.length, ends = _longest_matches(self.text, self.text)
        self.places = [(items, end) for end in ends]
        if answers:
            length, ends = _longest_matches(self.text, answers.text)
            if length > self.length:
                self.length, self.places = length, []
            if length == self.length:
                self.places += [(answers.items, end) for end in ends]

    def _resume(self, items: list[int], old: Several[int], at: int) -> None:
        if len(items) - self.broken_at > _LONGEST_EDIT:
            self.broken = None
        elif items[-1] in (near := old[at : min(at + _LONGEST_EDIT, len(old) - 1)]):
            self.places, self.length = [(old, at + near.index(items[-1]) + 1)], _RESUMED_LENGTH
            self.broken = None

    def next_draft(self, drafted: int) -> DraftToken | None:
        """The commonest continuation. Of equals, that of the latest match."""
        tokens = [old[at + drafted] for old, at in self.drafted]
        if not tokens or not is_token(token := max(tokens, key=tokens.count)):
            return None
        self.drafted = [(old, at) for old, at in self.drafted if old[at + drafted] == token]
        doubt = _EVEN_LENGTH / (self.length + drafted)
        return DraftToken(token, len(self.drafted) / (len(tokens) + doubt))


def _longest_matches(text: str, source: str) -> tuple[int, list[int]]:
    """The length of the longest matches of the text's end, and where the latest of them end."""
    longest, end = 0, len(source) - 1
    for length in _MATCH_LENGTHS:
        if length > len(text) or (start := source.rfind(text[-length:], 0, end)) < 0:
            break
        # A longer match is a shorter one too, so none ends later than this one.
        longest, end = length, start + length
    ends = [end] if longest else []
    while 0 < len(ends) < _MOST_PLACES:
        if (start := source.rfind(text[-longest:], 0, ends[-1] - 1)) < 0:
            break
        ends.append(start + longest)
    return longest, ends


class SuffixDrafter(Drafter):
    """Draws on a job's own tokens and, if it `shares_answers`, on those of others that did.

    They must be of its cache namespace, since acceptance and timing reveal what was drawn on.
    """

    cheap = True

    def __init__(self) -> None:
        self._matches: dict[str, _Match] = {}
        self._history = _History()

    def propose(self, sequences: list[Sequence]) -> list[DraftToken | None]:
        return [self._match_of(each).next_draft(each.table.drafted) for each in sequences]

    def keep_answer(self, sequence: Sequence) -> None:
        job, table = sequence.job, sequence.table
        if job.shares_answers and len(table) > len(job.prompt):
            self._history.add(
                table.namespace, table.items[max(len(job.prompt) - _LEAD_TOKENS, 0) :]
            )

    def forget_answers(self) -> None:
        self._history = _History()
        self._matches.clear()

    def forget(self, job_id: str) -> None:
        self._matches.pop(job_id, None)

    def _match_of(self, sequence: Sequence) -> _Match:
        job, table = sequence.job, sequence.table
        match = self._matches.get(job.id) or self._matches.setdefault(job.id, _Match())
        if not table.drafted:
            answers = self._history.answers.get(table.namespace) if job.shares_answers else None
            match.catch_up(table.items, answers)
        return match


class SuffixSource(DraftSource):
    def start(self, target: TargetCache) -> Drafter:
        return SuffixDrafter()
