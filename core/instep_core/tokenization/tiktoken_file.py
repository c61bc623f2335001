"""Builds Kimi's tokenizer from its tiktoken file, without the code that is published beside it.

The file has a line for each token: its bytes in base64, and its rank, which is also its id.
"""

import base64
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

import tokenizers
from tokenizers import AddedToken

from instep_core.checkpoint.gguf.splitters import SPLITTERS
from instep_core.checkpoint.gguf.vocabulary import byte_level_pipeline

SPLITTER = SPLITTERS["kimi-k2"]
_KNOWN_CODE = "tokenization_kimi.TikTokenTokenizer"
_RESERVED_IDS = 256
_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")

# Byte-level BPE spells a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_SPELLINGS = dict(zip((b for b in range(256) if b not in _PRINTABLE), count(0x100), strict=False))


def load(ranks: bytes, settings: Mapping[str, Any]) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """The pipeline and its named tokens. `settings` is tokenizer_config.json."""
    # The file does not say how text is cut into words. Only the publisher's code does.
    if _KNOWN_CODE not in str(settings.get("auto_map")):
        raise ValueError(
            "tiktoken.model needs its publisher's code, which is never run; "
            f"expected auto_map to name Kimi's {_KNOWN_CODE}, or a tokenizer.json"
        )
    lines = (line.split() for line in ranks.splitlines() if line)
    vocabulary = {
        base64.b64decode(token, validate=True).decode("latin-1").translate(_SPELLINGS): int(rank)
        for token, rank in lines
    }
    if sorted(vocabulary.values()) != list(range(len(vocabulary))):
        raise ValueError("the ranks in tiktoken.model are not consecutive")
    pipeline = byte_level_pipeline(vocabulary, list(_merges(vocabulary)), SPLITTER)

    given = {role: settings[role] for role in _ROLES if settings.get(role)}
    named = {role: x if isinstance(x, str) else x["content"] for role, x in given.items()}
    listed, added = settings.get("added_tokens_decoder") or {}, []
    for i in range(len(vocabulary), len(vocabulary) + _RESERVED_IDS):
        entry = listed.get(str(i)) or {"content": f"<|reserved_token_{i}|>"}
        special = entry.get("special", True) or entry["content"] in named.values()
        added.append(AddedToken(entry["content"], special=special, normalized=False))
    pipeline.add_tokens(added)
    if pipeline.get_vocab_size() != len(vocabulary) + _RESERVED_IDS:
        raise ValueError("added_tokens_decoder repeats a token")
    return pipeline, named


def _merges(vocabulary: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    """tiktoken joins the neighbours that make the lowest-ranked token, however that is cut."""
    for token in sorted(vocabulary, key=vocabulary.__getitem__):
        for cut in range(1, len(token)):
            if token[:cut] in vocabulary and token[cut:] in vocabulary:
                yield token[:cut], token[cut:]
