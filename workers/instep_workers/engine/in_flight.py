"""A step that a runner has started, and that is not committed yet."""

from collections.abc import Mapping
from itertools import accumulate

from instep_core.errors import DeviceFaultError
from instep_kernels.sampling import SampledToken
from instep_workers.engine.model_runner import Runner
from instep_workers.engine.plan import StepPlan
from instep_workers.engine.sampling import sample_request_at
from instep_workers.engine.sequence import Sequence

StepSamples = list[tuple[Sequence, list[SampledToken]]]


class InFlightStep:
    """One plan, started on the runner when this is constructed."""

    def __init__(self, plan: StepPlan, running: Mapping[str, Sequence], runner: Runner) -> None:
        self._plan = plan
        self._sequences = [running[span.seq] for span in plan]
        self._sample_ends = list(accumulate(len(span.outputs) for span in plan))
        requests = [
            sample_request_at(running[span.seq], at) for span in plan for at in span.outputs
        ]
        self._result = runner.start(plan, requests)

    def feed_next_step(self) -> bool:
        """Lets the next step compute the tokens that this one is sampling.

        False if a penalty or a grammar must see one of them first. Leaving that sequence out of
        every second step would halve its speed, so nothing is planned ahead then.
        """
        continuing = [
            (sequence, end - 1)
            for sequence, span, end in zip(
                self._sequences, self._plan, self._sample_ends, strict=True
            )
            if span.end == len(sequence.table) and sequence.tokens_left > 1 and _is_live(sequence)
        ]
        if any(sequence.penalised or sequence.constraint for sequence, _ in continuing):
            return False
        for sequence, sample_index in continuing:
            sequence.table.append_pending(sample_index)
        return True

    def wait(self) -> StepSamples:
        """Waits for the step. Leaves out the sequences that have ended meanwhile."""
        samples = self._result()
        return [
            (sequence, samples[end - len(span.outputs) : end])
            for sequence, span, end in zip(
                self._sequences, self._plan, self._sample_ends, strict=True
            )
            if _is_live(sequence)
        ]

    def discard(self) -> None:
        """Waits for an aborted step, since a runner needs every result to be collected."""
        try:
            self._result()
        except DeviceFaultError:
            raise
        except Exception:
            return


def _is_live(sequence: Sequence) -> bool:
    """False once the sequence has ended, since that unschedules all of its items."""
    return sequence.table.scheduled > sequence.table.committed
