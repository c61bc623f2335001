"""Builds the prompt for a gap, truncated to the infill window."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

from instep_core.errors import ContextLengthError
from instep_core.tokenization.tokenizer import Tokenizer
from instep_router.infill.tokens import InfillTokens
from instep_router.prompts.continuation import encode_continuation
from instep_router.types.request import Encoded

_Tokens = tuple[int, ...]

# Between two keystrokes only the current line changes, so the other texts' tokens are remembered.
_REMEMBERED_TEXTS = 128
_LONGEST_REMEMBERED_TEXT = 65536


@dataclass(frozen=True, slots=True)
class File:
    name: str
    text: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Gap:
    """The text around the cursor."""

    prefix: str = ""
    line: str = ""
    """Follows the prefix. An editor sends the current line up to the cursor apart from it."""
    suffix: str = ""
    files: Sequence[File] = ()
    """The most useful last."""

    @property
    def characters(self) -> int:
        own = len(self.prefix) + len(self.line) + len(self.suffix)
        return own + sum(len(file.name) + len(file.text) for file in self.files)


class InfillPromptBuilder:
    """Builds fill-in-the-middle prompts.

    Safe to share among threads. It gives the tokens that llama.cpp's server does.
    """

    def __init__(self, tokenizer: Tokenizer, tokens: InfillTokens) -> None:
        self._tokenizer = tokenizer
        self.tokens = tokens
        self._remembered = lru_cache(_REMEMBERED_TEXTS)(self._encode_text)
        plain, framed = (tokenizer.encode("a", add_special_tokens=add) for add in (False, True))
        self._beginning = tuple(framed[: framed.index(plain[0])])

    def build(self, gap: Gap, window: int) -> tuple[Encoded, bool]:
        """The prompt, and whether anything was left out."""
        marks = self.tokens
        project = self._heading(marks.repository, "myproject")
        own_file = (*self._heading(marks.file, "filename"), *self._beginning, marks.prefix)
        files = [self._file(file) for file in gap.files]
        prefix = self._encode(gap.prefix, continues=False)
        line, suffix = self._encode(gap.line), self._encode(gap.suffix)

        frame = len(project) + len(own_file) + 2
        if (room := window - frame) < 1:
            raise ContextLengthError(
                f"An infill prompt needs more than {frame} tokens, but the window holds {window}. "
                "Raise --infill-window or --max-context."
            )
        before = len(prefix) + len(line) + sum(map(len, files))
        truncated = before + len(suffix) > room
        suffix = suffix[: max(room // 4, room - before)]
        room -= len(suffix)
        while files and before > room:
            before -= len(files.pop(0))
        # A cut that moved with every keystroke would change the prompt's start, and nothing could
        # be taken from the cache. So it moves in large steps.
        step = max(window // 8, 1)
        cut = -(-max(before - room, 0) // step) * step

        head = (*project, *(token for file in files for token in file), *own_file)
        line_start = len(head) + max(len(prefix) - cut, 0)
        tokens = (*head, *(prefix + line)[cut:], marks.suffix, *suffix, marks.middle)
        # Where later prompts branch off, and so where a recurrent model should save its state.
        return Encoded(tokens, tuple(sorted({len(head), line_start}))), truncated

    def _heading(self, token: int | None, name: str) -> _Tokens:
        return () if token is None else (token, *self._encode(f"{name}\n"))

    def _file(self, file: File) -> _Tokens:
        heading = self._heading(self.tokens.file, file.name)
        return (heading or self._encode("\n\n--- snippet ---\n\n")) + self._encode(file.text)

    def _encode(self, text: str, *, continues: bool = True) -> _Tokens:
        short = len(text) <= _LONGEST_REMEMBERED_TEXT
        return (self._remembered if short else self._encode_text)(text, continues)

    def _encode_text(self, text: str, continues: bool) -> _Tokens:
        # Qwen's infill tokens are not marked special, so the tokenizer would find them in any
        # text. It cannot in a text that is cut inside each spelling.
        cuts = [0, *(match.start() + 1 for match in self.tokens.spelling.finditer(text)), len(text)]
        tokens: list[int] = []
        for start, end in pairwise(cuts):
            piece = text[start:end]
            if continues or start:
                tokens += encode_continuation(self._tokenizer, piece, parse_special=False)
            else:
                tokens += self._tokenizer.encode(
                    piece, add_special_tokens=False, parse_special=False
                )
        return tuple(tokens)
