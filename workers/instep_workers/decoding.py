"""The one path that every token takes: from a row of logits to a job's progress."""

from instep_core.errors import EngineError
from instep_core.messages import FinishReason, Progress, Score, Started
from instep_kernels.sampling import Draw, Pick, noise_key
from instep_workers.plan import Span
from instep_workers.sequence import Sequence


def draw_at(sequence: Sequence, position: int) -> Draw:
    """What to do with the logits at `position`: score the next item, or pick it."""
    job, items = sequence.job, sequence.table.items
    options = job.sampling
    if position + 1 < len(job.prompt):
        return Draw(given=items[position + 1], alternatives=options.logprobs or 0)
    repetition = options.repetition_penalty != 1
    penalised = repetition or options.presence_penalty or options.frequency_penalty
    return Draw(
        noise_key=noise_key(options.seed, job.choice, position + 1),
        temperature=options.temperature,
        top_k=min(options.top_k, 2**31 - 1),
        top_p=options.top_p,
        min_p=options.min_p,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        repetition_penalty=options.repetition_penalty,
        logit_bias=options.logit_bias,
        prompt=job.prompt if repetition else (),
        answer=items[len(job.prompt) : position + 1] if penalised else (),
        alternatives=options.logprobs,
    )


def accept(sequence: Sequence, span: Span, picks: list[Pick], max_context: int) -> Progress | None:
    """Takes the picks of a committed span. None means that the router has nothing to hear yet."""
    job, table = sequence.job, sequence.table
    if any(pick.token < 0 for pick in picks):
        raise EngineError(
            f"The model's logits are not finite before position {span.end}. Its weights may be "
            "damaged, or it may need a wider precision (--dtype float32)."
        )
    scored = min(len(picks), len(sequence.unscored))
    sequence.prompt_scores += map(_score, picks[:scored])
    if span.end < len(table):
        return None

    new = picks[scored:]
    position = len(table)
    table.append(pick.token for pick in new)
    finish: FinishReason | None = None
    if new and new[-1].token in job.sampling.stop_token_ids:
        finish = "stop"
    elif sequence.tokens_left <= 0 or len(table) >= max_context:
        finish = "length"
    return Progress(
        id=job.id,
        position=position,
        tokens=tuple(table.items[position:]),
        scores=() if job.sampling.logprobs is None else tuple(map(_score, new)),
        started=_announce(sequence),
        finish=finish,
    )


def _score(pick: Pick) -> Score:
    return Score(pick.logprob, tuple(pick.alternatives))


def _announce(sequence: Sequence) -> Started | None:
    if sequence.announced:
        return None
    sequence.announced = True
    assert sequence.admitted_at is not None
    waited = sequence.admitted_at - sequence.queued_at
    return Started(sequence.cached_tokens, waited, tuple(sequence.prompt_scores))
