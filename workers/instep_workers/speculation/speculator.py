"""Grows a chain of drafts on each decoding sequence, for as long as that pays."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from instep_core.config import MAX_DRAFT_TOKENS
from instep_core.errors import DeviceFaultError, InstepError
from instep_workers.engine.plan import Span, StepPlan, scheduled_span
from instep_workers.engine.sequence import Sequence
from instep_workers.speculation.cost_model import Acceptance, CostCurve
from instep_workers.speculation.drafter import Drafter, DraftToken

_log = logging.getLogger(__name__)

_SEQUENCE_MEMORY = 32
_OVERALL_MEMORY = 256
_CROWD = 8


@dataclass(slots=True, eq=False)
class _Chain:
    sequence: Sequence
    record: Acceptance
    start: int
    """The position of the first guess."""
    guesses: list[DraftToken] = field(default_factory=list)
    """All but the last are checked. The last may only be compared with the outcome."""
    checked: int = 0
    reached: float = 1.0
    """The chance that every checked guess holds."""


@dataclass(slots=True)
class _Outlook:
    """What the step is expected to compute and to yield, with the drafts so far."""

    rows: int
    tokens: float
    drafts_left: int
    drafting_seconds: float = 0.0


class Speculator:
    def __init__(
        self,
        drafter: Drafter,
        *,
        fixed_depth: int | None,
        drafts_per_step: int,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._drafter = drafter
        self._fixed_depth = fixed_depth
        self._drafts_per_step = drafts_per_step
        self._clock = clock
        self._step_cost, self._round_cost = CostCurve(), CostCurve()
        self._overall = Acceptance(_OVERALL_MEMORY)
        self._records: dict[str, Acceptance] = {}
        self._switched_off: set[str] = set()
        self._chains: list[_Chain] = []
        self._guessed_last_step: set[Sequence] = set()
        self._timed: tuple[int, float] | None = None
        self.proposed = [0] * MAX_DRAFT_TOKENS
        self.accepted = [0] * MAX_DRAFT_TOKENS
        self.failures = 0

    def add_drafts(self, plan: StepPlan, running: Mapping[str, Sequence]) -> StepPlan:
        """Drafts use only spare room, so they never preempt or delay another sequence."""
        self._chains = [
            _Chain(sequence, self._record_of(span.seq), span.end)
            for span in plan
            if _is_decoding(span, sequence := running[span.seq])
            and span.seq not in self._switched_off
        ]
        rows = sum(len(span.items) for span in plan)
        outlook = _Outlook(rows, rows, self._drafts_per_step)
        growing = self._chains
        for _ in range(MAX_DRAFT_TOKENS if self._fixed_depth is None else self._fixed_depth):
            if not (growing := self._grow(growing, outlook)):
                break
        # A step with part of a prompt has fewer logits than rows, and would bend the curve.
        self._timed = (outlook.rows, self._clock()) if rows == len(plan) > 0 else None
        drafted = {
            chain.sequence.job.id: scheduled_span(
                chain.sequence, range(chain.start - 1, chain.start + chain.checked)
            )
            for chain in self._chains
            if chain.checked
        }
        return tuple(drafted.get(span.seq, span) for span in plan)

    def finish_step(self) -> None:
        if self._timed:
            self._step_cost.record(self._timed[0], self._clock() - self._timed[1])
        for chain in self._chains:
            self._learn(chain)
        if self._chains and not any(chain.guesses for chain in self._chains):
            self._overall.fade()
            self._round_cost.fade()
        self._guessed_last_step = {chain.sequence for chain in self._chains if chain.guesses}
        self._drafter.finish_step()

    def forget(self, job_id: str) -> None:
        self._records.pop(job_id, None)
        self._switched_off.discard(job_id)
        self._drafter.forget(job_id)

    def _record_of(self, job_id: str) -> Acceptance:
        if job_id not in self._records:
            self._records[job_id] = Acceptance(_SEQUENCE_MEMORY, self._overall)
        return self._records[job_id]

    def _grow(self, chains: list[_Chain], outlook: _Outlook) -> list[_Chain]:
        """One round of guesses. Returns the chains that got longer."""
        chains = [chain for chain in chains if _has_room(chain.sequence)][: outlook.drafts_left]
        if self._fixed_depth is None:
            chains = self._worth_guessing(chains, outlook)
        if not chains:
            return []
        began = self._clock()
        guesses = self._guess([chain.sequence for chain in chains])
        seconds = self._clock() - began
        # After a pause a drafter may have a whole prompt to catch up on, which is no round's cost.
        # A crowd pauses it so often that catching up is most of what drafting costs.
        if len(chains) >= _CROWD or all(
            chain.guesses or chain.sequence in self._guessed_last_step for chain in chains
        ):
            self._round_cost.record(len(chains), seconds)
        outlook.drafting_seconds += min(seconds, self._round_cost.estimate(len(chains))[0])

        price = self._prices(outlook)[1] if self._fixed_depth is None else 0.0
        grown = []
        for chain, guess in zip(chains, guesses, strict=True):
            if guess is None:
                continue
            chain.guesses.append(guess)
            reached = chain.reached * chain.record.chance(guess.confidence)
            if reached >= price and _try_to_add(chain.sequence, guess.token):
                chain.reached, chain.checked = reached, chain.checked + 1
                outlook.rows += 1
                outlook.tokens += reached
                outlook.drafts_left -= 1
                grown.append(chain)
        return grown

    def _prices(self, outlook: _Outlook) -> tuple[float, float]:
        """What a second, and one more row, cost in tokens at the step's expected pace."""
        seconds, row_seconds = self._step_cost.estimate(outlook.rows)
        if not seconds:
            # Nothing is drafted until a plain step has been timed.
            return 0.0, 1.0
        pace = outlook.tokens / (seconds + outlook.drafting_seconds)
        return pace, pace * row_seconds

    def _worth_guessing(self, chains: list[_Chain], outlook: _Outlook) -> list[_Chain]:
        pace, price = self._prices(outlook)
        surplus = {chain: chain.record.expected_surplus(chain.reached, price) for chain in chains}
        hopeful = [chain for chain in chains if surplus[chain] > 0]
        cost = pace * self._round_cost.estimate(len(hopeful))[0]
        return hopeful if sum(surplus.values()) > cost else []

    def _guess(self, sequences: list[Sequence]) -> list[DraftToken | None]:
        try:
            return self._drafter.guess(sequences)
        except DeviceFaultError:
            raise
        except Exception:
            if len(sequences) > 1:
                return [self._guess([sequence])[0] for sequence in sequences]
            job_id, fields = sequences[0].job.id, {"request_id": sequences[0].job.request_id}
            _log.exception(
                "The drafter failed, and is switched off for job %r", job_id, extra=fields
            )
            self._drafter.forget(job_id)
            self._switched_off.add(job_id)
            self.failures += 1
            return [None]

    def _learn(self, chain: _Chain) -> None:
        if not chain.guesses:
            chain.record.fade()
        for depth in range(chain.checked):
            self.proposed[depth] += 1
        outcome = chain.sequence.table.items[chain.start :]
        for depth, (guess, token) in enumerate(zip(chain.guesses, outcome, strict=False)):
            chain.record.record(guess.confidence, hit=guess.token == token)
            if guess.token == token and depth < chain.checked:
                self.accepted[depth] += 1


def _is_decoding(span: Span, sequence: Sequence) -> bool:
    """Whether the span is only the answer's last token, so that all before it is computed."""
    return len(span.items) == 1 and len(sequence.job.prompt) < span.end == len(sequence.table)


def _has_room(sequence: Sequence) -> bool:
    """Whether the answer can go on past one more token."""
    last = sequence.table.items[-1]
    return sequence.tokens_left > 1 and last not in sequence.job.sampling.stop_token_ids


def _try_to_add(sequence: Sequence, token: int) -> bool:
    if constraint := sequence.constraint:
        try:
            allowed = constraint.allowed_after(sequence.table.items[len(sequence.job.prompt) :])
            if token // 32 >= len(allowed) or not int(allowed[token // 32]) >> token % 32 & 1:
                return False
            # A limit that is met only after the draft must not fail a job that never gets there.
            constraint.allowed_after([*sequence.table.items[len(sequence.job.prompt) :], token])
        except InstepError:
            return False
    return sequence.table.schedule_draft(token)
