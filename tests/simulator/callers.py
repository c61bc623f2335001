"""A seed's requests, and callers who read them quickly, slowly or not to the end."""

import asyncio
import contextlib
from dataclasses import dataclass, field, replace

from instep_core.errors import InstepError, RetryableError
from instep_core.messages import ImageSpan
from instep_router.access.request_context import Caller, RequestContext, serving
from instep_router.requests.generation import Generation
from instep_router.types.output_spec import Structure
from instep_router.types.request import Encoded, Request, RequestOptions
from tests.simulator.model import END_TOKEN, IMAGE_TOKEN, POISON_TOKEN

_LONGEST_PROMPT = 120


@dataclass
class Answer:
    """One choice, as its caller saw it."""

    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    text: str = ""
    echoes: list = field(default_factory=list)
    finish: str | None = None

    def add(self, delta):
        assert self.finish is None, "A choice went on after its end."
        self.tokens += delta.tokens
        self.logprobs += (score.logprob for score in delta.logprobs)
        self.text += delta.text
        self.echoes += [delta.echo] if delta.echo else []
        self.finish = delta.finish

    def begins(self, whole):
        parts = ("tokens", "logprobs", "text", "echoes")
        pairs = ((getattr(self, part), getattr(whole, part)) for part in parts)
        return all(mine == theirs[: len(mine)] for mine, theirs in pairs)


@dataclass
class Call:
    request: Request
    router: object = None
    generation: Generation | None = None
    answers: list = field(default_factory=list)
    error: Exception | None = None
    refusals: int = 0
    cancelled: bool = False
    caller: Caller = field(default_factory=Caller)

    @property
    def poisonous(self):
        return POISON_TOKEN in self.request.prompts[0].tokens

    async def make(self, pick_router, pause=0.0, patience=None):
        """Tries until it is admitted. Waits for `pause` after each read."""
        while self.generation is None:
            self.router = pick_router()
            try:
                with serving(RequestContext(request_id="", caller=self.caller)):
                    self.generation = await self.router.generate(self.request)
            except RetryableError as error:
                self.refusals += 1
                await asyncio.sleep(error.retry_after)
        self.answers = [Answer() for _ in self.generation.choices]
        self.cancelled = True
        with self.generation, contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await self._read(pause)
            self.cancelled = False
        return self

    async def _read(self, pause):
        try:
            async for deltas in self.generation:
                for delta in deltas:
                    self.answers[delta.index].add(delta)
                if pause:
                    await asyncio.sleep(pause)
        except InstepError as error:
            self.error = error


def random_request(chance, stems, size):
    """Prompts branch off a few stems at any token, so that they share parts of pages."""
    stem = chance.choice(stems)
    tokens = list(stem[: chance.choice((len(stem), chance.randint(1, len(stem))))])
    tokens += (chance.randrange(END_TOKEN) for _ in range(chance.choice((0, 1, 20))))
    tokens = tokens[:_LONGEST_PROMPT]
    images = ()
    if len(tokens) > 40 and chance.random() < 0.2:
        tokens[26:38] = [IMAGE_TOKEN] * 12
        digest = bytes([chance.randrange(2)]) * 16
        images = (ImageSpan(start=26, length=12, width=1, height=1, pixels=b"rgb", digest=digest),)
    if chance.random() < 0.015:
        tokens.append(POISON_TOKEN)
    ends = sorted(chance.sample(range(1, len(tokens) + 1), min(len(tokens), chance.randrange(3))))
    options = RequestOptions(
        seed=chance.randrange(2**32),
        max_tokens=chance.choice(size.answer_tokens),
        sampling={
            "temperature": chance.choice((0, 1, 1)),
            "frequency_penalty": chance.choice((0, 0, 0.5)),
            "repetition_penalty": chance.choice((1, 1, 1, 1.2)),
        },
        n=chance.choice(size.choices),
        stop=chance.choice(((), (), ("cd", "bbab"))),
        logprobs=0,
        echo=not images and chance.random() < 0.1,
        cache_salt=chance.choice(("", "", "", "other")),
        priority=chance.choice((0, 0, 0, -1, 1)),
    )
    if chance.random() < 0.2:
        options = replace(options, structure=Structure("regex", "9", "regex"), stop=())
    return Request(prompts=(Encoded(tuple(tokens), tuple(ends), images),), options=options)
