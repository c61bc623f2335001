"""Draft heads (Eagle3, MTP, assistants), which draft from the target's hidden states.

The target's own pass stores a feature for each position p, and the head's keys and values for p
from feature p - 1 and item p. So a page depends on no later item, and a head is exactly as far on
as the target, whatever the cache, the chunks or the images.
"""

from abc import abstractmethod
from collections.abc import Sequence as Several
from dataclasses import replace

import torch

from instep_core.config import EngineConfig
from instep_kernels.cache_layers import CacheMemory, RowLayer
from instep_kernels.handles import Act
from instep_kernels.ops import Ops, Program
from instep_workers.engine.model_runner import build_batch
from instep_workers.engine.plan import Span, scheduled_span
from instep_workers.engine.sequence import Sequence
from instep_workers.kv_cache.layout import CacheLayout
from instep_workers.kv_cache.profile_run import ProfileRun
from instep_workers.layers.decoder import ForwardContext
from instep_workers.speculation.drafter import Drafter, DraftSource, DraftToken, TargetCache


class DraftHead(DraftSource):
    """A small network over the target's hidden states, whose cache lies in the target's pages."""

    def __init__(self, feature_size: int) -> None:
        self.features = RowLayer(feature_size)

    @abstractmethod
    def predict(self, ctx: ForwardContext, feature: Act) -> tuple[Act, Act]:
        """From each token and the feature before it, to scores and the predicted next feature."""

    @abstractmethod
    def sample(self, scores: torch.Tensor, sequences: list[Sequence]) -> list[DraftToken]: ...

    def span_of(self, sequence: Sequence) -> Span:
        """The last item. Its page is private, and the target's pass overwrites what is stored."""
        last = len(sequence.table) - 1
        return scheduled_span(sequence, range(0), start=last)

    def view_of(self, memory: CacheMemory) -> CacheMemory:
        return memory

    def profile_runs(self, layout: CacheLayout, config: EngineConfig) -> list[ProfileRun]:
        rows = min(config.max_running, config.largest_step)
        first = ProfileRun(
            forward=self._first_round, layout=layout, rows=rows, outputs=0, view=self.view_of
        )
        later = replace(first, forward=self._later_round, input_widths=[self.features.width])
        return [first, later]

    def start(self, target: TargetCache) -> Drafter:
        memory = self.view_of(target.memory)
        return _HeadDrafter(
            self,
            first=target.compile(self._first_round, memory),
            later=target.compile(self._later_round, memory),
        )

    def _first_round(self, ops: Ops) -> Several[Act]:
        return self.predict(ForwardContext(ops), ops.previous_rows(self.features))

    def _later_round(self, ops: Ops) -> Several[Act]:
        return self.predict(ForwardContext(ops), ops.input(0, self.features.width))


class _HeadDrafter(Drafter):
    def __init__(self, head: DraftHead, *, first: Program, later: Program) -> None:
        self._head, self._first, self._later = head, first, later
        self._features: dict[Sequence, torch.Tensor] = {}

    def propose(self, sequences: list[Sequence]) -> list[DraftToken | None]:
        batch = build_batch(tuple(map(self._head.span_of, sequences)))
        # A head takes no adapter, and on a GPU a batch that names any would need other graphs.
        batch = replace(batch, adapter_slots=batch.adapter_slots[:0])
        if sequences[0].table.drafted:
            own = torch.stack([self._features[sequence] for sequence in sequences])
            scores, features = self._later(
                replace(batch, inputs=(own.numpy() if own.is_cpu else own,))
            )
        else:
            scores, features = self._first(batch)
        drafts = self._head.sample(scores, sequences)
        # Only now, so that a round that failed can be asked for again.
        self._features.update(zip(sequences, features.clone(), strict=True))
        return list(drafts)

    def finish_step(self) -> None:
        self._features.clear()
