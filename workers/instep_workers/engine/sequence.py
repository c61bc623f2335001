"""The engine's state for one job."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from instep_core.logprobs import PackedLogprobs
from instep_core.messages import Job
from instep_kernels.batch import NO_SLOT
from instep_workers.kv_cache.table import PositionTable

Mask = NDArray[np.int32]
"""A bit for each token id, lowest first, set if that token may come next."""


class Constraint(Protocol):
    """The tokens that an answer may go on with. It may be asked about any prefix, in any order."""

    def allowed_after(self, answer: list[int]) -> Mask | None:
        """None allows every token. Raises InstepError to fail the job."""


@dataclass(slots=True, eq=False)
class Sequence:
    """A job inside the engine: its tokens so far, its storage and its place in the queue."""

    job: Job
    table: PositionTable
    """The prompt, then the answer so far."""
    max_length: int
    queued_at: float
    constraint: Constraint | None = None
    order: tuple[float, int] = (0.0, 0)
    """Arrival time moved by priority, then a serial number. The lowest is scheduled first."""
    last_plan: int = 0
    """The number of the last step that it shared with another tenant."""
    computed_before: int = 0
    """How many items it had computed when it was last preempted for another tenant."""
    snapshot_lengths: list[int] = field(default_factory=list)
    """Where later requests are likely to branch off, in order."""
    cached_tokens: int = 0
    admitted_at: float | None = None
    prompt_scores: PackedLogprobs = field(default_factory=PackedLogprobs)
    started: bool = False
    """Whether its first progress has been reported."""
    lookup_due: bool = False
    """Whether the tiers or a peer are to be asked for its pages before it is admitted."""
    loading: bool = False
    """Whether it waits for them."""
    loaded: bool = False
    """Whether it ever has."""
    adapter_slot: int = NO_SLOT
    """Where the model has the job's adapter. The adapter store sets it, once."""
    final_length: int = field(init=False)

    def __post_init__(self) -> None:
        self.final_length = min(
            len(self.job.prompt) + self.job.sampling.max_tokens, self.max_length
        )

    @property
    def held_back(self) -> bool:
        """Whether it cannot be admitted yet, as it waits for pages or for its adapter."""
        return self.loading or (self.adapter_slot == NO_SLOT and bool(self.job.adapter))

    @property
    def is_decoding(self) -> bool:
        """Whether only the last generated token is unscheduled, and another must be sampled."""
        table = self.table
        return len(self.job.prompt) < table.scheduled + 1 == len(table.items) < self.final_length

    @property
    def tokens_left(self) -> int:
        """How many more tokens it may gain, beyond those in the table."""
        return self.final_length - len(self.table.items)

    @property
    def penalised(self) -> bool:
        options = self.job.sampling
        return bool(
            options.repetition_penalty != 1 or options.presence_penalty or options.frequency_penalty
        )

    @property
    def unscored(self) -> range:
        """The positions whose logits are still needed to score the prompt's next token."""
        if not self.job.sampling.score_prompt:
            return range(0)
        return range(len(self.prompt_scores), len(self.job.prompt) - 1)

    @property
    def reusable(self) -> int:
        """How many items may come from the cache: those before the first whose logits we need."""
        return self.unscored.start if self.unscored else len(self.table) - 1
