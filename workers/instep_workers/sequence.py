"""A job while a worker has it."""

from dataclasses import dataclass, field

from instep_core.messages import Job, Score
from instep_workers.cache.table import PositionTable


@dataclass(slots=True, eq=False)
class Sequence:
    job: Job
    table: PositionTable
    """The prompt, then the answer so far."""
    queued_at: float
    snapshot_lengths: list[int] = field(default_factory=list)
    """Where later requests are likely to branch off, in order."""
    cached_tokens: int = 0
    admitted_at: float | None = None
    prompt_scores: list[Score] = field(default_factory=list)
    announced: bool = False
    """Whether the router has had its first progress."""

    @property
    def tokens_left(self) -> int:
        return self.job.sampling.max_tokens - (len(self.table) - len(self.job.prompt))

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
