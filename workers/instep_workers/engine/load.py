"""What an engine tells its routers of its queues, its caches and its work so far."""

from dataclasses import dataclass
from itertools import chain

from instep_core.messages import Load
from instep_workers.engine.image_encoder import ImageEncoder
from instep_workers.engine.scheduler import Scheduler
from instep_workers.engine.speculation_hooks import SpeculationHooks
from instep_workers.engine.transfer_hooks import TransferHooks
from instep_workers.kv_cache.storage import Storage


@dataclass(slots=True)
class Totals:
    steps: int = 0
    computed_tokens: int = 0
    violations: int = 0


def measure_load(
    scheduler: Scheduler,
    storage: Storage,
    totals: Totals,
    now: float,
    *,
    encoder: ImageEncoder | None,
    speculator: SpeculationHooks | None,
    transfer: TransferHooks | None,
) -> Load:
    ready = [sequence for sequence in scheduler.waiting.values() if not sequence.loading]
    sequences = chain(scheduler.running.values(), ready)
    never_admitted = (
        sequence.queued_at
        for sequence in ready
        if sequence.admitted_at is None and not sequence.job.generated
    )
    return Load(
        running=len(scheduler.running),
        waiting=len(scheduler.waiting),
        uncomputed_tokens=sum(sequence.table.unscheduled for sequence in sequences),
        queue_seconds=now - min(never_admitted, default=now),
        pages_in_use=storage.pages.held,
        pages_cached=storage.pages.idle,
        pages_total=storage.pages.size,
        steps_total=totals.steps,
        computed_tokens_total=totals.computed_tokens,
        preemptions_total=scheduler.preemptions,
        position_violations_total=totals.violations,
        snapshot_bytes=storage.slots.kept * storage.slot_bytes if storage.slots else 0,
        missed_tokens_total=tuple(scheduler.missed_tokens.items()),
        encoder_cache_bytes=encoder.cached_bytes if encoder else 0,
        images_encoded_total=encoder.images_encoded if encoder else 0,
        proposed_drafts_total=tuple(speculator.proposed) if speculator else (),
        accepted_drafts_total=tuple(speculator.accepted) if speculator else (),
        drafter_failures_total=speculator.failures if speculator else 0,
        loading=len(scheduler.waiting) - len(ready),
        sources=transfer.sources() if transfer else (),
        prefill_tokens_per_second=scheduler.step_size.prefill_rate,
    )
