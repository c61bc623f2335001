"""Converts the router's events to proto messages."""

from collections.abc import Iterator, Sequence

from instep_core.messages import Logprob
from instep_core.tokenization.tokenizer import Tokenizer
from instep_proto.v1 import cluster_pb2
from instep_proto.v1 import generation_pb2 as pb
from instep_router.types.events import Delta, Echo, Usage, WorkerStatus

_FINISH_REASONS = {
    None: pb.FINISH_REASON_UNSPECIFIED,
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "tool_calls": pb.FINISH_REASON_TOOL_CALLS,
}


def choice(delta: Delta, tokenizer: Tokenizer, *, scored: bool) -> pb.Choice:
    return pb.Choice(
        index=delta.index,
        text=delta.text,
        token_ids=delta.tokens,
        logprobs=logprobs(delta.tokens, delta.logprobs, tokenizer) if scored else (),
        finish_reason=_FINISH_REASONS[delta.finish],
        prompt=_echo(delta.echo, tokenizer) if delta.echo else None,
        reasoning_content=delta.reasoning,
        tool_calls=[
            pb.ToolCall(
                index=call.index, id=call.id or "", name=call.name or "", arguments=call.arguments
            )
            for call in delta.calls
        ],
    )


def usage(counts: Usage) -> pb.Usage:
    return pb.Usage(
        prompt_tokens=counts.prompt_tokens,
        completion_tokens=counts.completion_tokens,
        total_tokens=counts.total_tokens,
        cached_tokens=counts.cached_tokens,
        accepted_prediction_tokens=counts.accepted_drafts,
        rejected_prediction_tokens=counts.rejected_drafts,
        reasoning_tokens=counts.reasoning_tokens,
    )


def worker(status: WorkerStatus, model: str) -> cluster_pb2.Worker:
    message = cluster_pb2.Worker(
        id=status.id,
        model=model,
        state=cluster_pb2.WorkerState.Value(f"WORKER_STATE_{status.state.upper()}"),
        running=status.load.running,
        waiting=status.load.waiting,
        pages_in_use=status.load.pages_in_use,
        pages_cached=status.load.pages_cached,
        pages_total=status.load.pages_total,
    )
    if info := status.info:
        message.pid = info.pid
        message.system_fingerprint = status.fingerprint
        message.kernels = info.kernels
        message.threads = info.threads
        message.max_context = info.max_context
        message.cache_tokens = info.cache_tokens
        message.prefill_only = info.prefill_only
    return message


def logprobs(
    tokens: Sequence[int], scores: Sequence[Logprob], tokenizer: Tokenizer
) -> Iterator[pb.TokenLogprob]:
    for token, score in zip(tokens, scores, strict=True):
        message = _token(token, score.logprob, tokenizer)
        message.alternatives.extend(_token(*other, tokenizer) for other in score.alternatives)
        yield message


def echo_logprobs(echo: Echo, tokenizer: Tokenizer) -> Iterator[pb.TokenLogprob]:
    yield _token(echo.tokens[0], None, tokenizer)
    yield from logprobs(echo.tokens[1:], echo.logprobs, tokenizer)


def _echo(echo: Echo, tokenizer: Tokenizer) -> pb.EchoedPrompt:
    scores = () if echo.alternatives is None else echo_logprobs(echo, tokenizer)
    return pb.EchoedPrompt(text=echo.text, token_ids=echo.tokens, logprobs=scores)


def _token(token: int, logprob: float | None, tokenizer: Tokenizer) -> pb.TokenLogprob:
    spelling = tokenizer.token_bytes(token)
    return pb.TokenLogprob(
        token_id=token,
        text=spelling.decode(errors="replace"),
        token_bytes=spelling,
        logprob=logprob,
    )
