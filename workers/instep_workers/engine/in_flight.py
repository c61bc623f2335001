"""A step that a runner has started, and that is not committed yet."""

from collections.abc import Mapping
from itertools import accumulate

from instep_core.errors import DeviceFaultError
from instep_kernels.sampling import SampledToken, SampleRequest
from instep_workers.engine.model_runner import Runner, Wait
from instep_workers.engine.plan import StepPlan
from instep_workers.engine.sampling import sample_request_at
from instep_workers.engine.sequence import Sequence

StepSamples = list[tuple[Sequence, list[SampledToken]]]


class InFlightStep:
    """One plan, whose forward pass starts on the runner when this is constructed.

    Its sampling starts only once the step before is committed. So the noise, penalties and
    grammars know every earlier token, and the host works them out while the forward pass runs.
    """

    def __init__(self, plan: StepPlan, running: Mapping[str, Sequence], runner: Runner) -> None:
        self.plan = plan
        self._sequences = [running[span.seq] for span in plan]
        self._sample_ends = list(accumulate(len(span.outputs) for span in plan))
        self._sample = runner.start(plan)
        self._result: Wait | None = None

    def start_sampling(self) -> Wait:
        """Only for the oldest step in flight. Later calls change nothing."""
        if self._result is None:
            self._result = self._sample(
                [
                    sample_request_at(sequence, at) if _is_live(sequence) else SampleRequest()
                    for sequence, span in zip(self._sequences, self.plan, strict=True)
                    for at in span.outputs
                ]
            )
        return self._result

    def feed_next_step(self) -> None:
        """Starts sampling, and lets the next step compute the tokens before the host has them."""
        self.start_sampling()
        for sequence, span, end in zip(self._sequences, self.plan, self._sample_ends, strict=True):
            if span.end == len(sequence.table) and sequence.tokens_left > 1 and _is_live(sequence):
                sequence.table.append_pending(end - 1)

    def wait(self) -> StepSamples:
        """Waits for the step. Leaves out the sequences that have ended meanwhile."""
        try:
            result = self.start_sampling()
        except Exception:
            self.discard()
            raise
        samples = result()
        return [
            (sequence, samples[end - len(span.outputs) : end])
            for sequence, span, end in zip(
                self._sequences, self.plan, self._sample_ends, strict=True
            )
            if _is_live(sequence)
        ]

    def discard(self) -> None:
        """Waits for an aborted step, since a runner needs every result to be collected."""
        try:
            (self._result or self._sample(None))()
        except DeviceFaultError:
            raise
        except Exception:
            return


def _is_live(sequence: Sequence) -> bool:
    """False once the sequence has ended, since that unschedules all of its items."""
    return sequence.table.scheduled > sequence.table.committed
