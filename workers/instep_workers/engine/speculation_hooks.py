"""The engine's side of speculative decoding."""

from collections.abc import Mapping
from typing import Protocol

from instep_workers.engine.plan import StepPlan
from instep_workers.engine.sequence import Sequence


class SpeculationHooks(Protocol):
    """What the engine needs of speculative decoding. `speculation.Speculator` implements it."""

    proposed: list[int]
    """Draft tokens verified so far, by depth. `accepted` counts those that were kept."""
    accepted: list[int]

    @property
    def failures(self) -> int: ...

    def add_drafts(
        self, plan: StepPlan, running: Mapping[str, Sequence], shares: Mapping[str, int] | None
    ) -> StepPlan:
        """The plan, with draft tokens appended to the spans that are decoding.

        `shares` has the most for each tenant, where there are several. A step that is planned
        while another runs gets none.
        """

    def wants_tokens(self, running: Mapping[str, Sequence]) -> bool:
        """Whether the next step must wait for the running one, as either of them has drafts."""

    def finish_steps(self, in_flight: int) -> None:
        """Of the steps given to `add_drafts`, all but the last `in_flight` have ended."""

    def forget(self, job_id: str) -> None: ...

    def keep_answer(self, sequence: Sequence) -> None:
        """The sequence has ended without a fault, and no reset of the cache has overtaken it."""

    def forget_answers(self) -> None: ...
