"""A head in training: its loss, its optimisers and its score."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from instep_core.errors import EngineError
from instep_workers.training.examples import Example, next_batch
from instep_workers.training.head import TrainableHead
from instep_workers.training.muon import Muon
from instep_workers.training.teacher import Teacher

DEPTH = 3

DRAFT_VOCAB_SIZE = 8192
_BATCH_CHAINS = 1280
_LOGIT_ROWS = 256
_MATRIX_RATE = 0.025
_NORM_RATE = 0.01
_WARM_UP_STEPS = 8
_DEPTH_DECAY = 0.6


@dataclass(frozen=True, slots=True)
class HeldOutAcceptance:
    """The acceptance rates that greedy serving with DEPTH drafts a step would measure."""

    by_position: tuple[float, ...]
    """The share of steps that keep their first draft, their second, and so on."""

    @property
    def tokens_per_step(self) -> float:
        return 1 + sum(self.by_position)

    def __str__(self) -> str:
        shares = ", ".join(f"{share:.0%}" for share in self.by_position)
        return f"{self.tokens_per_step:.2f} tokens a step (drafts accepted: {shares})"


class Student:
    """The trainer of one draft head: its weights, optimisers and progress."""

    def __init__(
        self, teacher: Teacher, examples: Sequence[Example], saved: Mapping[str, Any] | None
    ) -> None:
        self._examples = examples
        self._embeddings = teacher.embeddings()
        self._dtype = torch.bfloat16 if has_bfloat16() else torch.float32
        self.head = head = TrainableHead(
            teacher.hidden_size, min(DRAFT_VOCAB_SIZE, teacher.vocab_size)
        )
        self._muon = Muon([p for p in head.parameters() if p.ndim == 2], self._dtype)
        self._adam = torch.optim.Adam([p for p in head.parameters() if p.ndim == 1])
        if saved:
            head.load_state_dict(saved["head"])
            self._adam.load_state_dict(saved["adam"])
            self._muon.momenta = saved["muon"]
        else:
            vocabulary = _likeliest_tokens(examples, teacher.vocab_size, len(head.vocabulary))
            head.initialize(examples, vocabulary, teacher.output_matrix(vocabulary))
        self.steps: int = saved["steps"] if saved else 0
        self.seen: int = saved["seen"] if saved else 0
        self._output = head.output.to(self._dtype)
        self._draft_ids = torch.full((teacher.vocab_size,), -1)
        self._draft_ids[head.vocabulary] = torch.arange(len(head.vocabulary))

    def state(self) -> dict[str, Any]:
        return {
            "head": self.head.state_dict(),
            "adam": self._adam.state_dict(),
            "muon": self._muon.momenta,
            "steps": self.steps,
            "seen": self.seen,
        }

    def learn(self, done: float) -> None:
        """One step. `done` is the share of the training time that has passed."""
        batch = next_batch(self._examples, self.seen, _BATCH_CHAINS)
        # Each draft position costs as much as the first, so later ones join once it has learnt.
        depth = 1 if done < 0.4 else 2 if done < 0.7 else DEPTH
        states = self._unroll(batch, depth)
        gradients = [
            self._gradient(state, batch, step) * _DEPTH_DECAY**step
            for step, state in enumerate(states)
        ]
        self.head.zero_grad()
        torch.autograd.backward(states, gradients)
        if not torch.nn.utils.clip_grad_norm_(self.head.parameters(), 1.0).isfinite():
            raise EngineError(
                f"The gradients of step {self.steps + 1} are not finite, so the run stops at its "
                "last save. The model or its saved answers may be damaged; try a new --output."
            )
        self.steps, self.seen = self.steps + 1, self.seen + len(batch)
        pace = min(1, self.steps / _WARM_UP_STEPS) * min(1, (1 - done) / 0.8)
        self._muon.step(_MATRIX_RATE * pace)
        self._adam.param_groups[0]["lr"] = _NORM_RATE * pace
        self._adam.step()

    @torch.no_grad()
    def score(self, examples: Sequence[Example]) -> HeldOutAcceptance:
        kept = []
        for example in examples:
            hits = []
            for step, state in enumerate(self._unroll([example], DEPTH)):
                drafts = self.head.vocabulary[(state.to(self._dtype) @ self._output.T).argmax(1)]
                answer = example.tokens[-len(example.likely) :]
                hits.append(drafts == _ahead(answer, step, fill=-1))
            runs = torch.stack(hits).cumprod(0).sum(0).tolist()
            # Serving skips the places that accepted drafts cover, which are the easier ones.
            chain = 0
            while chain < example.chains:
                kept.append(runs[chain])
                chain += 1 + runs[chain]
        return HeldOutAcceptance(
            tuple(sum(n > at for n in kept) / len(kept) for at in range(DEPTH))
        )

    def _unroll(self, batch: Sequence[Example], depth: int) -> list[Tensor]:
        with torch.autocast("cpu", torch.bfloat16, enabled=self._dtype == torch.bfloat16):
            return list(self.head.unroll(batch, self._embeddings, depth))

    @torch.no_grad()
    def _gradient(self, state: Tensor, batch: Sequence[Example], step: int) -> Tensor:
        """Of the cross-entropy with the target's distribution, with respect to `state`.

        Worked out by hand, a few rows at a time, so that the logits stay in the processor's cache.
        """
        ids = self._draft_ids[torch.cat([_ahead(e.likely, step, fill=0) for e in batch])]
        chances = torch.cat([_ahead(e.chances, step, fill=0) for e in batch]) * (ids >= 0)
        pieces = []
        for start in range(0, len(state), _LOGIT_ROWS):
            rows = slice(start, start + _LOGIT_ROWS)
            wanted = chances[rows].to(self._dtype)
            errors = (state[rows].to(self._dtype) @ self._output.T).softmax(1)
            errors.mul_(wanted.sum(1, keepdim=True))
            pieces.append(errors.scatter_add_(1, ids[rows].clamp(min=0), -wanted) @ self._output)
        return torch.cat(pieces).float() / _BATCH_CHAINS


def _ahead(answer: Tensor, step: int, *, fill: int) -> Tensor:
    """From a row for each token of an answer, the row that each chain drafts at `step`."""
    padding = (0, 0) * (answer.ndim - 1) + (0, step)
    return functional.pad(answer, padding, value=fill)[1 + step :]


def _likeliest_tokens(examples: Sequence[Example], vocab_size: int, count: int) -> Tensor:
    mass = torch.zeros(vocab_size)
    for example in examples:
        mass.index_add_(0, example.likely.flatten(), example.chances.flatten())
    return mass.argsort(descending=True, stable=True)[:count].sort().values


def has_bfloat16() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))
