"""N-gram drafting (prompt lookup): proposes what followed the same tokens earlier."""

from instep_workers.engine.sequence import Sequence
from instep_workers.kv_cache.items import is_token
from instep_workers.speculation.drafter import Drafter, DraftSource, DraftToken, TargetCache

_MATCH_LENGTHS = (1, 2, 3, 4, 6, 10, 16, 32)
_IMAGE = chr(0x10FFFF)


def _spell(items: list[int]) -> str:
    return "".join(chr(item) if is_token(item) else _IMAGE for item in items)


class NgramDrafter(Drafter):
    def __init__(self) -> None:
        # A character for each item, so that a search runs at the speed of `str.rfind`.
        self._texts: dict[str, str] = {}

    def propose(self, sequences: list[Sequence]) -> list[DraftToken | None]:
        return [_continuation(self._text_of(sequence)) for sequence in sequences]

    def forget(self, job_id: str) -> None:
        self._texts.pop(job_id, None)

    def _text_of(self, sequence: Sequence) -> str:
        table = sequence.table
        settled = len(table) - table.drafted
        text = self._texts.get(sequence.job.id, "")
        text = self._texts[sequence.job.id] = text + _spell(table.items[len(text) : settled])
        return text + _spell(table.items[settled:])


def _continuation(text: str) -> DraftToken | None:
    """What followed the latest of the longest earlier matches of the text's end."""
    best = None
    end = len(text) - 1
    for rank, length in enumerate(_MATCH_LENGTHS):
        start = text.rfind(text[-length:], 0, end)
        if start < 0:
            break
        # A longer match is a shorter one too, so none ends later than this one.
        end = start + length
        if text[end] != _IMAGE:
            best = DraftToken(ord(text[end]), (rank + 0.5) / len(_MATCH_LENGTHS))
    return best


class NgramSource(DraftSource):
    def start(self, target: TargetCache) -> Drafter:
        return NgramDrafter()
