"""The tokens with which a model was taught to fill gaps."""

import re
from dataclasses import dataclass

from instep_core.tokenization.tokenizer import Tokenizer

# By the role that a GGUF file's metadata gives each. Other files give only the spelling.
_SPELLINGS = {
    "fim_pre": "<|fim_prefix|> <fim_prefix> <fim-prefix> <｜fim▁begin｜> ▁<PRE> <PRE> "
    "<|code_prefix|> <|prefix|> <|fim_pre|>",
    "fim_suf": "<|fim_suffix|> <fim_suffix> <fim-suffix> <｜fim▁hole｜> ▁<SUF> <SUF> "
    "<|code_suffix|> <|suffix|> <|fim_suf|>",
    "fim_mid": "<|fim_middle|> <fim_middle> <fim-middle> <｜fim▁end｜> ▁<MID> <MID> "
    "<|code_middle|> <|middle|> <|fim_mid|>",
    "fim_pad": "<|fim_pad|> <fim_pad> <fim-pad>",
    "fim_rep": "<|repo_name|> <|fim_repo|> <fim-repo> <reponame> <REPO>",
    "fim_sep": "<|file_sep|>",
    "eot": "▁<EOT> <EOT> <|endoftext|>",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class InfillTokens:
    prefix: int
    suffix: int
    middle: int
    repository: int | None
    file: int | None
    endings: frozenset[int]
    """None of these belongs in a gap, so each ends the answer."""
    spelling: re.Pattern[str]
    """Matches any of them in a text."""


def find_infill_tokens(tokenizer: Tokenizer) -> InfillTokens | None:
    vocabulary = {tokenizer.token_bytes(token): token for token in range(tokenizer.size)}

    def token_of(spelling: str) -> int | None:
        spaced = spelling.replace("▁", " ")  # As SentencePiece's ordinary tokens are spelt.
        return vocabulary.get(spelling.encode(), vocabulary.get(spaced.encode()))

    ids: dict[str, int] = {}
    found = []
    for role, spellings in _SPELLINGS.items():
        for spelling in (tokenizer.named_tokens.get(f"{role}_token"), *spellings.split()):
            if spelling and (token := token_of(spelling)) is not None:
                ids[role] = token
                found.append(spelling)
                break
    if not {"fim_pre", "fim_suf", "fim_mid"} <= ids.keys():
        return None
    return InfillTokens(
        prefix=ids["fim_pre"],
        suffix=ids["fim_suf"],
        middle=ids["fim_mid"],
        repository=ids.get("fim_rep"),
        file=ids.get("fim_sep"),
        endings=frozenset(ids.values()),
        spelling=re.compile("|".join(map(re.escape, found))),
    )
