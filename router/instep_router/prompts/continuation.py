"""Encodes text that goes on from other text."""

from instep_core.tokenization.tokenizer import Tokenizer


def encode_continuation(tokenizer: Tokenizer, text: str, *, parse_special: bool) -> list[int]:
    """Adds nothing: no special tokens, nor the space that SentencePiece puts before a text."""

    def encode(piece: str) -> list[int]:
        return tokenizer.encode(piece, add_special_tokens=False, parse_special=parse_special)

    if tokenizer.strips_first_space:
        lead, tokens = encode("\n"), encode(f"\n{text}")
        if tokens[: len(lead)] == lead:
            return tokens[len(lead) :]
    return encode(text)
