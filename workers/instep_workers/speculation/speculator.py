"""Speculative decoding: decides how many draft tokens each decoding sequence gets."""

import logging
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from instep_core.config import MAX_DRAFT_TOKENS
from instep_core.errors import DeviceFaultError, InstepError
from instep_workers.engine.plan import Span, StepPlan, scheduled_span
from instep_workers.engine.sequence import Sequence
from instep_workers.speculation.cost_model import Acceptance, CostCurve
from instep_workers.speculation.drafter import Drafter, DraftToken

_log = logging.getLogger(__name__)

# How many drafts an acceptance rate averages over.
_SEQUENCE_MEMORY = 32
_OVERALL_MEMORY = 256
_LARGE_BATCH = 8
# How fast the share of sequences that get a draft follows a round, and recovers without one.
_OFFER_SMOOTHING, _OFFER_RECOVERY = 0.25, 0.01


@dataclass(slots=True, eq=False)
class _Chain:
    """One sequence's draft tokens in this step."""

    sequence: Sequence
    acceptance: Acceptance
    start: int
    """The position of the first draft."""
    drafts: list[DraftToken] = field(default_factory=list)
    """All are verified by the step, but perhaps the last, which then only trains the cost model."""
    verified: int = 0
    probability: float = 1.0
    """The probability that every verified draft is accepted."""


@dataclass(slots=True)
class _Forecast:
    """What the step is expected to compute and to yield, with the drafts so far."""

    rows: int
    tokens: float
    drafts_left: int
    drafting_seconds: float = 0.0
    rounds: int = 0


@dataclass(slots=True)
class _Step:
    """A step that is planned and has not ended."""

    chains: list[_Chain]
    timed_rows: int
    """Zero for a step that says nothing about the cost of decoding."""
    began: float
    asked_drafter: bool


class Speculator:
    """Appends a drafter's tokens to a step, one round at a time.

    Without a fixed depth, it stops once the cost model expects a round to lose more than it gains.
    Drafts need the last step's tokens on the host. So if the runner `overlaps` steps, the time that
    the device would wait counts as a cost too, and steps that are not worth drafts overlap.
    """

    def __init__(
        self,
        drafter: Drafter,
        *,
        fixed_depth: int | None,
        drafts_per_step: int,
        overlaps: bool = False,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.drafter = drafter
        self._fixed_depth = fixed_depth
        self._drafts_per_step = drafts_per_step
        self._overlaps, self._clock = overlaps, clock
        self._step_cost, self._round_cost = CostCurve(), CostCurve()
        self._wait_cost = CostCurve()
        """From a step's end to the next one's plan, when that had to wait for it."""
        self._offered = 1.0
        """The share of sequences for which the drafter has lately had a draft."""
        self._overall = Acceptance(_OVERALL_MEMORY)
        self._acceptances: dict[str, Acceptance] = {}
        self._switched_off: set[str] = set()
        self._steps: deque[_Step] = deque()
        self._last_ended = 0.0
        self._asked_last_step: set[Sequence] = set()
        self._drafted_last_step: set[Sequence] = set()
        self.proposed = [0] * MAX_DRAFT_TOKENS
        self.accepted = [0] * MAX_DRAFT_TOKENS
        self.failures = 0

    def add_drafts(self, plan: StepPlan, running: Mapping[str, Sequence]) -> StepPlan:
        """Drafts use only spare room, so they never preempt or delay another sequence."""
        if not plan:
            return plan
        chains = [
            _Chain(sequence, self._acceptance_of(span.seq), span.end)
            for span in plan
            if _is_decoding(span, sequence := running[span.seq])
            and span.seq not in self._switched_off
        ]
        if self._overlaps and any(chain.sequence in self._asked_last_step for chain in chains):
            self._wait_cost.record(len(plan), self._clock() - self._last_ended)
        rows = sum(len(span.items) for span in plan)
        forecast = _Forecast(rows, rows, self._drafts_per_step)
        if not self._steps and (not self._overlaps or self._worth_waiting(chains, forecast)):
            growing = chains
            for _ in range(MAX_DRAFT_TOKENS if self._fixed_depth is None else self._fixed_depth):
                if not (growing := self._grow(growing, forecast)):
                    break
        # A step with part of a prompt has fewer logits than rows, and would bend the curve.
        timed_rows = forecast.rows if rows == len(plan) else 0
        self._steps.append(_Step(chains, timed_rows, self._clock(), bool(forecast.rounds)))
        drafted = {
            chain.sequence.job.id: scheduled_span(
                chain.sequence,
                range(chain.start - 1, chain.start + chain.verified),
                chain.start - 1,
            )
            for chain in chains
            if chain.verified
        }
        return tuple(drafted.get(span.seq, span) for span in plan)

    def wants_tokens(self, running: Mapping[str, Sequence]) -> bool:
        if self._steps[-1].asked_drafter:
            return True
        # As they will be once the running step has given each of them a token.
        chains = [
            _Chain(sequence, self._acceptance_of(job_id), 0)
            for job_id, sequence in running.items()
            if sequence.table.unscheduled <= 1
            and sequence.tokens_left + sequence.table.unscheduled > 2
            and job_id not in self._switched_off
        ]
        rows = len(running)
        return self._worth_waiting(chains, _Forecast(rows, rows, self._drafts_per_step))

    def finish_steps(self, in_flight: int) -> None:
        while len(self._steps) > in_flight:
            self._finish(self._steps.popleft())

    def forget(self, job_id: str) -> None:
        self._acceptances.pop(job_id, None)
        self._switched_off.discard(job_id)
        self.drafter.forget(job_id)

    def _finish(self, step: _Step) -> None:
        chains, now = step.chains, self._clock()
        if step.timed_rows:
            self._step_cost.record(step.timed_rows, now - max(step.began, self._last_ended))
        self._last_ended = now
        for chain in chains:
            self._learn(chain)
        if chains and not any(chain.drafts for chain in chains):
            self._overall.fade()
            self._round_cost.fade()
        if not step.asked_drafter:
            self._offered += _OFFER_RECOVERY * (1 - self._offered)
            self._wait_cost.fade()
        self._asked_last_step = {chain.sequence for chain in chains if step.asked_drafter}
        self._drafted_last_step = {chain.sequence for chain in chains if chain.drafts}
        self.drafter.finish_step()

    def _acceptance_of(self, job_id: str) -> Acceptance:
        if job_id not in self._acceptances:
            self._acceptances[job_id] = Acceptance(_SEQUENCE_MEMORY, self._overall)
        return self._acceptances[job_id]

    def _grow(self, chains: list[_Chain], forecast: _Forecast) -> list[_Chain]:
        """One round of drafts. Returns the chains that got longer."""
        chains = [chain for chain in chains if _has_room(chain.sequence)][: forecast.drafts_left]
        if self._fixed_depth is None:
            chains = self._worth_drafting(chains, forecast)
        if not chains:
            return []
        began = self._clock()
        drafts = self._propose([chain.sequence for chain in chains])
        seconds = self._clock() - began
        if not forecast.rounds:
            offered = sum(draft is not None for draft in drafts) / len(drafts)
            self._offered += _OFFER_SMOOTHING * (offered - self._offered)
        forecast.rounds += 1
        # After a pause a drafter may have a whole prompt to catch up on, which is no round's cost.
        # A large batch pauses it so often that catching up is most of what drafting costs.
        if len(chains) >= _LARGE_BATCH or all(
            chain.drafts or chain.sequence in self._drafted_last_step for chain in chains
        ):
            self._round_cost.record(len(chains), seconds)
        forecast.drafting_seconds += min(seconds, self._round_cost.estimate(len(chains))[0])

        price = self._prices(forecast)[1] if self._fixed_depth is None else 0.0
        grown = []
        for chain, draft in zip(chains, drafts, strict=True):
            if draft is None:
                continue
            chain.drafts.append(draft)
            probability = chain.probability * chain.acceptance.chance(draft.confidence)
            if probability >= price and _try_to_add(chain.sequence, draft.token):
                chain.probability, chain.verified = probability, chain.verified + 1
                forecast.rows += 1
                forecast.tokens += probability
                forecast.drafts_left -= 1
                grown.append(chain)
        return grown

    def _prices(self, forecast: _Forecast) -> tuple[float, float]:
        """What a second, and one more row, cost in tokens at the step's expected throughput."""
        seconds, row_seconds = self._step_cost.estimate(forecast.rows)
        if not seconds:
            # Nothing is drafted until a plain step has been timed.
            return 0.0, 1.0
        tokens_per_second = forecast.tokens / (seconds + forecast.drafting_seconds)
        return tokens_per_second, tokens_per_second * row_seconds

    def _worth_drafting(self, chains: list[_Chain], forecast: _Forecast) -> list[_Chain]:
        tokens_per_second, price = self._prices(forecast)
        surplus = {
            chain: chain.acceptance.expected_surplus(chain.probability, price) for chain in chains
        }
        profitable = [chain for chain in chains if surplus[chain] > 0]
        cost = tokens_per_second * self._round_cost.estimate(len(profitable))[0]
        return profitable if sum(surplus.values()) > cost else []

    def _worth_waiting(self, chains: list[_Chain], forecast: _Forecast) -> bool:
        """Whether drafts would gain more than the device loses while the host plans their step."""
        if self._fixed_depth is not None:
            return bool(chains and self._fixed_depth)
        tokens_per_second, price = self._prices(forecast)
        surplus = sum(chain.acceptance.expected_surplus(1.0, price) for chain in chains)
        seconds = self._wait_cost.estimate(forecast.rows)[0]
        seconds += self._round_cost.estimate(len(chains))[0]
        return self._offered * surplus > tokens_per_second * seconds

    def _propose(self, sequences: list[Sequence]) -> list[DraftToken | None]:
        try:
            return self.drafter.propose(sequences)
        except DeviceFaultError:
            raise
        except Exception:
            if len(sequences) > 1:
                return [self._propose([sequence])[0] for sequence in sequences]
            job_id, fields = sequences[0].job.id, {"request_id": sequences[0].job.request_id}
            _log.exception(
                "The drafter failed, and is switched off for job %r", job_id, extra=fields
            )
            self.drafter.forget(job_id)
            self._switched_off.add(job_id)
            self.failures += 1
            return [None]

    def _learn(self, chain: _Chain) -> None:
        if not chain.drafts:
            chain.acceptance.fade()
        for depth in range(chain.verified):
            self.proposed[depth] += 1
        outcome = chain.sequence.table.items[chain.start :]
        for depth, (draft, token) in enumerate(zip(chain.drafts, outcome, strict=False)):
            chain.acceptance.record(draft.confidence, hit=draft.token == token)
            if draft.token == token and depth < chain.verified:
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
            word, bit = divmod(token, 32)
            if allowed is not None and (word >= len(allowed) or not int(allowed[word]) >> bit & 1):
                return False
            # A limit that is met only after the draft must not fail a job that never gets there.
            constraint.allowed_after([*sequence.table.items[len(sequence.job.prompt) :], token])
        except InstepError:
            return False
    return sequence.table.schedule_draft(token)
