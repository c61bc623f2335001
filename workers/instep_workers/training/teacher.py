"""The model that a head learns from. Its features are recorded as it writes its answers."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from instep_core.config import EngineConfig
from instep_core.messages import Job, Progress
from instep_core.sampling import Sampling
from instep_kernels.batch import Batch
from instep_kernels.handles import Act
from instep_kernels.ops import Backend, Ops, Program
from instep_kernels.sampling import SampledToken, SampleRequest
from instep_workers.engine.admission import Limits
from instep_workers.engine.engine import Engine
from instep_workers.engine.model_runner import Runner, build_batch
from instep_workers.engine.plan import StepPlan
from instep_workers.hardware import host
from instep_workers.kv_cache.layout import kv_dtype_for, plan_layout
from instep_workers.kv_cache.reserve import reserve_cache
from instep_workers.kv_cache.sizing import size_cache
from instep_workers.layers.decoder import ForwardContext
from instep_workers.loading.load import load_model
from instep_workers.training.examples import Example, Prompt

ANSWER_TOKENS = 192
BATCH_PROMPTS = 64

_ALTERNATIVES = 20
_CACHE_TOKENS = 16384
_PROBE_ROWS = 256


class _FeatureRunner(Runner):
    """A model runner that keeps each job's hidden states."""

    def __init__(self, backend: Backend, program: Program) -> None:
        self._backend = backend
        self._program = program
        self.features: dict[str, torch.Tensor] = {}
        """For each job, a row for each position."""

    def run(self, plan: StepPlan, requests: list[SampleRequest]) -> list[SampledToken]:
        logits, features = self._program(build_batch(plan))
        for span, rows in zip(plan, features.split([len(s.items) for s in plan]), strict=True):
            self.features[span.seq][span.start : span.end] = rows
        return self._backend.sample(logits, requests) if requests else []


class Teacher:
    """The target model, in an engine that records hidden states as it generates."""

    def __init__(self, config: EngineConfig, backend: Backend, end_tokens: frozenset[int]) -> None:
        loaded = load_model(config, backend)
        self._backend = backend
        self._model = model = loaded.model
        self._end_tokens = end_tokens
        self.identity = loaded.identity
        self.vocab_size, self.max_context = model.vocab_size, model.max_context
        self._embed = backend.compile(lambda ops: [model.embed(ForwardContext(ops))])
        self.hidden_size = self._embed(_rows(range(1)))[0].shape[1]
        # Later than Eagle3's usual layers: a short run cannot learn what the last ones compute.
        self.layer_count = count = len(model.layers)
        self.layers = min(2, count // 4), max(0, min(2 * count // 3, count - 2)), count - 1

        layout = plan_layout(loaded.cache_layers, kv_dtype_for(config, on_gpu=False))
        config = replace(config, cache_tokens=_CACHE_TOKENS, max_running=BATCH_PROMPTS)
        size = size_cache(layout, config, model.max_context, host.free_memory())
        memory, storage = reserve_cache(backend, layout, size)
        self._runner = _FeatureRunner(backend, backend.compile(self._forward, memory))
        limits = Limits(
            vocab_size=model.vocab_size,
            max_context=size.max_context,
            step_tokens=config.largest_step,
            max_running=size.max_running,
        )
        self._engine = Engine(self._runner, storage, limits)

    def answer(self, prompts: Sequence[Prompt], temperature: float, seed: int) -> list[Example]:
        """Leaves out answers of one token, which give nothing to draft."""
        # Tokens from the prefix cache would have no features, so each job also has its own salt.
        self._engine.reset_cache()
        updates: dict[str, list[Progress]] = {str(index): [] for index in range(len(prompts))}
        for choice, (name, prompt) in enumerate(zip(updates, prompts, strict=True)):
            sampling = Sampling(
                seed=seed,
                max_tokens=max(1, min(ANSWER_TOKENS, self.max_context - len(prompt))),
                temperature=temperature,
                stop_token_ids=self._end_tokens,
                logprobs=_ALTERNATIVES,
            )
            self._runner.features[name] = torch.empty(
                len(prompt) + sampling.max_tokens, 3 * self.hidden_size, dtype=torch.bfloat16
            )
            self._engine.submit(
                Job(id=name, prompt=prompt, sampling=sampling, choice=choice, cache_salt=name)
            )
        while self._engine.busy:
            for progress in self._engine.step():
                if progress.error:
                    raise progress.error
                updates[progress.id].append(progress)
        examples = [
            _example(prompt, updates[name], self._runner.features.pop(name))
            for name, prompt in zip(updates, prompts, strict=True)
        ]
        return [example for example in examples if example.chains]

    def embeddings(self) -> torch.Tensor:
        table = torch.empty(self.vocab_size, self.hidden_size, dtype=torch.bfloat16)
        for start in range(0, self.vocab_size, _PROBE_ROWS):
            tokens = range(self.vocab_size)[start : start + _PROBE_ROWS]
            table[start : tokens.stop] = self._embed(_rows(tokens))[0]
        return table

    def output_matrix(self, tokens: torch.Tensor) -> torch.Tensor:
        """Those rows of the model's head, times its last norm's weight and some constant.

        They are read off the logits of unit vectors, which works for any architecture and format.
        """
        head = self._backend.compile(
            lambda ops: [self._model.head(ForwardContext(ops), ops.input(0, self.hidden_size))]
        )
        columns = [
            head(replace(_rows([0] * len(units)), inputs=(units.numpy(),)))[0][:, tokens]
            for units in torch.eye(self.hidden_size).split(_PROBE_ROWS)
        ]
        return torch.cat(columns).T.contiguous()

    def _forward(self, ops: Ops) -> list[Act]:
        hidden: list[Act] = []
        logits = self._model.forward(ops, lambda _, states: hidden.extend(states), self.layers)[0]
        return [logits, ops.concat(*(hidden[layer] for layer in self.layers))]


def _rows(tokens: Sequence[int]) -> Batch:
    return Batch(
        tokens=np.array(tokens, np.int32),
        positions=np.arange(len(tokens), dtype=np.int32),
        span_starts=np.array([0, len(tokens)], np.int32),
    )


def _example(prompt: Prompt, updates: list[Progress], features: torch.Tensor) -> Example:
    tokens = [*prompt, *(token for progress in updates for token in progress.tokens)]
    places = [score.alternatives for progress in updates for score in progress.scores]
    return Example(
        tokens=torch.tensor(tokens),
        features=features[: len(tokens) - 1].clone(),
        likely=torch.tensor([[token for token, _ in place] for place in places]),
        chances=torch.tensor([[math.exp(logprob) for _, logprob in place] for place in places]),
    )
