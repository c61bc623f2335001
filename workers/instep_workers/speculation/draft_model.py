"""Drafting with a small model that has the target's tokenizer.

It may lag behind the target, since it costs too much to run when its drafts are not wanted. So
each sequence has a mirror: a table whose items are only ever copied from the sequence's own,
without the images, with pages and a prefix cache of its own.
"""

import time
from dataclasses import dataclass, field, replace

from instep_core.config import EngineConfig
from instep_core.messages import Job
from instep_core.sampling import Sampling
from instep_kernels.cache_layers import PAGE_TOKENS
from instep_kernels.ops import Backend, Program
from instep_workers.engine.model_runner import build_batch
from instep_workers.engine.plan import Span, scheduled_span
from instep_workers.engine.scheduler import Scheduler
from instep_workers.engine.sequence import Sequence
from instep_workers.hardware import devices
from instep_workers.kv_cache.items import is_token
from instep_workers.kv_cache.layout import CacheLayout, kv_dtype_for, plan_layout
from instep_workers.kv_cache.profile_run import ProfileRun
from instep_workers.kv_cache.reserve import reserve_cache
from instep_workers.kv_cache.sizing import CacheSize, size_cache
from instep_workers.kv_cache.storage import Storage
from instep_workers.kv_cache.table import PositionTable
from instep_workers.loading.load import LoadedModel
from instep_workers.speculation.drafter import (
    Drafter,
    DraftSampler,
    DraftSource,
    DraftToken,
    TargetCache,
)

_NO_SAMPLING = Sampling(seed=0, max_tokens=0)
# The share of a step's tokens that it reads of a loaded prompt in each: 16 on a CPU.
_PACE = 1 / 16


@dataclass(slots=True)
class _Mirror:
    """The draft model's copy of one of the target's sequences."""

    target: Sequence
    own: Sequence
    copied: int
    """How many of the target's items it has taken."""
    backlog: list[int] = field(default_factory=list)
    """Those of them that its table has yet to be given."""
    paced_length: int = 0
    """Up to this length the table grows by only a little in each step."""


class ModelDrafter(Drafter):
    """A draft model, with a scheduler and a KV cache of its own."""

    def __init__(
        self,
        program: Program,
        sample: DraftSampler,
        storage: Storage,
        size: CacheSize,
        step_tokens: int,
        vocab_size: int,
    ) -> None:
        self._program, self._sample, self.storage = program, sample, storage
        self._max_context, self._vocab_size = size.max_context, vocab_size
        self._scheduler = Scheduler(storage, step_tokens, size.max_running, time.monotonic)
        self._pace = max(int(step_tokens * _PACE), PAGE_TOKENS)
        self._mirrors: dict[str, _Mirror] = {}
        self._in_step: list[_Mirror] = []

    def propose(self, sequences: list[Sequence]) -> list[DraftToken | None]:
        first_round = not sequences[0].table.drafted
        spans = self._catch_up(sequences) if first_round else self._extend(sequences)
        if not spans:
            return [None] * len(sequences)
        try:
            logits = self._program(build_batch(tuple(spans)))[0]
            ready = [self._mirrors[span.seq].target for span in spans if span.outputs]
            drafts = dict(zip(ready, self._sample(logits, ready), strict=True)) if ready else {}
        except Exception:
            # What these spans were to store cannot be trusted, so their mirrors start again.
            for span in spans:
                self._drop(span.seq, keep=False)
            raise
        return [drafts.get(sequence) for sequence in sequences]

    def finish_step(self) -> None:
        for mirror in self._in_step:
            if self._mirrors.get(mirror.own.job.id) is mirror:
                self._settle(mirror)
        self._in_step = []

    def forget(self, job_id: str) -> None:
        self._drop(job_id, keep=True)

    def _drop(self, job_id: str, *, keep: bool) -> None:
        self._mirrors.pop(job_id, None)
        self._scheduler.remove(job_id, keep=keep)

    def _readable(self, items: list[int]) -> list[int]:
        return [item for item in items if is_token(item) and item < self._vocab_size]

    def _catch_up(self, sequences: list[Sequence]) -> list[Span]:
        # After a failure, the first round is asked for again, one sequence at a time.
        for mirror in self._in_step:
            if mirror.own.table.scheduled > mirror.own.table.committed:
                return []
        wanted = {sequence.job.id for sequence in sequences if self._copy_items(sequence)}
        spans = []
        for span in self._scheduler.plan():
            mirror = self._mirrors[span.seq]
            self._in_step.append(mirror)
            if span.seq in wanted and span.end == len(mirror.own.table):
                span = replace(span, outputs=range(span.end - 1, span.end))
            spans.append(span)
        return spans

    def _copy_items(self, target: Sequence) -> bool:
        """Gives the mirror the target's new items. False if it lags, or they no longer fit it."""
        job_id, table = target.job.id, target.table
        mirror = self._mirrors.get(job_id)
        items = self._readable(table.items[mirror.copied if mirror else 0 :])
        earlier = len(mirror.own.table) + len(mirror.backlog) if mirror else 0
        if earlier + len(items) >= self._max_context:
            self._drop(job_id, keep=True)
            return False
        if mirror is None:
            return not items or not self._start_mirror(target, items).backlog
        own, backlog = mirror.own.table, mirror.backlog
        backlog += items
        count = self._pace if len(own) + self._pace < mirror.paced_length else len(backlog)
        own.append(backlog[:count])
        del backlog[:count]
        mirror.copied = len(table)
        return not backlog

    def _start_mirror(self, target: Sequence, items: list[int]) -> _Mirror:
        """Reading a loaded prompt at once would stall streams, which loading it has just spared."""
        namespace, count, paced_length = target.table.namespace, len(items), 0
        if target.loaded:
            paced_length = len(self._readable(target.table.items[: target.cached_tokens]))
            whole = PositionTable(self.storage, items, namespace=namespace)
            first = self._scheduler.cache.match(whole, count - 1).prefix.length + self._pace
            count = first if first < paced_length else count
        job = Job(
            id=target.job.id,
            prompt=tuple(items[:count]),
            sampling=_NO_SAMPLING,
            message_ends=() if target.job.images else target.job.message_ends,
        )
        table = PositionTable(self.storage, items[:count], namespace=namespace)
        own = Sequence(job, table, self._max_context, queued_at=0.0)
        self._scheduler.add(own)
        mirror = _Mirror(target, own, len(target.table), items[count:], paced_length)
        self._mirrors[job.id] = mirror
        return mirror

    def _extend(self, sequences: list[Sequence]) -> list[Span]:
        spans = []
        for sequence in sequences:
            mirror, token = self._mirrors.get(sequence.job.id), sequence.table.items[-1]
            if not mirror or token >= self._vocab_size:
                continue
            at = len(mirror.own.table)
            if at + 1 < self._max_context and mirror.own.table.schedule_draft(token):
                spans.append(scheduled_span(mirror.own, range(at, at + 1), start=at))
        return spans

    def _settle(self, mirror: _Mirror) -> None:
        table = mirror.own.table
        # The target's last token stays uncomputed here too: its logits give the next draft.
        kept = min(table.drafted, len(mirror.target.table) - 1 - mirror.copied)
        table.reject_drafts(table.drafted - max(kept, 0))
        mirror.copied += max(kept, 0)
        self._scheduler.commit(mirror.own)


class DraftModelSource(DraftSource):
    """A draft model's weights."""

    def __init__(
        self, loaded: LoadedModel, backend: Backend, config: EngineConfig, target_vocab_size: int
    ) -> None:
        self._model, self._backend = loaded.model, backend
        kv_dtype = kv_dtype_for(config, on_gpu=devices.on_gpu(backend))
        self._layout: CacheLayout = plan_layout(loaded.cache_layers, kv_dtype)
        self._sample = DraftSampler(backend, target_vocab_size)
        self.own_token_bytes = self._layout.token_bytes

    def profile_runs(self, layout: CacheLayout, config: EngineConfig) -> list[ProfileRun]:
        run = ProfileRun(
            forward=self._model.forward,
            layout=self._layout,
            rows=config.largest_step,
            outputs=config.max_running,
            on_all_ranks=False,
        )
        return [run]

    def start(self, target: TargetCache) -> Drafter:
        config = replace(target.config, max_context=None, snapshot_memory=None, lora_memory=0)
        context = min(target.config.max_context or 0, self._model.max_context)
        size = size_cache(self._layout, config, context, target.free_bytes, target.dedicated)
        memory, storage = reserve_cache(self._backend, self._layout, size)
        program = target.compile_own(self._model.forward, memory)
        return ModelDrafter(
            program, self._sample, storage, size, config.largest_step, self._model.vocab_size
        )
