"""One answer in the making. It holds all that is needed to go on with it on another worker."""

import math
from dataclasses import replace

from instep_core.errors import EngineError, PositionError
from instep_core.messages import FinishReason, Job, Progress, Score, Started
from instep_router.events import Delta, Echo
from instep_router.request import StopRule
from instep_router.text.stream import TextStream

# JSON has no infinity. This is the value that OpenAI sends for an impossible token.
IMPOSSIBLE_LOGPROB = -9999.0


class Choice:
    def __init__(
        self,
        index: int,
        job: Job,
        text: TextStream,
        echo_text: str | None,
        rule: StopRule | None = None,
    ) -> None:
        self.index = index
        self.job = job
        self.tokens: list[int] = []
        self.started: Started | None = None
        self.finish: FinishReason | None = None
        self.accepted_drafts = 0
        self.rejected_drafts = 0
        self.rule = rule
        self._text = text
        self._echo_text = echo_text
        self._scores: list[Score] = []
        self._unread_text: list[str] = []
        self._unread_echo: Echo | None = None
        self._read_tokens = 0

    @property
    def stop_string(self) -> str | None:
        return self._text.stop_string

    def remaining_job(self) -> Job:
        if self.started is None:
            return self.job
        sampling = replace(self.job.sampling, score_prompt=False)
        return replace(self.job, sampling=sampling, generated=tuple(self.tokens))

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
        self.accepted_drafts += progress.accepted_drafts
        self.rejected_drafts += progress.rejected_drafts

        scores = [_finite(score) for score in progress.scores]
        before = len(self.tokens)
        finish = progress.finish
        for token in progress.tokens:
            self.tokens.append(token)
            if token not in self.job.sampling.stop_token_ids:
                self._add_text(self._text.push(token))
            if early := self._early_finish():
                finish = early
                break
        self._scores += scores[: len(self.tokens) - before]
        if finish:
            if not (self.rule and self.rule.finish_reason):
                self._add_text(self._text.finish())
            if self.rule:
                self._unread_text.append(self.rule.finish())
            self.finish = self._early_finish() or finish

    def read(self) -> Delta:
        """Everything gained since the last call."""
        delta = Delta(
            self.index,
            "".join(self._unread_text),
            tuple(self.tokens[self._read_tokens :]),
            tuple(self._scores),
            self.finish,
            self._unread_echo,
        )
        self._read_tokens = len(self.tokens)
        self._unread_text.clear()
        self._scores.clear()
        self._unread_echo = None
        return delta

    def _add_text(self, text: str) -> None:
        self._unread_text.append(self.rule.push(text) if self.rule else text)

    def _early_finish(self) -> FinishReason | None:
        if self.rule and self.rule.finish_reason:
            return self.rule.finish_reason
        return "stop" if self._text.stopped else None

    def _start(self, started: Started) -> None:
        self.started = started
        if self._echo_text is not None:
            scores = tuple(map(_finite, started.prompt_scores))
            self._unread_echo = Echo(self._echo_text, self.job.prompt, scores)


def _finite(score: Score) -> Score:
    total = score.logprob + sum(logprob for _, logprob in score.alternatives)
    if math.isfinite(total):
        return score
    if total != -math.inf:
        raise EngineError(
            "The model computed a log-probability that is not a number. "
            "Its weights may be damaged, or may need --dtype float32."
        )

    def bound(logprob: float) -> float:
        return IMPOSSIBLE_LOGPROB if logprob == -math.inf else logprob

    return Score(bound(score.logprob), tuple((id_, bound(p)) for id_, p in score.alternatives))
