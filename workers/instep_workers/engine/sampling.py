"""Sampling on the host: builds sample requests, verifies drafts and appends the new tokens.

Every token takes this path, drafted or not. The kernels do the arithmetic.
"""

from dataclasses import dataclass

from instep_core.errors import EngineError
from instep_core.messages import FinishReason, Logprob, Progress, Started
from instep_kernels.noise import noise_key
from instep_kernels.sampling import SampledToken, SampleRequest
from instep_workers.engine.sequence import Sequence


def sample_request_at(sequence: Sequence, position: int) -> SampleRequest:
    """What to do with the logits at `position`: score the prompt's next token, or sample one."""
    job, constraint = sequence.job, sequence.constraint
    options = job.sampling
    if position + 1 < len(job.prompt):
        return SampleRequest(
            given=job.prompt[position + 1], alternatives=options.prompt_alternatives
        )
    repetition, penalised = options.repetition_penalty != 1, sequence.penalised
    answer = sequence.table.items[len(job.prompt) : position + 1] if penalised or constraint else []
    key = 0
    if options.temperature:
        key = noise_key(options.seed, job.choice, sequence.table.prefix_hash(position + 1))
    return SampleRequest(
        noise_key=key,
        **options.options(),
        logit_bias=options.logit_bias,
        prompt=job.prompt if repetition else (),
        answer=answer if penalised else (),
        allowed=constraint.allowed_after(answer) if constraint else None,
        alternatives=options.logprobs,
    )


@dataclass(frozen=True, slots=True)
class VerifiedTokens:
    """One sequence's samples from a step, after its draft tokens are verified."""

    scored: list[SampledToken]
    """Logprobs of prompt tokens."""
    new: list[SampledToken]
    """The drafts that the model sampled too, then one more token."""
    accepted: int
    rejected: int

    @property
    def drafts_kept(self) -> int:
        # The last new token stays uncomputed, even if a draft token equalled it.
        return max(len(self.new) - 1, 0)


def verify_drafts(sequence: Sequence, samples: list[SampledToken]) -> VerifiedTokens:
    """Reads the samples of the oldest scheduled step, and changes nothing."""
    table = sequence.table
    scored = samples[: len(sequence.unscored)]
    drafts = table.items[len(table) - table.drafted :]
    new: list[SampledToken] = []
    accepted = 0
    for index, sample in enumerate(samples[len(scored) :]):
        new.append(sample)
        if drafts[index : index + 1] != [sample.token]:
            break
        accepted += 1
        if sample.token in sequence.job.sampling.stop_token_ids:
            break
    if any(sample.token < 0 for sample in (*scored, *new)):
        raise EngineError(
            f"The model's logits are not finite before position {table.step_end}. Its weights "
            "may be damaged, or it may need a wider precision (--dtype float32)."
        )
    return VerifiedTokens(scored, new, accepted, len(drafts) - accepted)


def advance(sequence: Sequence, verified: VerifiedTokens) -> Progress | None:
    """Appends the new token after the step's commit. None while the prompt is unfinished."""
    job, table = sequence.job, sequence.table
    sequence.prompt_scores += map(_logprob, verified.scored)
    if table.committed < table.known:
        return None

    table.append([sample.token for sample in verified.new[-1:]])
    finish: FinishReason | None = None
    if verified.new and verified.new[-1].token in job.sampling.stop_token_ids:
        finish = "stop"
    elif sequence.tokens_left <= 0:
        finish = "length"
    return Progress(
        id=job.id,
        position=len(table) - len(verified.new),
        tokens=tuple(sample.token for sample in verified.new),
        scores=() if job.sampling.logprobs is None else tuple(map(_logprob, verified.new)),
        started=_report_start(sequence),
        finish=finish,
        accepted_drafts=verified.accepted,
        rejected_drafts=verified.rejected,
    )


def _logprob(sample: SampledToken) -> Logprob:
    return Logprob(sample.logprob, tuple(sample.alternatives))


def _report_start(sequence: Sequence) -> Started | None:
    if sequence.started:
        return None
    sequence.started = True
    assert sequence.admitted_at is not None
    waited = sequence.admitted_at - sequence.queued_at
    return Started(sequence.cached_tokens, waited, sequence.prompt_scores or ())
