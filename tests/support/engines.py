"""Drives an engine step by step and gathers each job's answer."""

import random
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from instep_core.config import EngineConfig
from instep_core.messages import Job, Sampling
from instep_kernels.cpu.backend import CpuBackend
from instep_workers.loading.load import load_model
from instep_workers.speculation.sources import load_draft_source
from instep_workers.startup import build_engine

SMALL_VOCAB = 211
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


def random_prompt(length, seed=0, vocab=SMALL_VOCAB):
    return tuple(random.Random(seed).choices(range(3, vocab), k=length))


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    started: object = None
    finish: object = None
    error: object = None
    accepted: int = 0
    rejected: int = 0

    @property
    def cached(self):
        return self.started.cached_tokens

    @property
    def bits(self):
        """Equal only if every token and log-probability is."""
        assert self.error is None and self.finish and len(self.scores) == len(self.tokens) > 0
        return self.tokens, score_bits(self.scores), self.finish


def score_bits(scores):
    return [
        (score.logprob.hex(), [(token, value.hex()) for token, value in score.alternatives])
        for score in scores
    ]


class Driver:
    def __init__(self, engine):
        self.engine = engine
        self.answers = {}
        self._next_position = {}

    def submit(self, prompt, sampling=GREEDY, constraint=None, **fields):
        job = Job(id=f"job{len(self.answers)}", prompt=tuple(prompt), sampling=sampling, **fields)
        self.answers[job.id] = Answer()
        self._next_position[job.id] = len(job.prompt) + len(job.generated)
        self.engine.submit(job, constraint)
        return job.id

    def step(self):
        for progress in self.engine.step():
            answer = self.answers[progress.id]
            assert not (answer.finish or answer.error), "progress after the end"
            if not progress.error:
                assert progress.position == self._next_position[progress.id]
            self._next_position[progress.id] += len(progress.tokens)
            answer.tokens += progress.tokens
            answer.scores += progress.scores
            answer.accepted += progress.accepted_drafts
            answer.rejected += progress.rejected_drafts
            answer.started = answer.started or progress.started
            answer.finish, answer.error = progress.finish, progress.error

    def finish(self, most_steps=20_000):
        for _ in range(most_steps):
            if not self.engine.busy:
                assert self.engine.load().pages_in_use == 0
                return
            self.step()
        raise AssertionError("the engine makes no progress")

    def forget_answers(self):
        self.answers.clear()
        self._next_position.clear()

    def generate(self, prompt, sampling=GREEDY, **fields):
        job_id = self.submit(prompt, sampling, **fields)
        self.finish()
        return self.answers[job_id]

    def generate_all(self, prompts, sampling=GREEDY):
        ids = [self.submit(prompt, sampling) for prompt in prompts]
        self.finish()
        return [self.answers[job_id] for job_id in ids]

    def prompt_logprobs(self, prompt):
        scoring = replace(GREEDY, max_tokens=0, logprobs=0, score_prompt=True)
        scores = self.generate(prompt, scoring).started.prompt_scores
        return np.array([score.logprob for score in scores])


@cache
def _loaded(model, dtype, quantize, threads, isa):
    backend = CpuBackend(threads, isa)
    return load_model(EngineConfig(model=model, dtype=dtype, quantize=quantize), backend), backend


@cache
def _draft_source(draft, draft_layers, *target):
    model, dtype, quantize, *_ = target
    config = EngineConfig(
        model=model, dtype=dtype, quantize=quantize, draft=draft, draft_layers=draft_layers
    )
    return load_draft_source(config, *_loaded(*target))


def fresh_engine(model, *, isa=None, threads=1, cache_tokens=4096, draft=None, **settings):
    """An engine with an empty cache. Weights are loaded once for each set-up."""
    draft = draft and str(draft)
    config = EngineConfig(model=str(model), cache_tokens=cache_tokens, draft=draft, **settings)
    target = config.model, config.dtype, config.quantize, threads, isa
    source = _draft_source(draft, config.draft_layers, *target)
    return Driver(build_engine(*_loaded(*target), config, source)[0])


def forget_models():
    _loaded.cache_clear()
    _draft_source.cache_clear()
