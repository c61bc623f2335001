"""OpenAI's and vLLM's formats for log-probabilities, built lazily as they are written."""

import codecs
from collections.abc import Iterator
from itertools import chain
from typing import Any

from instep_core.messages import Logprob
from instep_core.tokenization.tokenizer import Tokenizer
from instep_router.frontends.http.shared.pieces import LazyArray
from instep_router.types.events import Delta, Echo

_BATCH_TOKENS = 32


def chat_logprobs(tokenizer: Tokenizer, delta: Delta) -> dict[str, Any]:
    return {"content": scored_tokens(tokenizer, delta), "refusal": None}


def scored_tokens(tokenizer: Tokenizer, delta: Delta, *, with_ids: bool = False) -> LazyArray:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        raw = tokenizer.token_bytes(token)
        text = raw.decode(errors="backslashreplace")
        scored = {"token": text, "logprob": logprob, "bytes": list(raw)}
        return {"id": token, **scored} if with_ids else scored

    content = (
        entry(token, score.logprob) | {"top_logprobs": [entry(*alt) for alt in score.alternatives]}
        for token, score in zip(delta.tokens, delta.logprobs, strict=True)
    )
    return LazyArray(content, _BATCH_TOKENS)


def prompt_logprobs(tokenizer: Tokenizer, echo: Echo) -> LazyArray:
    """As vLLM gives them. A token that is not among the alternatives has no rank."""

    def by_id(token: int, score: Logprob) -> dict[str, Any]:
        ranked: dict[int, tuple[float, int | None]] = {token: (score.logprob, None)}
        ranked |= {id_: (p, rank) for rank, (id_, p) in enumerate(score.alternatives, 1)}
        return {
            str(id_): {
                "logprob": logprob,
                "rank": rank,
                "decoded_token": tokenizer.token_bytes(id_).decode(errors="replace"),
            }
            for id_, (logprob, rank) in ranked.items()
        }

    return LazyArray(chain([None], map(by_id, echo.tokens[1:], echo.logprobs)), _BATCH_TOKENS)


class CompletionLogprobs:
    """Formats one choice's log-probabilities for /v1/completions.

    Offsets run on from delta to delta, so write each before formatting the next.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._offset = 0

    def format(self, delta: Delta) -> dict[str, Any]:
        echo = delta.echo

        def tokens() -> Iterator[int]:
            return chain(echo.tokens if echo else (), delta.tokens)

        def scores() -> Iterator[Logprob | None]:
            # Nothing comes before the first token, so it has no score.
            return chain([None], echo.logprobs, delta.logprobs) if echo else iter(delta.logprobs)

        scored = zip(tokens(), scores(), strict=True)
        columns = {
            "tokens": map(self._spelling, tokens()),
            "token_logprobs": (score and score.logprob for score in scores()),
            "top_logprobs": (score and self._likeliest(token, score) for token, score in scored),
            "text_offset": self._offsets(delta),
        }
        return {name: LazyArray(column, _BATCH_TOKENS) for name, column in columns.items()}

    def _offsets(self, delta: Delta) -> Iterator[int]:
        if echo := delta.echo:
            for token in echo.tokens:
                # The tokenizer may have added a special token that the caller never wrote.
                shown = echo.text.startswith(self._spelling(token), self._offset)
                yield min(self._advance(token, shown=shown), len(echo.text))
            self._offset = len(echo.text)
        for token in delta.tokens:
            yield self._advance(token, shown=False)

    def _advance(self, token: int, *, shown: bool) -> int:
        """Returns where the token starts. A special token takes room only if it is `shown`."""
        start = self._offset
        if shown or token not in self._tokenizer.special_ids:
            self._offset += len(self._decoder.decode(self._tokenizer.token_bytes(token)))
        return start

    def _likeliest(self, token: int, score: Logprob) -> dict[str, float]:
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
