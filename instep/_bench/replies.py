"""Reads a stream of server-sent events, once it has ended."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import orjson

from instep._bench.endpoint import Response
from instep._bench.errors import RequestError, complaint

_GAINS = ("content", "reasoning_content", "reasoning", "tool_calls")


@dataclass(frozen=True, slots=True, kw_only=True)
class TimedReply:
    """One streamed answer, with the time at which each chunk arrived."""

    text: str
    tokens: tuple[int, ...]
    """Only if the request asked for them, with `return_token_ids`."""
    prompt_tokens: int | None
    """None if the server reports no usage. Each piece then counts as a completion token."""
    completion_tokens: int
    cached_tokens: int
    accepted_drafts: int
    sent: float
    arrivals: tuple[float, ...]
    """When each piece of the answer came. An empty answer has one: its end."""
    ended: float

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def seconds(self) -> float:
        return self.ended - self.sent

    @property
    def seconds_per_token(self) -> float | None:
        """TPOT: the time per token after the first. None if the whole answer came at once."""
        if self.completion_tokens < 2 or len(self.arrivals) < 2:
            return None
        return (self.ended - self.arrivals[0]) / (self.completion_tokens - 1)

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals)]


def read_reply(response: Response) -> TimedReply:
    try:
        return _read(response)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise RequestError("bad_reply", "An event is not a chunk of a completion.") from error


def _read(response: Response) -> TimedReply:
    texts: list[str] = []
    tokens: list[int] = []
    arrivals: list[float] = []
    usage: dict[str, Any] = {}
    timings: dict[str, Any] = {}
    ended = None
    events = list(_events(response))
    if not events:
        raise RequestError("bad_reply", f"The reply is not a stream: {complaint(response.body)}")
    for moment, data in events:
        if data == b"[DONE]":
            ended = ended or moment
            continue
        event = orjson.loads(data)
        if event.get("error"):
            raise RequestError("stream_error", f"The stream ended with: {complaint(data)}")
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            texts.append(choice.get("text") or delta.get("content") or "")
            tokens += choice.get("token_ids") or ()
            # A chat opens with an empty chunk, which may come long before its first token.
            if texts[-1] or choice.get("token_ids") or any(map(delta.get, _GAINS)):
                arrivals.append(moment)
            if choice.get("finish_reason"):
                ended = moment
        timings = event.get("timings") or timings
        usage = event.get("usage") or usage
    if ended is None:
        raise RequestError("cut_off", "The stream stopped before the answer ended.")
    drafts = (usage.get("completion_tokens_details") or {}).get("accepted_prediction_tokens")
    return TimedReply(
        text="".join(texts),
        tokens=tuple(tokens),
        prompt_tokens=int(usage["prompt_tokens"]) if usage else None,
        completion_tokens=int(usage["completion_tokens"]) if usage else len(arrivals),
        cached_tokens=int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0),
        # llama.cpp counts its drafts outside the usage.
        accepted_drafts=int(drafts or timings.get("draft_n_accepted") or 0),
        sent=response.sent,
        arrivals=tuple(arrivals or [ended]),
        ended=ended,
    )


def _events(response: Response) -> Iterator[tuple[float, bytes]]:
    """Each `data` line, with the time at which it was complete."""
    pending = b""
    ending = [(moment, b"\n") for moment, _ in response.pieces[-1:]]
    for moment, piece in response.pieces + ending:
        *lines, pending = (pending + piece).replace(b"\r", b"\n").split(b"\n")
        for line in lines:
            name, _, data = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
            if name == b"data" and data.strip():
                yield moment, data.strip()
