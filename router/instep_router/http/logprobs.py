"""OpenAI's two layouts for log-probabilities."""

import codecs
from typing import Any

from instep_core.messages import Score
from instep_core.tokenizer import Tokenizer
from instep_router.events import Delta


def chat_logprobs(tokenizer: Tokenizer, delta: Delta) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        raw = tokenizer.token_bytes(token)
        text = raw.decode(errors="backslashreplace")
        return {"token": text, "logprob": logprob, "bytes": list(raw)}

    content = [
        entry(token, score.logprob) | {"top_logprobs": [entry(*alt) for alt in score.alternatives]}
        for token, score in zip(delta.tokens, delta.scores, strict=True)
    ]
    return {"content": content, "refusal": None}


class CompletionLogprobs:
    """Serves one choice, whose offsets into the text run on from delta to delta."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._offset = 0

    def format(self, delta: Delta) -> dict[str, Any]:
        scored: list[tuple[int, Score | None]] = []
        offsets: list[int] = []
        if echo := delta.echo:
            # Nothing comes before the first token, so it has no score.
            scored += zip(echo.tokens, (None, *echo.scores), strict=True)
            for token in echo.tokens:
                # The tokenizer may have added a special token that the caller never wrote.
                shown = echo.text.startswith(self._spelling(token), self._offset)
                offsets.append(min(self._advance(token, shown=shown), len(echo.text)))
            self._offset = len(echo.text)
        scored += zip(delta.tokens, delta.scores, strict=True)
        offsets += (self._advance(token, shown=False) for token in delta.tokens)
        return {
            "tokens": [self._spelling(token) for token, _ in scored],
            "token_logprobs": [score and score.logprob for _, score in scored],
            "top_logprobs": [score and self._likeliest(token, score) for token, score in scored],
            "text_offset": offsets,
        }

    def _advance(self, token: int, *, shown: bool) -> int:
        """Returns where the token starts. A special token takes room only if it is `shown`."""
        start = self._offset
        if shown or token not in self._tokenizer.special_ids:
            self._offset += len(self._decoder.decode(self._tokenizer.token_bytes(token)))
        return start

    def _likeliest(self, token: int, score: Score) -> dict[str, float]:
        likeliest: dict[str, float] = {}
        for candidate, logprob in (*score.alternatives, (token, score.logprob)):
            likeliest.setdefault(self._spelling(candidate), logprob)
        return likeliest

    def _spelling(self, token: int) -> str:
        raw = self._tokenizer.token_bytes(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            # Parts of characters must stay distinct, because they are keys in `top_logprobs`.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
