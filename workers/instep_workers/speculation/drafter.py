"""The interfaces that every kind of drafter implements, and their sampler."""

import math
from collections.abc import Collection, Mapping
from collections.abc import Sequence as Several
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple, Protocol

import numpy as np
import torch

from instep_core.config import EngineConfig
from instep_kernels.cache_layers import CacheLayer, CacheMemory
from instep_kernels.handles import Act
from instep_kernels.ops import Backend, Compile
from instep_kernels.sampling import SampleRequest
from instep_workers.engine.sampling import sample_request_at
from instep_workers.engine.sequence import Sequence
from instep_workers.kv_cache.layout import CacheLayout
from instep_workers.kv_cache.profile_run import ProfileRun
from instep_workers.layers.decoder import ForwardContext

# Finite, since the sampler takes anything else for a damaged model.
NEVER = -1e30


class DraftToken(NamedTuple):
    token: int
    confidence: float
    """From 0 to 1. It need only rise with the chance of acceptance: that is then measured."""


class Drafter(Protocol):
    """Proposes draft tokens for one engine, one token for each sequence in each round."""

    cheap: bool = False
    """Whether a round costs next to nothing, so that only the rows of its drafts need weighing."""

    def propose(self, sequences: list[Sequence]) -> list[DraftToken | None]:
        """The token after each table's last item, or None if it has no proposal.

        That item is scheduled and not yet computed. If `table.drafted`, it is this drafter's
        previous draft in the same step. An exception switches the drafter off for the job that
        causes it.
        """

    def finish_step(self) -> None:
        """The target has verified this step's drafts, and the tables hold the outcome."""
        return

    def forget(self, job_id: str) -> None:
        return

    def keep_answer(self, sequence: Sequence) -> None:
        """The sequence has ended, and later ones of its cache namespace may draw on it."""
        return

    def forget_answers(self) -> None:
        """The cache was reset."""
        return


@dataclass(frozen=True, slots=True, kw_only=True)
class TargetCache:
    """The target model's cache, and what it leaves to a drafter."""

    memory: CacheMemory
    config: EngineConfig
    """With the cache's size and the context resolved."""
    free_bytes: int
    """What is left for a cache of the drafter's own."""
    dedicated: bool
    """Whether that is a GPU's, and so for nothing else."""
    compile: Compile
    """For programs that use the target's weights or pages, which its last stage runs together."""
    compile_own: Compile
    """For a model with its own weights and cache, which this rank runs alone."""


class DraftSource(Protocol):
    """A drafter's weights, which several engines can share."""

    cache_layers: Several[CacheLayer] = ()
    """Layers that live in the target's pages, and so are always in step with them."""
    checksums: Mapping[str, str] = MappingProxyType({})
    """Of the weights that fill those layers, as far as this rank has worked them out."""
    own_token_bytes: int = 0
    """What a token takes in a cache of the drafter's own."""
    taps: Collection[int] = ()
    """The layers whose inputs `follow` reads, beside the last layer's output."""

    def follow(self, ctx: ForwardContext, hidden: Several[Act]) -> None:
        """Fills `cache_layers` at the end of each of the target's passes.

        `hidden` has each layer's input, then the last layer's output.
        """
        return

    def profile_runs(self, layout: CacheLayout, config: EngineConfig) -> Several[ProfileRun]:
        """The programs that `start` compiles. `layout` is that of the target's cache."""
        return ()

    def start(self, target: TargetCache) -> Drafter: ...


def target_share(free_bytes: int, layout: CacheLayout, draft: DraftSource | None) -> int:
    """The bytes for the target's cache, if a drafter's own is to hold as many tokens."""
    drafter_bytes = draft.own_token_bytes if draft else 0
    return free_bytes * layout.token_bytes // (layout.token_bytes + drafter_bytes)


class DraftSampler:
    """Samples a drafter's logits with the target's options and noise, so that they agree."""

    def __init__(self, backend: Backend, vocab_size: int, token_ids: torch.Tensor | None = None):
        """`token_ids` has the target's id for each of the drafter's logits, if they differ."""
        self._backend = backend
        self._vocab_size = vocab_size
        self._token_ids = None if token_ids is None else token_ids.numpy()
        self._device_ids: torch.Tensor | None = None

    def __call__(self, logits: torch.Tensor, sequences: list[Sequence]) -> list[DraftToken]:
        requests = [sample_request_at(sequence, len(sequence.table) - 1) for sequence in sequences]
        for request in requests:
            request.alternatives = 0
        # A head's own vocabulary is several times smaller, and so quicker to sample.
        own_ids = self._token_ids if all(map(_ignores_ids, requests)) else None
        samples = self._backend.sample(
            self.in_target_ids(logits) if own_ids is None else logits, requests
        )
        if any(sample.token < 0 for sample in samples):
            raise FloatingPointError("the drafter's logits are not finite")
        return [
            DraftToken(token if own_ids is None else int(own_ids[token]), math.exp(logprob))
            for token, logprob, _ in samples
        ]

    def in_target_ids(self, logits: torch.Tensor) -> torch.Tensor:
        if self._token_ids is None and logits.shape[1] == self._vocab_size:
            return logits
        if not logits.is_cpu:
            return self._widened_on_device(logits)
        # In numpy, since torch would wake threads of its own beside the kernels'.
        wide = np.full((len(logits), self._vocab_size), NEVER, np.float32)
        if self._token_ids is None:
            # Two models with one tokenizer may pad their embeddings differently.
            shared = min(logits.shape[1], self._vocab_size)
            wide[:, :shared] = logits.numpy()[:, :shared]
        else:
            wide[:, self._token_ids] = logits.numpy()
        return torch.from_numpy(wide)

    def _widened_on_device(self, logits: torch.Tensor) -> torch.Tensor:
        if self._device_ids is None:
            shared = np.arange(min(logits.shape[1], self._vocab_size))
            ids = shared if self._token_ids is None else self._token_ids
            self._device_ids = torch.as_tensor(ids, dtype=torch.int64, device=logits.device)
        wide = logits.new_full((len(logits), self._vocab_size), NEVER)
        return wide.index_copy_(1, self._device_ids, logits[:, : len(self._device_ids)])


def _ignores_ids(request: SampleRequest) -> bool:
    """Noise, biases, penalties and grammars all go by the target's token ids."""
    return request.allowed is None and not (
        request.temperature or request.logit_bias or request.prompt or request.answer
    )
