"""The blank lines that Gemma 3's processor writes around an image."""

from dataclasses import replace

from instep_core.tokenization.tokenizer import Tokenizer
from instep_router.types.request import Encoded

_MARGIN = 2
# Gemma's vocabulary has a token for each run of up to 31 newlines.
_LONGEST_RUN = 31


class Margins:
    """Adds two newlines before and after each image token of a tokenized prompt.

    transformers adds them to the text, so they make one token with the newlines beside them.
    """

    def __init__(self, tokenizer: Tokenizer, image_token: int) -> None:
        self._tokenizer, self._image_token = tokenizer, image_token
        runs = {count: self._newlines(count) for count in range(1, _LONGEST_RUN + 1)}
        self._lengths = {ids[0]: count for count, ids in runs.items() if len(ids) == 1}

    def add(self, chat: Encoded) -> Encoded:
        tokens: list[int] = []
        run: list[int] = []
        places, added = [], 0
        for token in (*chat.tokens, None):
            if token is not None and token in self._lengths:
                places.append(len(tokens) + len(run))
                run.append(token)
                continue
            margin = _MARGIN if token == self._image_token else 0
            if added + margin:
                run = self._newlines(added + margin + sum(self._lengths[each] for each in run))
            tokens += run
            places.append(len(tokens))
            if token is not None:
                tokens.append(token)
            run, added = [], margin
        ends = tuple(min(places[end], len(tokens)) for end in chat.message_ends)
        return replace(chat, tokens=tuple(tokens), message_ends=ends)

    def _newlines(self, count: int) -> list[int]:
        return list(self._tokenizer.encode("\n" * count, add_special_tokens=False))
