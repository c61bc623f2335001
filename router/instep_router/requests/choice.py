"""One of a request's answers, with all that is needed to go on with it on another worker."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from instep_core.errors import EngineError, PositionError
from instep_core.logprobs import PackedLogprobs
from instep_core.messages import FinishReason, Job, Logprob, Progress, Started
from instep_core.tokenization.reasoning import ReasoningCounter, ReasoningState
from instep_router.outputs.processor import OutputProcessor
from instep_router.types.deltas import OutputDelta, OutputFinish, join_calls, join_deltas
from instep_router.types.events import Delta, Echo
from instep_router.types.request import StopRule

# JSON has no infinity. This is the value that OpenAI sends for an impossible token.
IMPOSSIBLE_LOGPROB = -9999.0
# A piece of text for every token would take forty times the memory of the text.
_MAX_LOOSE_PIECES = 128


class ChoiceState:
    """The router's state for one choice: its job, its tokens so far and the text not yet read."""

    def __init__(
        self,
        index: int,
        job: Job,
        processor: OutputProcessor,
        echo_text: str | None,
        rule: StopRule | None = None,
        reasoning: ReasoningCounter | None = None,
    ) -> None:
        self.index = index
        self.job = job
        self.tokens = array("i")
        self.started: Started | None = None
        self.finish: OutputFinish | None = None
        self.accepted_drafts = 0
        self.rejected_drafts = 0
        self.rule = rule
        self.resumed = False
        """Another router began it, and has counted its prompt."""
        self.reasoning_end = 0
        """How many of `tokens` there are up to the end of the marker that closes the reasoning."""
        self._processor = processor
        self._counter = reasoning
        self._reasoning = reasoning.start if reasoning else ReasoningState("over")
        self._echo_text = echo_text
        self._logprobs = PackedLogprobs()
        self._unread: list[OutputDelta] = []
        self._loose_pieces = 0
        """How many at the end of `_unread` have not been merged."""
        self._unread_echo: Echo | None = None
        self._read_tokens = 0

    @property
    def stop_string(self) -> str | None:
        return self._processor.stop_string

    @property
    def reasoning_tokens(self) -> int:
        return self._reasoning.total

    @property
    def unread_logprobs(self) -> int:
        """How many it holds, alternatives included."""
        sampling, held = self.job.sampling, 0
        if sampling.logprobs is not None:
            held += len(self._logprobs) * (1 + sampling.logprobs)
        if self._unread_echo:
            held += len(self._unread_echo.logprobs) * (1 + sampling.prompt_alternatives)
        return held

    def remaining_job(self) -> Job:
        if self.started is None:
            return self.job
        sampling = replace(self.job.sampling, score_prompt=False)
        return replace(self.job, sampling=sampling, generated=tuple(self.tokens))

    def replay(self, tokens: Sequence[int]) -> None:
        """Takes the tokens that the caller has, up to the answer's end, and sends none again."""
        sampling = self.job.sampling
        stopped = self._push(tokens[: sampling.max_tokens])
        if stopped or len(self.tokens) == sampling.max_tokens:
            self._end("stop" if stopped else "length")
        self.read()
        self.resumed = True
        self._echo_text = None
        sampling = replace(sampling, score_prompt=False)
        self.job = replace(self.job, sampling=sampling, generated=tuple(self.tokens))

    def advance(self, progress: Progress) -> None:
        if progress.error:
            raise progress.error
        expected = len(self.job.prompt) + len(self.tokens)
        if progress.tokens and progress.position != expected:
            raise PositionError(
                f"A worker sent a token for position {progress.position}; expected position "
                f"{expected}. The answer was stopped there. Send the request again."
            )
        if progress.started and self.started is None:
            self._start(progress.started)

        scores = [_finite(score) for score in progress.scores]
        before = len(self.tokens)
        finish: FinishReason | None = "stop" if self._push(progress.tokens) else progress.finish
        kept = len(self.tokens) - before
        self._logprobs += scores[:kept]
        # Drafts past a stop are not in the answer, although the model agreed with them.
        unused = max(progress.accepted_drafts - kept, 0) if kept < len(progress.tokens) else 0
        self.accepted_drafts += progress.accepted_drafts - unused
        self.rejected_drafts += progress.rejected_drafts + unused
        if finish:
            self._end(finish)

    def read(self, *, whole: bool = False) -> Delta:
        """Everything gained since the last call. `whole` says that this is the only call."""
        unread, self._unread, self._loose_pieces = self._unread, [], 0
        output = join_deltas(unread) if whole else _merged(unread)
        scores: Sequence[Logprob] = ()
        if self._logprobs:
            scores, self._logprobs = self._logprobs, PackedLogprobs()
        delta = Delta(
            self.index,
            output.content,
            tuple(self.tokens[self._read_tokens :]),
            scores,
            self.finish,
            self._unread_echo,
            output.reasoning,
            output.calls,
            self.stop_string if self.finish else None,
            malformed=output.malformed,
        )
        self._read_tokens = len(self.tokens)
        self._unread_echo = None
        return delta

    def _push(self, tokens: Sequence[int]) -> bool:
        """Returns whether one of them stopped the answer. Those after it are dropped."""
        for token in tokens:
            self.tokens.append(token)
            if token in self.job.sampling.stop_token_ids:
                self._processor.push_stop_token(token)
                return True
            if self._counter:
                if self._reasoning.phase == "inside":
                    self.reasoning_end = len(self.tokens)
                self._reasoning = self._counter.after(self._reasoning, token)
            self._processor.push(token)
            self._take_output()
            if self._processor.stopped or self._rule_finish():
                return True
        return False

    def _take_output(self) -> None:
        piece = self._processor.read()
        if self.rule:
            piece = replace(piece, content=self.rule.push(piece.content))
        self._unread.append(piece)
        self._loose_pieces += 1
        if self._loose_pieces == _MAX_LOOSE_PIECES:
            self._unread[-_MAX_LOOSE_PIECES:] = [_merged(self._unread[-_MAX_LOOSE_PIECES:])]
            self._loose_pieces = 0

    def _rule_finish(self) -> FinishReason | None:
        return self.rule.finish_reason if self.rule else None

    def _end(self, reason: FinishReason) -> None:
        if not self._rule_finish():
            self.finish = self._processor.finish(reason)
            self._take_output()
        if self.rule:
            self.rule.finish()
        self.finish = self._rule_finish() or self.finish

    def _start(self, started: Started) -> None:
        self.started = replace(started, prompt_scores=()) if started.prompt_scores else started
        if self._echo_text is not None:
            scores = _all_finite(started.prompt_scores)
            sampling = self.job.sampling
            alternatives = sampling.prompt_alternatives if sampling.score_prompt else None
            self._unread_echo = Echo(self._echo_text, self.job.prompt, scores, alternatives)


def _merged(pieces: Sequence[OutputDelta]) -> OutputDelta:
    if len(pieces) == 1:
        return pieces[0]
    return OutputDelta(
        "".join([piece.content for piece in pieces]),
        "".join([piece.reasoning for piece in pieces]),
        join_calls([call for piece in pieces for call in piece.calls]),
        frozenset().union(*[piece.malformed for piece in pieces]),
    )


def _all_finite(scores: Sequence[Logprob]) -> PackedLogprobs:
    packed = scores if isinstance(scores, PackedLogprobs) else PackedLogprobs(scores)
    logprobs = np.frombuffer(packed.logprobs)
    logprobs[logprobs == -math.inf] = IMPOSSIBLE_LOGPROB
    if not np.isfinite(logprobs).all():
        raise _not_a_number()
    return packed


def _not_a_number() -> EngineError:
    return EngineError(
        "The model computed a log-probability that is not a number. "
        "Its weights may be damaged, or may need --dtype float32."
    )


def _finite(score: Logprob) -> Logprob:
    total = score.logprob + sum(logprob for _, logprob in score.alternatives)
    if math.isfinite(total):
        return score
    if total != -math.inf:
        raise _not_a_number()

    def bound(logprob: float) -> float:
        return IMPOSSIBLE_LOGPROB if logprob == -math.inf else logprob

    return Logprob(bound(score.logprob), tuple((id_, bound(p)) for id_, p in score.alternatives))
