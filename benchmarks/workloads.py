"""What each server is asked to do, and how its speed is counted."""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pydoc_data.topics import topics

from benchmarks import tasks
from benchmarks.load import BenchmarkError, Client, Reply

Tokenize = Callable[[str], Awaitable[list[int]]]

# Two cuts of one text may happen to start with the same few tokens.
_CHANCE_OVERLAP = 8


@dataclass(frozen=True, slots=True, kw_only=True)
class Workload:
    """`streams` clients at once. Each turn sends the last prompt, its answer and new text."""

    name: str
    streams: int
    output_tokens: int
    new_tokens: int = 0
    turns: int = 1
    shared_tokens: int = 0
    counts_input: bool = False
    """Whether speed is prompt tokens a second, rather than generated ones."""
    questions: tuple[str, ...] = ()
    """Chat prompts that the streams share out, in place of cuts of text."""

    @property
    def text_tokens(self) -> int:
        return self.shared_tokens + self.streams * self.turns * self.new_tokens

    @property
    def context_tokens(self) -> int:
        if self.questions:
            # Prose and code take two characters a token at the least, on average.
            return max(map(len, self.questions)) // 2 + self.output_tokens
        return self.shared_tokens + self.turns * (self.new_tokens + self.output_tokens)

    @property
    def title(self) -> str:
        if self.questions:
            return (
                f"{self.name}: {len(self.questions)} requests, {self.streams} at a time, "
                f"up to {self.output_tokens} out"
            )
        lengths = f"{self.new_tokens:,} in, {self.output_tokens} out"
        if self.turns == 1:
            return f"{self.streams} stream{'s' if self.streams > 1 else ''}: {lengths}"
        return (
            f"{self.streams} conversations × {self.turns} turns of {lengths}, "
            f"sharing {self.shared_tokens:,} tokens"
        )


WARM_UP = Workload(name="warm-up", streams=2, new_tokens=48, output_tokens=16)
WORKLOADS = (
    Workload(name="single", streams=1, new_tokens=16, output_tokens=128),
    Workload(name="prefill", streams=1, new_tokens=2048, output_tokens=1, counts_input=True),
    Workload(name="streams", streams=16, new_tokens=128, output_tokens=128),
    Workload(
        name="conversations",
        streams=8,
        turns=4,
        new_tokens=32,
        output_tokens=32,
        shared_tokens=1000,
    ),
)
DRAFTING_WORKLOADS = (
    Workload(name="rewrite", streams=1, questions=tasks.REWRITES, output_tokens=256),
    Workload(name="chat", streams=1, questions=tasks.CHATS, output_tokens=128),
    Workload(name="misses", streams=1, questions=tasks.SURPRISES, output_tokens=32),
    Workload(name="crowd", streams=16, questions=tasks.CROWD, output_tokens=128),
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Measurement:
    tokens_per_second: float
    seconds: float
    median_first_event_seconds: float
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    tokens_per_step: float = 1.0
    """Of one answer, for each pass of the target model. Only accepted drafts raise it."""


def source_text() -> str:
    """English prose that every machine with Python has: the language's reference."""
    prose = " ".join(topics[name] for name in sorted(topics))
    return " ".join(prose.split())[:60_000]


def cut_text(tokens: Sequence[int]) -> dict[str, Sequence[int]]:
    """Gives each workload its own stretch, the same whichever workloads are run."""
    stretches = {}
    start = 0
    for workload in (WARM_UP, *WORKLOADS, *DRAFTING_WORKLOADS):
        stretches[workload.name] = tokens[start : start + workload.text_tokens]
        start += workload.text_tokens
    if start > len(tokens):
        raise BenchmarkError(f"The text has {len(tokens)} tokens; the workloads need {start}.")
    return stretches


async def run_workload(
    workload: Workload, text: Sequence[int], client: Client, tokenize: Tokenize
) -> Measurement:
    shared, own = text[: workload.shared_tokens], text[workload.shared_tokens :]

    async def converse(stream: int) -> list[Reply]:
        prompt = list(shared)
        replies: list[Reply] = []
        for turn in range(workload.turns):
            if replies:
                # Like a chat client, send the answer back by way of its text.
                prompt += await tokenize(replies[-1].text)
            cut = (stream * workload.turns + turn) * workload.new_tokens
            prompt += own[cut : cut + workload.new_tokens]
            replies.append(await client.complete(prompt, workload.output_tokens))
        if replies[0].cached_tokens > workload.shared_tokens + _CHANCE_OVERLAP:
            raise BenchmarkError(
                f"In {workload.name!r} the server found {replies[0].cached_tokens} tokens of a "
                f"new prompt in its cache; at most {workload.shared_tokens} are shared."
            )
        return replies

    async def ask(stream: int) -> list[Reply]:
        questions = workload.questions[stream :: workload.streams]
        return [await client.chat(question, workload.output_tokens) for question in questions]

    start = time.perf_counter()
    run_stream = ask if workload.questions else converse
    conversations = await asyncio.gather(*map(run_stream, range(workload.streams)))
    seconds = time.perf_counter() - start

    replies = [reply for conversation in conversations for reply in conversation]
    prompt_tokens = sum(reply.prompt_tokens for reply in replies)
    completion_tokens = sum(reply.completion_tokens for reply in replies)
    steps = sum(max(1, reply.completion_tokens - reply.accepted_drafts) for reply in replies)
    return Measurement(
        tokens_per_second=(prompt_tokens if workload.counts_input else completion_tokens) / seconds,
        seconds=seconds,
        median_first_event_seconds=statistics.median(r.first_event_seconds for r in replies),
        prompt_tokens=prompt_tokens,
        completion_tokens=completion_tokens,
        cached_tokens=sum(reply.cached_tokens for reply in replies),
        tokens_per_step=completion_tokens / steps,
    )
