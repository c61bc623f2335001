"""A job while a worker has it."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from instep_core.logprobs import PackedLogprobs
from instep_core.messages import Job
from instep_workers.kv_cache.table import PositionTable


class Constraint(Protocol):
    """Limits what an answer may be. It is asked about any prefix, in any order."""

    def allowed_after(self, answer: list[int]) -> NDArray[np.int32]:
        """A bit for each token id, lowest first, set if that token may come next.

        Raises InstepError to fail the job.
        """


@dataclass(slots=True, eq=False)
class Sequence:
    job: Job
    table: PositionTable
    """The prompt, then the answer so far."""
    max_length: int
    queued_at: float
    constraint: Constraint | None = None
    turn: tuple[float, int] = (0.0, 0)
    """The scheduler serves the lowest first."""
    snapshot_lengths: list[int] = field(default_factory=list)
    """Where later requests are likely to branch off, in order."""
    cached_tokens: int = 0
    admitted_at: float | None = None
    prompt_scores: PackedLogprobs = field(default_factory=PackedLogprobs)
    announced: bool = False
    """Whether the router has had its first progress."""
    final_length: int = field(init=False)

    def __post_init__(self) -> None:
        self.final_length = min(
            len(self.job.prompt) + self.job.sampling.max_tokens, self.max_length
        )

    @property
    def is_decoding(self) -> bool:
        """Whether all is scheduled but the answer's last token, which another is to follow."""
        length = len(self.table.items)
        return len(self.job.prompt) <= self.table.scheduled == length - 1 < self.final_length - 1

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
