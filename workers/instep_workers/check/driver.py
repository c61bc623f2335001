"""Drives an engine step by step and gathers each job's answer."""

import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from instep_core.checkpoint.adapters.snapshot import AdapterSnapshot
from instep_core.errors import InstepError
from instep_core.kv_messages import BlockOffer, BlockQuery, BlockSource
from instep_core.messages import AdapterContent, FinishReason, Job, Logprob, Started
from instep_core.peers import BlockData
from instep_core.sampling import Sampling
from instep_workers.engine.engine import Engine
from instep_workers.kv_transfer.exchange import Exchange

GREEDY = Sampling(seed=0, max_tokens=24, temperature=0, logprobs=3)
SAMPLED = Sampling(
    seed=7,
    max_tokens=24,
    temperature=0.9,
    top_p=0.95,
    repetition_penalty=1.1,
    frequency_penalty=0.2,
    logprobs=3,
)


@dataclass
class JobOutput:
    """All that an engine has reported for one job."""

    tokens: list[int] = field(default_factory=list)
    scores: list[Logprob] = field(default_factory=list)
    started: Started | None = None
    finish: FinishReason | None = None
    error: InstepError | None = None
    accepted: int = 0
    rejected: int = 0

    @property
    def cached(self) -> int:
        assert self.started, "the job has not started"
        return self.started.cached_tokens

    @property
    def bits(self) -> object:
        """Equal only if every token and log-probability is."""
        assert self.error is None, f"the job failed: {self.error}"
        assert self.finish and len(self.scores) == len(self.tokens) > 0, "no scored answer"
        return self.tokens, score_bits(self.scores), self.finish


def score_bits(scores: Iterable[Logprob]) -> list[object]:
    return [
        (score.logprob.hex(), [(token, value.hex()) for token, value in score.alternatives])
        for score in scores
    ]


class DriverPeers:
    """`Peers` over drivers by name. A question steps its engine until it is answered."""

    def __init__(self, **drivers: "Driver") -> None:
        self.drivers, self._lock = drivers, threading.Lock()

    def offer_blocks(self, address: str, query: BlockQuery, timeout: float) -> BlockOffer:
        driver = self.drivers[address]
        offers: list[BlockOffer] = []
        with self._lock:
            driver.exchange.offers.ask(query, offers.append)
            while not offers:
                if not driver.engine.busy:
                    driver.exchange.wait(timeout)
                driver.step()
        return offers[0]

    def read_blocks(
        self, address: str, keys: Sequence[bytes], timeout: float
    ) -> Sequence[BlockData | None]:
        return self.drivers[address].exchange.read_blocks(keys)


class Driver:
    """A synchronous caller of an engine, with no router, for checks and tests."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.answers: dict[str, JobOutput] = {}
        self._next_position: dict[str, int] = {}
        self._snapshots: dict[str, bytes] = {}

    @property
    def exchange(self) -> Exchange:
        assert isinstance(self.engine.transfer, Exchange), "the engine has no tiers or peers"
        return self.engine.transfer

    def loaded_tokens(self) -> dict[BlockSource, int]:
        """From each source that has given any."""
        totals = {each.source: each.loaded_tokens_total for each in self.engine.load().sources}
        return {source: tokens for source, tokens in totals.items() if tokens}

    def submit(
        self,
        prompt: Iterable[int],
        sampling: Sampling = GREEDY,
        constraint: Any = None,
        adapter: AdapterSnapshot | None = None,
        **fields: Any,
    ) -> str:
        if adapter:
            self._snapshots[adapter.digest], fields["adapter"] = adapter.data, adapter.digest
        job = Job(id=f"job{len(self.answers)}", prompt=tuple(prompt), sampling=sampling, **fields)
        self.answers[job.id] = JobOutput()
        self._next_position[job.id] = len(job.prompt) + len(job.generated)
        self.engine.submit(job, constraint)
        return job.id

    def step(self) -> None:
        for progress in self.engine.step():
            answer = self.answers[progress.id]
            assert not (answer.finish or answer.error), "progress after the end"
            if not progress.error:
                assert progress.position == self._next_position[progress.id], "tokens out of order"
            self._next_position[progress.id] += len(progress.tokens)
            answer.tokens += progress.tokens
            answer.scores += progress.scores
            answer.accepted += progress.accepted_drafts
            answer.rejected += progress.rejected_drafts
            answer.started = answer.started or progress.started
            answer.finish, answer.error = progress.finish, progress.error
        if store := self.engine.adapters:
            for digest in store.take_requests():
                snapshot = np.frombuffer(self._snapshots[digest], np.uint8)
                store.receive(AdapterContent(digest, snapshot))

    def finish(self, most_steps: int = 20_000) -> None:
        for _ in range(most_steps):
            transfer, store = self.engine.transfer, self.engine.adapters
            # Waiting for it, even while others could run, makes the steps the same in every run.
            if store and (preparing := store.preparing):
                wait([preparing])
            if isinstance(transfer, Exchange) and transfer.copying and not self.engine.busy:
                transfer.wait(1.0)
            elif not self.engine.busy:
                assert self.engine.load().pages_in_use == 0, "an idle engine holds pages"
                return
            self.step()
        raise AssertionError("the engine makes no progress")

    def forget_answers(self) -> None:
        self.answers.clear()
        self._next_position.clear()

    def generate(
        self, prompt: Iterable[int], sampling: Sampling = GREEDY, **fields: Any
    ) -> JobOutput:
        job_id = self.submit(prompt, sampling, **fields)
        self.finish()
        return self.answers[job_id]

    def generate_all(
        self, prompts: Iterable[Iterable[int]], sampling: Sampling = GREEDY
    ) -> list[JobOutput]:
        ids = [self.submit(prompt, sampling) for prompt in prompts]
        self.finish()
        return [self.answers[job_id] for job_id in ids]

    def prompt_logprobs(self, prompt: Iterable[int], **fields: Any) -> NDArray[np.float64]:
        scoring = replace(GREEDY, max_tokens=0, logprobs=0, score_prompt=True)
        answer = self.generate(prompt, scoring, **fields)
        assert answer.started, f"the job failed: {answer.error}"
        return np.array([score.logprob for score in answer.started.prompt_scores])
