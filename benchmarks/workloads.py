"""What each server is asked to do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pydoc_data.topics import topics

from benchmarks import tasks
from instep._bench.errors import BenchmarkError

_SAMPLED = {"temperature": 0.8, "top_p": 0.95, "seed": 1}
_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "story": {"type": "string"},
    },
    "required": ["name", "age", "story"],
    "additionalProperties": False,
}
# Longer than any answer that is asked for, so that the schema never ends one early.
_PEOPLE = {"type": "array", "items": _PERSON, "minItems": 20}
_SCHEMA = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "people", "schema": _PEOPLE}}
}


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
    intruder_tokens: int = 0
    """A prompt that arrives while the streams run."""
    options: Mapping[str, object] = field(default_factory=dict)
    """Fields of a request, whose cost is measured against greedy answers."""

    @property
    def text_tokens(self) -> int:
        return (
            self.shared_tokens + self.streams * self.turns * self.new_tokens + self.intruder_tokens
        )

    @property
    def context_tokens(self) -> int:
        if self.questions:
            # Prose and code take two characters a token at the least, on average.
            return max(map(len, self.questions)) // 2 + self.output_tokens
        own = self.shared_tokens + self.turns * (self.new_tokens + self.output_tokens)
        return max(own, self.intruder_tokens + 1)

    @property
    def title(self) -> str:
        if self.options:
            return f"{self.name}: {self.streams} at a time, {self.output_tokens} out"
        if self.questions:
            return (
                f"{self.name}: {len(self.questions)} requests, {self.streams} at a time, "
                f"up to {self.output_tokens} out"
            )
        lengths = f"{self.new_tokens:,} in, {self.output_tokens} out"
        if self.intruder_tokens:
            lengths += f", while a prompt of {self.intruder_tokens:,} arrives"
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
_CAST = ("Make up twenty people, as a JSON list with each one's name, age and story.",)
COST_WORKLOADS = (
    Workload(name="gap", streams=4, new_tokens=16, output_tokens=192, intruder_tokens=4000),
    Workload(name="sampling", streams=1, questions=_CAST, output_tokens=48, options=_SAMPLED),
    Workload(name="sampling-16", streams=16, questions=_CAST, output_tokens=24, options=_SAMPLED),
    Workload(name="schema", streams=1, questions=_CAST, output_tokens=48, options=_SCHEMA),
    Workload(name="schema-16", streams=16, questions=_CAST, output_tokens=24, options=_SCHEMA),
)
GROWTH_WORKLOADS = (
    Workload(name="context-800", streams=1, new_tokens=800, output_tokens=64),
    Workload(name="context-8000", streams=1, new_tokens=8000, output_tokens=64),
    Workload(name="streams-16", streams=16, new_tokens=16, output_tokens=32),
    Workload(name="streams-160", streams=160, new_tokens=16, output_tokens=32),
)
ALL_WORKLOADS = (*WORKLOADS, *DRAFTING_WORKLOADS, *COST_WORKLOADS, *GROWTH_WORKLOADS)


def source_text(characters: int = 130_000) -> str:
    """English prose that every machine with Python has: the language's reference."""
    prose = " ".join(topics[name] for name in sorted(topics))
    return " ".join(prose.split())[:characters]


def cut_text(tokens: Sequence[int]) -> dict[str, Sequence[int]]:
    """Gives each workload its own stretch, the same whichever workloads are run."""
    stretches = {}
    start = 0
    for workload in (WARM_UP, *ALL_WORKLOADS):
        stretches[workload.name] = tokens[start : start + workload.text_tokens]
        start += workload.text_tokens
    if start > len(tokens):
        raise BenchmarkError(f"The text has {len(tokens)} tokens; the workloads need {start}.")
    return stretches
