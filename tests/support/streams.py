"""Streams that are read in the background while a test does something to their server."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.e2e.api import at_once, complete, join, random_prompt, stream
from tests.support.server import eventually

ENDLESS = 16_000


def request(index):
    """Every other one has penalties, which a new worker must work out again."""
    options = {"seed": index} | ({"frequency_penalty": 0.5} if index % 2 else {})
    return random_prompt(index, 8 + 3 * index), options


def undisturbed(server, count, tokens):
    def answer(index):
        prompt, options = request(index)
        return complete(server, prompt, tokens, **options)

    return at_once(answer, range(count))


def scored_tokens(chunks):
    """The tokens and log-probabilities of a stream that has not ended."""
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    tokens = tuple(token for choice in choices for token in choice["token_ids"])
    return tokens, tuple(v for choice in choices for v in choice["logprobs"]["token_logprobs"])


class Streams:
    def __init__(self, server, count, tokens, pool):
        self._server = server
        self._chunks = [[] for _ in range(count)]
        self._enough = threading.Event()
        self._readers = [pool.submit(self._read, index, tokens) for index in range(count)]

    def _read(self, index, tokens):
        prompt, options = request(index)
        with contextlib.closing(stream(self._server, prompt, tokens, **options)) as chunks:
            for chunk in chunks:
                self._chunks[index].append(chunk)
                if self._enough.is_set():
                    return

    def advance(self, chunks=1):
        """Waits until every stream has gained as many chunks."""
        goals = [len(seen) + chunks for seen in self._chunks]

        def reached():
            for reader in self._readers:
                if reader.done():
                    reader.result()
            return all(len(seen) >= goal for seen, goal in zip(self._chunks, goals, strict=True))

        eventually(reached, 240)

    def answers(self):
        for reader in self._readers:
            reader.result()
        return [join(chunks) for chunks in self._chunks]

    def hang_up(self):
        self._enough.set()

    def assert_undisturbed_so_far(self):
        """Ends the streams, which must all be flowing, and computes their tokens afresh."""
        self.advance(3)
        self.hang_up()
        seen = []
        for reader, chunks in zip(self._readers, self._chunks, strict=True):
            reader.result()
            seen.append(scored_tokens(chunks))
        references = undisturbed(self._server, len(seen), max(len(tokens) for tokens, _ in seen))
        for (tokens, scores), reference in zip(seen, references, strict=True):
            assert tokens == reference.tokens[: len(tokens)]
            assert scores == reference.logprobs[: len(tokens)]


@contextlib.contextmanager
def flowing(server, count, tokens=ENDLESS):
    """Yields once every stream has its first token."""
    with ThreadPoolExecutor(count) as pool:
        streams = Streams(server, count, tokens, pool)
        try:
            streams.advance()
            yield streams
        finally:
            streams.hang_up()
