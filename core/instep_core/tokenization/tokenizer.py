"""Text to token ids and back."""

import hashlib
import json
import re
import secrets
import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import tokenizers

from instep_core.checkpoint.gguf import vocabulary
from instep_core.checkpoint.model_files import ModelFiles
from instep_core.checkpoint.model_folder import one_line, text_config
from instep_core.errors import ConfigError, InvalidRequestError
from instep_core.tokenization.long_text import LONG_TEXT, encode_long, encode_long_with_starts
from instep_core.tokenization.tokenizer_files import PipelineSummary, read_pipeline

TextSpan = tuple[int, int]  # of characters: start, and one past the end

_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_TAG = re.compile(r"<\S+>|\[\S+\]")
_HARMONY_ENDINGS = ("<|return|>", "<|call|>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells visible Latin-1 bytes as themselves and the rest from U+0100 on."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = sorted(set(range(256)).difference(visible))
    return {chr(byte): byte for byte in visible} | {
        chr(0x100 + rank): byte for rank, byte in enumerate(hidden)
    }


_BYTE_OF = _byte_level_alphabet()


@dataclass(frozen=True, slots=True)
class LiteralPipeline:
    """Reads special spellings as text. A special token is written by its secret alias instead.

    One pass over the whole text then applies prefix spaces and stripping exactly as usual.
    """

    pipeline: tokenizers.Tokenizer
    alias_of: Mapping[str, str]
    real_ids: Mapping[int, int]


class Tokenizer:
    """A model's tokenizer. Safe to share among threads; encoding releases the GIL."""

    def __init__(
        self,
        pipeline: tokenizers.Tokenizer,
        named_tokens: Mapping[str, str],
        end_token_ids: Iterable[int] = (),
        summary: PipelineSummary | None = None,
    ) -> None:
        pipeline.no_truncation()
        pipeline.no_padding()
        self._pipeline = pipeline
        self._pipeline_hash = summary.sha256 if summary else None
        self._added = pipeline.get_added_tokens_decoder()
        self._literal: dict[frozenset[str], LiteralPipeline] = {}
        self._spellings: dict[int, bytes] = {}
        self._literal_lock = threading.Lock()

        self.size: int = summary.size if summary else max(pipeline.get_vocab().values()) + 1
        self.named_tokens = dict(named_tokens)  # such as {"bos_token": "<s>"}
        self.special_tokens: dict[str, int] = {
            token.content: token_id for token_id, token in self._added.items() if token.special
        }
        self.special_ids = frozenset(self.special_tokens.values())
        eos = self.special_tokens.get(named_tokens.get("eos_token", ""))
        self.end_token_ids = frozenset(end_token_ids).union(() if eos is None else (eos,))

        steps = {step["type"]: step for step in _steps_of(pipeline.decoder)}
        self._byte_level = "ByteLevel" in steps
        self._byte_fallback = "ByteFallback" in steps
        self._continuation: str | None = steps.get("WordPiece", {}).get("prefix")
        # SentencePiece puts a space before a text, and takes it off again when decoding.
        self.strips_first_space: bool = (
            self._continuation is not None
            or steps.get("Strip", {}).get("start", 0) > 0
            or steps.get("Metaspace", {}).get("prepend_scheme", "never") != "never"
        )

    @cached_property
    def digest(self) -> str:
        """A SHA-256 of all that decides ids and text. It depends on no path or process."""
        names = json.dumps([sorted(self.named_tokens.items()), sorted(self.end_token_ids)])
        saved = self._pipeline_hash or hashlib.sha256(self._pipeline.to_str().encode()).hexdigest()
        return hashlib.sha256((names + saved).encode()).hexdigest()

    def markers(self, template: str = "") -> dict[str, int]:
        """The special tokens, and the other added tokens that give a prompt its structure.

        Files differ in which they call special, so these are known by a bar, as in `<|"|>`, or as
        tags that `template` writes. Gemma's `<table>` is neither.
        """
        return self.special_tokens | {
            token.content: token_id
            for token_id, token in self._added.items()
            if _TAG.fullmatch(token.content) and ("|" in token.content or token.content in template)
        }

    def encode(
        self, text: str, *, add_special_tokens: bool = True, parse_special: bool = True
    ) -> list[int]:
        """With `parse_special` off, the spelling of a special token is ordinary text."""
        pipeline = self._pipeline if parse_special else self._literal_pipeline(None).pipeline
        _check_unicode(text)
        if len(text) > LONG_TEXT:
            return encode_long(pipeline, text, add_special_tokens)
        return _encode(pipeline, text, add_special_tokens).ids

    def encode_with_offsets(
        self,
        text: str,
        *,
        special_spans: Sequence[TextSpan] | None = None,
        markers: Mapping[str, int] | None = None,
    ) -> tuple[list[int], list[int]]:
        """The ids, with nothing added around them, and the character at which each starts.

        If `special_spans` is given, in order, only the spellings there are special tokens.
        `markers` says which tokens that holds for.
        """
        if special_spans is None:
            return _encode_with_starts(self._pipeline, text)

        literal = self._literal_pipeline(markers)
        pieces, done = [], 0
        moved_from, moved_by = [0], [0]
        for start, end in special_spans:
            alias = literal.alias_of[text[start:end]]
            pieces += [text[done:start], alias]
            moved_by.append(moved_by[-1] + len(alias) - (end - start))
            moved_from.append(end + moved_by[-1])
            done = end
        ids, starts = _encode_with_starts(literal.pipeline, "".join([*pieces, text[done:]]))
        return (
            [literal.real_ids.get(token, token) for token in ids],
            [at - moved_by[bisect_right(moved_from, at) - 1] for at in starts],
        )

    def prepare_literal(self, markers: Mapping[str, int] | None = None) -> LiteralPipeline:
        """Builds now what reading these markers as text needs, which holds the GIL meanwhile."""
        return self._literal_pipeline(markers)

    def decode(self, ids: Iterable[int], *, skip_special: bool = True) -> str:
        """Bytes that are not UTF-8 become U+FFFD."""
        skipped = self.special_ids if skip_special else frozenset()
        data = b"".join(self.token_bytes(token) for token in ids if token not in skipped)
        if self.strips_first_space:
            data = data.removeprefix(b" ")
        return data.decode(errors="replace")

    def token_bytes(self, token: int) -> bytes:
        """What the token stands for in the middle of a text; nothing if it has no spelling."""
        if known := self._spellings.get(token):
            return known
        if spelling := self._spell(token):
            self._spellings[token] = spelling
        return spelling

    def _spell(self, token: int) -> bytes:
        piece: str | None = self._pipeline.id_to_token(token) if 0 <= token < self.size else None
        if piece is None:
            return b""
        if token in self._added:
            piece = self._added[token].content
            if self._byte_level or token in self.special_ids:
                return piece.encode()
        if self._byte_level:
            if all(character in _BYTE_OF for character in piece):
                return bytes(_BYTE_OF[character] for character in piece)
            return piece.encode()
        if self._byte_fallback and (byte := _BYTE_PIECE.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        if mark := self._continuation:
            return (piece.removeprefix(mark) if piece.startswith(mark) else f" {piece}").encode()
        return piece.replace("▁", " ").encode()

    def _literal_pipeline(self, markers: Mapping[str, int] | None) -> LiteralPipeline:
        # A second pipeline, since `encode_special_tokens` cannot be set for one call.
        markers = markers or self.markers()
        key = frozenset(markers)
        with self._literal_lock:
            if key not in self._literal:
                self._literal[key] = self._build_literal_pipeline(markers)
            return self._literal[key]

    def _build_literal_pipeline(self, markers: Mapping[str, int]) -> LiteralPipeline:
        pipeline = tokenizers.Tokenizer(_model_without(markers, self._pipeline.model))
        for stage in ("normalizer", "pre_tokenizer", "post_processor"):
            if (step := getattr(self._pipeline, stage)) is not None:
                setattr(pipeline, stage, step)
        added = [token for _, token in sorted(self._pipeline.get_added_tokens_decoder().items())]
        for token in added:
            token.special |= token.content in markers
        pipeline.add_tokens(added)
        pipeline.encode_special_tokens = True
        secret = secrets.token_hex(16)
        aliases = {
            token_id: tokenizers.AddedToken(
                f"\0{secret}{token_id}\0",
                lstrip=self._added[token_id].lstrip,
                rstrip=self._added[token_id].rstrip,
                normalized=False,
            )
            for token_id in markers.values()
        }
        pipeline.add_tokens(list(aliases.values()))
        ids = {token.content: i for i, token in pipeline.get_added_tokens_decoder().items()}
        return LiteralPipeline(
            pipeline,
            alias_of={text: aliases[real].content for text, real in markers.items()},
            real_ids={ids[alias.content]: real for real, alias in aliases.items()},
        )


def _model_without(markers: Mapping[str, int], model: Any) -> Any:
    """A model whose merges build no marker. Nearly always that is `model` itself, with no copy.

    Merges derived from a SentencePiece vocabulary can build "<s>" out of "<s" and ">".
    """
    halves = ((text[:cut], text[cut:]) for text in markers for cut in range(1, len(text)))
    if not isinstance(model, tokenizers.models.BPE) or all(
        model.token_to_id(left) is None or model.token_to_id(right) is None
        for left, right in halves
    ):
        return model
    saved = json.loads(tokenizers.Tokenizer(model).to_str())
    merges = saved["model"]["merges"]
    saved["model"]["merges"] = [pair for pair in merges if "".join(pair) not in markers]
    return tokenizers.Tokenizer.from_str(json.dumps(saved)).model


def load_tokenizer(files: ModelFiles) -> Tokenizer:
    in_config = f"config.json of {files.name!r}"
    listed = _end_token_ids(files.generation_config, f"generation_{in_config}")
    others = _end_token_ids(files.config, in_config)
    listed = listed or others or _end_token_ids(text_config(files.config), in_config)
    try:
        if files.gguf:
            return Tokenizer(*vocabulary.read_pipeline(files.gguf), [*listed, *others])
        pipeline, named_tokens, summary = read_pipeline(files)
        # transformers stops only at the listed ones. An id that a class's default left in
        # config.json may be an ordinary word, so only a special token is taken from there.
        added = pipeline.get_added_tokens_decoder()
        listed += [token for token in others if token in added and added[token].special]
        if files.config.get("model_type") == "gpt_oss":
            # Its first release, and models tuned from that, do not list the end of a tool call.
            listed += [i for i, token in added.items() if token.content in _HARMONY_ENDINGS]
        return Tokenizer(pipeline, named_tokens, listed, summary)
    except ConfigError:
        raise
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise ConfigError(
            f"The tokenizer of {files.name!r} cannot be loaded: {one_line(error)}. "
            f"Fetch {'it' if files.gguf else 'its tokenizer.json and tokenizer_config.json'} again."
        ) from error


def _end_token_ids(config: Mapping[str, object], source: str) -> list[int]:
    value = config.get("eos_token_id")
    if value is None:
        return []
    ids: list[Any] = value if isinstance(value, list) else [value]
    if not all(type(token) is int for token in ids):
        raise ConfigError(
            f"eos_token_id in {source} is {value!r}; expected a token id or a list of them."
        )
    return [token for token in ids if token >= 0]


def _steps_of(decoder: Any) -> Iterator[dict[str, Any]]:
    """The settings of each step in a pipeline's decoder, which may be a sequence or absent."""
    pending = [] if decoder is None else [json.loads(decoder.__getstate__())]
    while pending:
        step = pending.pop()
        pending += step.get("decoders", [])
        yield step


def _encode_with_starts(pipeline: tokenizers.Tokenizer, text: str) -> tuple[list[int], list[int]]:
    _check_unicode(text)
    if len(text) > LONG_TEXT:
        return encode_long_with_starts(pipeline, text)
    encoding = _encode(pipeline, text, False)
    return encoding.ids, [start for start, _ in encoding.offsets]


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(
            f"The text holds half of a surrogate pair, U+{ord(text[error.start]):04X}; "
            "expected whole Unicode characters."
        ) from None


def _encode(
    pipeline: tokenizers.Tokenizer, text: str, add_special_tokens: bool
) -> tokenizers.Encoding:
    # Unlike `encode`, the batch call lets other threads run.
    encodings: list[tokenizers.Encoding] = pipeline.encode_batch(
        [text], add_special_tokens=add_special_tokens
    )
    return encodings[0]
