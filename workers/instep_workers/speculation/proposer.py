"""One drafter with its measurements, which say when it is worth asking."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from instep_core.errors import DeviceFaultError
from instep_workers.engine.sequence import Sequence
from instep_workers.speculation.cost_model import Acceptance, Allowance, CostCurve
from instep_workers.speculation.drafter import Drafter, DraftToken

_log = logging.getLogger(__name__)

# How many drafts an acceptance rate averages over.
_SEQUENCE_MEMORY = 32
_OVERALL_MEMORY = 256
_LARGE_BATCH = 8
# In a crowd, drafts that only break even are a loss: they end some answers early, which leaves
# later steps emptier but no fewer. So a round must pay even if its rows cost this much more.
_CROWD_MARKUP = 1.25
# How fast the share of sequences that get a draft follows a round, and recovers without one.
_OFFER_SMOOTHING, _OFFER_RECOVERY = 0.25, 0.01
# A cheap drafter looks for new matches in one step of this many: one more for every 4 rows.
_ROWS_PER_PAUSE, _LONGEST_PAUSE = 4, 8


class Prices(NamedTuple):
    """What a second, and one more row, cost in tokens at a step's expected throughput."""

    second: float
    row: float
    plain_rows: int
    """The step's, without drafts."""


@dataclass(slots=True, eq=False)
class Chain:
    """One drafter's tokens for one sequence in this step."""

    sequence: Sequence
    proposer: "Proposer"
    acceptance: Acceptance
    start: int
    """The position of the first draft."""
    drafts: list[DraftToken] = field(default_factory=list)
    """All are verified by the step, but perhaps the last, which then only trains the cost model."""
    verified: int = 0
    probability: float = 1.0
    """The probability that every verified draft is accepted."""
    next_probability: float = 0.0
    """The same, if the last draft were verified too. Zero if the last round gave none."""
    seconds: float = 0.0
    """Its share of the drafter's time."""
    accepted: int = 0


class Proposer:
    """Asks a drafter for a round of drafts, and learns what they cost and how often they hold."""

    def __init__(self, drafter: Drafter, clock: Callable[[], float]) -> None:
        self.drafter = drafter
        self.failures = 0
        self._clock = clock
        self._round_cost, self._allowance = CostCurve(), Allowance()
        self._overall = Acceptance(_OVERALL_MEMORY)
        self._acceptances: dict[str, Acceptance] = {}
        self._switched_off: set[str] = set()
        self._offered = 1.0
        """The share of sequences for which the drafter has lately had a draft."""
        self._last_step: dict[str, Chain] = {}
        """The last step's chains that had drafts."""
        self._steps = 0

    def chains_for(self, sequences: list[Sequence]) -> list[Chain]:
        return [
            Chain(sequence, self, self._acceptance_of(sequence.job.id), len(sequence.table))
            for sequence in sequences
            if sequence.job.id not in self._switched_off
        ]

    def due(self, sequences: list[Sequence], rows: int) -> list[Sequence]:
        """Those that it may be asked about in a step of `rows`. In a crowd, few drafts pay."""
        if not self.drafter.cheap:
            return sequences if self._allowance.allows(rows) else []
        if self._steps % min(1 + rows // _ROWS_PER_PAUSE, _LONGEST_PAUSE) == 0:
            return sequences
        last = self._last_step
        return [each for each in sequences if each.job.id in last and last[each.job.id].verified]

    def worth_asking(self, chains: list[Chain], prices: Prices) -> list[Chain]:
        if self.drafter.cheap:
            return chains
        row = self._asking_price(prices)
        surplus = {
            chain: chain.acceptance.expected_surplus(chain.probability, row) for chain in chains
        }
        profitable = [chain for chain in chains if surplus[chain] > 0]
        cost = prices.second * self._round_cost.estimate(len(profitable))[0]
        return profitable if sum(surplus.values()) > cost else []

    def expected_gain(self, sequences: list[Sequence], prices: Prices) -> float:
        """The tokens that a first round would gain, less what it would cost."""
        chains = self.chains_for(sequences)
        row = self._asking_price(prices)
        surplus = sum(chain.acceptance.expected_surplus(1.0, row) for chain in chains)
        return self._offered * surplus - prices.second * self._round_cost.estimate(len(chains))[0]

    def ask(self, chains: list[Chain]) -> float:
        """Gives each chain the drafter's next token, if any. Returns what such a round takes."""
        began = self._clock()
        drafts = self._propose([chain.sequence for chain in chains])
        seconds = self._clock() - began
        if not chains[0].drafts:
            offered = sum(draft is not None for draft in drafts) / len(drafts)
            self._offered += _OFFER_SMOOTHING * (offered - self._offered)
        # After a pause a drafter may have a whole prompt to catch up on, which is no round's cost.
        # A large batch pauses it so often that catching up is most of what drafting costs.
        in_step = len(chains) >= _LARGE_BATCH or all(
            chain.drafts or chain.sequence.job.id in self._last_step for chain in chains
        )
        if in_step:
            self._round_cost.record(len(chains), seconds)
        usual = min(seconds, self._round_cost.estimate(len(chains))[0])
        for chain, draft in zip(chains, drafts, strict=True):
            chain.seconds += (seconds if in_step else usual) / len(chains)
            chain.next_probability = 0.0
            if draft:
                chain.drafts.append(draft)
                chance = chain.acceptance.chance(draft.confidence)
                chain.next_probability = chain.probability * chance
        return usual

    def finish_step(self, sequences: list[Sequence], chains: list[Chain], prices: Prices) -> None:
        """`chains` are those that it was asked for. `prices` leave drafts out."""
        self._steps += 1
        self._last_step = {chain.sequence.job.id: chain for chain in chains if chain.drafts}
        gained = 0.0
        for chain in chains:
            _learn(chain)
            gained += chain.accepted - prices.row * chain.verified - prices.second * chain.seconds
        if sequences:
            self._allowance.record(prices.plain_rows, gained)
            if not self._last_step:
                self._overall.fade()
                self._round_cost.fade()
        for sequence in sequences:
            job_id = sequence.job.id
            if job_id not in self._last_step and job_id in self._acceptances:
                self._acceptances[job_id].fade()
        if not chains:
            self._offered += _OFFER_RECOVERY * (1 - self._offered)
        self.drafter.finish_step()

    def forget(self, job_id: str) -> None:
        self._acceptances.pop(job_id, None)
        self._switched_off.discard(job_id)
        self.drafter.forget(job_id)

    def _asking_price(self, prices: Prices) -> float:
        crowded = prices.plain_rows >= _LARGE_BATCH and not self.drafter.cheap
        return prices.row * (_CROWD_MARKUP if crowded else 1)

    def _acceptance_of(self, job_id: str) -> Acceptance:
        if job_id not in self._acceptances:
            self._acceptances[job_id] = Acceptance(_SEQUENCE_MEMORY, self._overall)
        return self._acceptances[job_id]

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


def _learn(chain: Chain) -> None:
    outcome = chain.sequence.table.items[chain.start :]
    for depth, (draft, token) in enumerate(zip(chain.drafts, outcome, strict=False)):
        chain.acceptance.record(draft.confidence, hit=draft.token == token)
        chain.accepted += draft.token == token and depth < chain.verified
