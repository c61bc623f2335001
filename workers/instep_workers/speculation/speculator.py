"""Speculative decoding: decides how many draft tokens each decoding sequence gets, and whose."""

import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from instep_core.errors import InstepError
from instep_workers.engine.plan import Span, StepPlan, scheduled_span
from instep_workers.engine.sequence import Sequence
from instep_workers.speculation.cost_model import CostCurve
from instep_workers.speculation.drafter import Drafter
from instep_workers.speculation.proposer import Chain, Prices, Proposer

LONGEST_CHAIN = 48


@dataclass(slots=True)
class _Step:
    """A step that is planned and has not ended."""

    decoding: list[Sequence]
    plain_rows: int
    """Without drafts."""
    timed: bool
    """False for a step that says nothing about the cost of decoding."""
    chains: list[Chain] = field(default_factory=list)
    """All that a drafter was asked for. At most one of a sequence's is verified."""
    drafts: int = 0
    expected_drafts: float = 0.0
    """How many of them are expected to be accepted."""
    drafting_seconds: float = 0.0
    began: float = 0.0
    rows_left: dict[str, int] | None = None
    """For each tenant's drafts, where several share the step."""

    def has_room(self, sequence: Sequence) -> bool:
        """Whether its tenant has a row left, and its answer can go on past one more token."""
        if self.rows_left is not None and not self.rows_left[sequence.job.tenant.id]:
            return False
        last = sequence.table.items[-1]
        return sequence.tokens_left > 1 and last not in sequence.job.sampling.stop_token_ids


class Speculator:
    """Appends a drafter's tokens to a step, one round at a time.

    Without a fixed depth, it stops once the cost model expects a round to lose more than it gains.
    With a cheap drafter `beside` the main one, each sequence follows the likelier first draft.

    Drafts need the last step's tokens on the host. So if the runner `overlaps` steps, the time that
    the device would wait counts as a cost too, and steps that are not worth drafts overlap.
    """

    def __init__(
        self,
        drafter: Drafter,
        *,
        beside: Drafter | None = None,
        fixed_depth: int | None,
        drafts_per_step: int,
        overlaps: bool = False,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.drafter = drafter
        self._proposers = [Proposer(each, clock) for each in (beside, drafter) if each]
        self._fixed_depth = fixed_depth
        self._drafts_per_step = drafts_per_step
        self._overlaps, self._clock = overlaps, clock
        self._step_cost = CostCurve()
        self._wait_cost = CostCurve()
        """From a step's end to the next one's plan, when that had to wait for it."""
        self._steps: deque[_Step] = deque()
        self._last_ended = 0.0
        self._asked_last_step: set[str] = set()
        self.proposed = [0] * LONGEST_CHAIN
        self.accepted = [0] * LONGEST_CHAIN

    @property
    def failures(self) -> int:
        return sum(proposer.failures for proposer in self._proposers)

    def add_drafts(
        self, plan: StepPlan, running: Mapping[str, Sequence], shares: Mapping[str, int] | None
    ) -> StepPlan:
        """Drafts use only spare room, so they never preempt or delay another sequence."""
        if not plan:
            return plan
        decoding = [each for span in plan if _is_decoding(span, each := running[span.seq])]
        if self._overlaps and any(each.job.id in self._asked_last_step for each in decoding):
            self._wait_cost.record(len(plan), self._clock() - self._last_ended)
        rows = sum(len(span.items) for span in plan)
        # A step with part of a prompt has fewer logits than rows, and would bend the curve.
        step = _Step(decoding, rows, timed=rows == len(plan))
        step.rows_left = None if shares is None else dict(shares)
        if not self._steps and (not self._overlaps or self._worth_waiting(step)):
            self._draft(step)
        step.began = self._clock()
        self._steps.append(step)
        if not step.drafts:
            return plan
        drafted = {
            chain.sequence.job.id: scheduled_span(
                chain.sequence,
                range(chain.start - 1, chain.start + chain.verified),
                chain.start - 1,
            )
            for chain in step.chains
            if chain.verified
        }
        return tuple(drafted.get(span.seq, span) for span in plan)

    def wants_tokens(self, running: Mapping[str, Sequence]) -> bool:
        if self._steps[-1].chains:
            return True
        # As they will be once the running step has given each of them a token.
        decoding = [
            sequence
            for sequence in running.values()
            if sequence.table.unscheduled <= 1
            and sequence.tokens_left + sequence.table.unscheduled > 2
        ]
        return self._worth_waiting(_Step(decoding, len(running), timed=False))

    def finish_steps(self, in_flight: int) -> None:
        while len(self._steps) > in_flight:
            self._finish(self._steps.popleft())

    def forget(self, job_id: str) -> None:
        for proposer in self._proposers:
            proposer.forget(job_id)

    def keep_answer(self, sequence: Sequence) -> None:
        for proposer in self._proposers:
            proposer.drafter.keep_answer(sequence)

    def forget_answers(self) -> None:
        for proposer in self._proposers:
            proposer.drafter.forget_answers()

    def _finish(self, step: _Step) -> None:
        now = self._clock()
        if step.timed:
            seconds = now - max(step.began, self._last_ended)
            self._step_cost.record(step.plain_rows + step.drafts, seconds)
        self._last_ended = now
        prices = self._prices(_Step([], step.plain_rows, timed=False))
        for proposer in self._proposers:
            own = [chain for chain in step.chains if chain.proposer is proposer]
            proposer.finish_step(step.decoding, own, prices)
        for chain in step.chains:
            for depth in range(chain.verified):
                self.proposed[depth] += 1
                self.accepted[depth] += depth < chain.accepted
        if not step.chains:
            self._wait_cost.fade()
        self._asked_last_step = {chain.sequence.job.id for chain in step.chains}

    def _draft(self, step: _Step) -> None:
        growing = self._verify(self._first_round(step), step)
        for _ in range((self._fixed_depth or LONGEST_CHAIN) - 1):
            if not growing:
                break
            asked = []
            for proposer in self._proposers:
                own = [c for c in growing if c.proposer is proposer and step.has_room(c.sequence)]
                asked += self._ask(proposer, own, step)
            growing = self._verify(asked, step)

    def _first_round(self, step: _Step) -> list[Chain]:
        """For each sequence, the chain whose first draft is likeliest."""
        best: dict[Sequence, Chain] = {}
        for proposer in self._proposers:
            due = self._due(proposer, step)
            chains = [
                chain
                for chain in proposer.chains_for([each for each in due if step.has_room(each)])
                # A drafter is spared where its usual draft is less likely than one at hand.
                if not (rival := best.get(chain.sequence))
                or rival.next_probability < chain.acceptance.expected_surplus(1.0, 0.0)
            ]
            for chain in self._ask(proposer, chains, step):
                step.chains.append(chain)
                rival = best.get(chain.sequence)
                if not rival or chain.next_probability > rival.next_probability:
                    best[chain.sequence] = chain
        return list(best.values())

    def _due(self, proposer: Proposer, step: _Step) -> list[Sequence]:
        return step.decoding if self._fixed_depth else proposer.due(step.decoding, step.plain_rows)

    def _ask(self, proposer: Proposer, chains: list[Chain], step: _Step) -> list[Chain]:
        """One round of one drafter. Returns the chains that it was worth asking for."""
        chains = chains[: self._drafts_per_step - step.drafts]
        if chains and not self._fixed_depth:
            chains = proposer.worth_asking(chains, self._prices(step))
        if chains:
            step.drafting_seconds += proposer.ask(chains)
        return chains

    def _verify(self, chains: list[Chain], step: _Step) -> list[Chain]:
        """Adds to the step each new draft that pays for its row. Returns the chains that grew."""
        price = self._prices(step).row if chains and not self._fixed_depth else 0.0
        grown = []
        for chain in chains:
            if (
                len(chain.drafts) > chain.verified
                and chain.next_probability >= price
                and step.drafts < self._drafts_per_step
                and step.has_room(chain.sequence)
                and _try_to_add(chain.sequence, chain.drafts[-1].token)
            ):
                chain.probability, chain.verified = chain.next_probability, chain.verified + 1
                step.drafts += 1
                if step.rows_left:
                    step.rows_left[chain.sequence.job.tenant.id] -= 1
                step.expected_drafts += chain.probability
                grown.append(chain)
        return grown

    def _prices(self, step: _Step) -> Prices:
        seconds, row_seconds = self._step_cost.estimate(step.plain_rows + step.drafts)
        if not seconds:
            # Nothing is drafted until a plain step has been timed.
            return Prices(0.0, 1.0, step.plain_rows)
        rate = (step.plain_rows + step.expected_drafts) / (seconds + step.drafting_seconds)
        return Prices(rate, rate * row_seconds, step.plain_rows)

    def _worth_waiting(self, step: _Step) -> bool:
        """Whether drafts would gain more than the device loses while the host plans their step."""
        if self._fixed_depth:
            return bool(step.decoding)
        prices = self._prices(step)
        gain = max(each.expected_gain(self._due(each, step), prices) for each in self._proposers)
        return gain > prices.second * self._wait_cost.estimate(step.plain_rows)[0]


def _is_decoding(span: Span, sequence: Sequence) -> bool:
    """Whether the span is only the answer's last token, so that all before it is computed."""
    return len(span.items) == 1 and len(sequence.job.prompt) < span.end == len(sequence.table)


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
