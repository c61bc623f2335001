"""The one path that every token takes, drafted or not: from a row of logits to progress."""

from dataclasses import dataclass

from instep_core.errors import EngineError
from instep_core.messages import FinishReason, Logprob, Progress, Started
from instep_kernels.noise import noise_key
from instep_kernels.sampling import SampledToken, SampleRequest
from instep_workers.engine.sequence import Sequence


def sample_request_at(sequence: Sequence, position: int) -> SampleRequest:
    """What to do with the logits at `position`: score the prompt's next token, or pick one."""
    job, constraint = sequence.job, sequence.constraint
    options = job.sampling
    if position + 1 < len(job.prompt):
        return SampleRequest(given=job.prompt[position + 1], alternatives=options.logprobs or 0)
    repetition, penalised = options.repetition_penalty != 1, sequence.penalised
    answer = sequence.table.items[len(job.prompt) : position + 1] if penalised or constraint else []
    key, pending, table = 0, None, sequence.table
    if options.temperature:
        key = noise_key(options.seed, job.choice, table.prefix_hash(min(position + 1, table.known)))
        if table.pending is not None and position == table.known:
            pending = table.pending, position
    return SampleRequest(
        noise_key=key,
        pending=pending,
        temperature=options.temperature,
        top_k=min(options.top_k, 2**31 - 1),
        top_p=options.top_p,
        min_p=options.min_p,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        repetition_penalty=options.repetition_penalty,
        logit_bias=options.logit_bias,
        prompt=job.prompt if repetition else (),
        answer=answer if penalised else (),
        allowed=constraint.allowed_after(answer) if constraint else None,
        alternatives=options.logprobs,
    )


@dataclass(frozen=True, slots=True)
class Verdict:
    """What a step's picks mean for one sequence."""

    scored: list[SampledToken]
    """Scores of prompt tokens."""
    new: list[SampledToken]
    """The drafts that the model picked too, then one more token."""
    accepted: int
    rejected: int

    @property
    def drafts_kept(self) -> int:
        # The last new token stays uncomputed, even if a draft had guessed it.
        return max(len(self.new) - 1, 0)


def verify_drafts(sequence: Sequence, picks: list[SampledToken]) -> Verdict:
    """Reads the picks of the oldest scheduled step, and changes nothing."""
    table = sequence.table
    scored = picks[: len(sequence.unscored)]
    drafts = table.items[len(table) - table.drafted :]
    new: list[SampledToken] = []
    accepted = 0
    for index, pick in enumerate(picks[len(scored) :]):
        new.append(pick)
        if drafts[index : index + 1] != [pick.token]:
            break
        accepted += 1
        if pick.token in sequence.job.sampling.stop_token_ids:
            break
    if any(pick.token < 0 for pick in (*scored, *new)):
        raise EngineError(
            f"The model's logits are not finite before position {table.step_end}. Its weights "
            "may be damaged, or it may need a wider precision (--dtype float32)."
        )
    return Verdict(scored, new, accepted, len(drafts) - accepted)


def advance(sequence: Sequence, verdict: Verdict) -> Progress | None:
    """Follows the step's commit. None means that the router has nothing to hear yet."""
    job, table = sequence.job, sequence.table
    sequence.prompt_scores += map(_score, verdict.scored)
    if table.committed < table.known:
        return None

    table.append([pick.token for pick in verdict.new[-1:]])
    finish: FinishReason | None = None
    if verdict.new and verdict.new[-1].token in job.sampling.stop_token_ids:
        finish = "stop"
    elif sequence.tokens_left <= 0:
        finish = "length"
    return Progress(
        id=job.id,
        position=len(table) - len(verdict.new),
        tokens=tuple(pick.token for pick in verdict.new),
        scores=() if job.sampling.logprobs is None else tuple(map(_score, verdict.new)),
        started=_announce(sequence),
        finish=finish,
        accepted_drafts=verdict.accepted,
        rejected_drafts=verdict.rejected,
    )


def _score(pick: SampledToken) -> Logprob:
    return Logprob(pick.logprob, tuple(pick.alternatives))


def _announce(sequence: Sequence) -> Started | None:
    if sequence.announced:
        return None
    sequence.announced = True
    assert sequence.admitted_at is not None
    waited = sequence.admitted_at - sequence.queued_at
    return Started(sequence.cached_tokens, waited, sequence.prompt_scores or ())
