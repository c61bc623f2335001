"""A step that a runner has started, and that is not committed yet."""

from collections.abc import Mapping
from itertools import accumulate

from instep_core.errors import DeviceFaultError
from instep_kernels.sampling import SampledToken
from instep_workers.engine.model_runner import Runner
from instep_workers.engine.plan import StepPlan
from instep_workers.engine.sampling import sample_request_at
from instep_workers.engine.sequence import Sequence


class InFlightStep:
    def __init__(self, plan: StepPlan, running: Mapping[str, Sequence], runner: Runner) -> None:
        self._plan = plan
        self._sequences = [running[span.seq] for span in plan]
        self._draw_ends = list(accumulate(len(span.outputs) for span in plan))
        draws = [sample_request_at(running[span.seq], at) for span in plan for at in span.outputs]
        self._wait = runner.start(plan, draws)

    def feed(self) -> bool:
        """Lets the next step compute the tokens that this one is picking.

        False if a penalty or a grammar must see one of them first. Leaving that sequence out of
        every second step would halve its speed, so nothing is planned ahead then.
        """
        going_on = [
            (sequence, end - 1)
            for sequence, span, end in zip(
                self._sequences, self._plan, self._draw_ends, strict=True
            )
            if span.end == len(sequence.table) and sequence.tokens_left > 1 and _is_live(sequence)
        ]
        if any(sequence.penalised or sequence.constraint for sequence, _ in going_on):
            return False
        for sequence, draw in going_on:
            sequence.table.append_pending(draw)
        return True

    def land(self) -> list[tuple[Sequence, list[SampledToken]]]:
        """Waits for the picks of each sequence that has not ended meanwhile."""
        picks = self._wait()
        return [
            (sequence, picks[end - len(span.outputs) : end])
            for sequence, span, end in zip(
                self._sequences, self._plan, self._draw_ends, strict=True
            )
            if _is_live(sequence)
        ]

    def discard(self) -> None:
        try:
            self._wait()
        except DeviceFaultError:
            raise
        except Exception:
            return


def _is_live(sequence: Sequence) -> bool:
    """Ending a sequence takes back all that it had scheduled."""
    return sequence.table.scheduled > sequence.table.committed
