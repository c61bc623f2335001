from collections import Counter
from dataclasses import replace

import pytest

from instep_router.dispatch.worker_handle import WorkerHandle
from instep_router.requests.choice import ChoiceState
from instep_workers.engine.engine import Engine
from instep_workers.kv_cache.events import KvEvents
from instep_workers.kv_cache.prefix_cache import PrefixCache
from instep_workers.kv_transfer import envelope
from instep_workers.kv_transfer.blocks import BlockNames
from instep_workers.kv_transfer.loader import Loader
from instep_workers.kv_transfer.saver import Saver
from instep_workers.service.command_queue import CommandQueue
from tests.simulator.faults import DISK_FAULTS, FAULTS
from tests.simulator.model import ToyModel
from tests.simulator.scenario import LARGE_EVERY, run_seed

LARGE = range(0, 200 * LARGE_EVERY, LARGE_EVERY)
SMALL = [seed for seed in range(600) if seed % LARGE_EVERY]
OUTCOMES = (
    "accepted draft",
    "cached token",
    "cancellation",
    "lost: crash",
    "lost: stall",
    "move",
    "poison",
    "preemption",
    "refusal",
    "run alone",
    "whole answer",
)
TRAVEL_OUTCOMES = (
    *(
        f"token from {source}, {kind}"
        for source in ("host", "disk", "peer")
        for kind in ("full attention", "windows", "hybrid")
    ),
    *(f"{source} block {why}" for source in ("disk", "peer") for why in ("damaged", "missing")),
    *(
        f"{fault} during {task}Task"
        for fault in ("crash", "reset")
        for task in ("Ask", "Load", "Save")
    ),
    "peer's crash during AskTask",
    "peer's crash during LoadTask",
    "peer block late",
    "host block unsaved",
    "disk block unsaved",
    "block left the disk",
    "cancellation while loading",
    "clean stop",
    "declined token",
    "load after a preemption",
    "stream moved with its pages",
    "whole prefill handed over",
)


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_every_answer_equals_its_lone_run_and_nothing_leaks(files, first):
    happened = sum((run_seed(seed, files) for seed in LARGE[first : first + 50]), Counter())
    assert [event for event in (*FAULTS, *OUTCOMES) if not happened[event]] == []


def test_so_it_is_when_pages_travel_and_their_copies_fail(files):
    happened = sum((run_seed(seed, files) for seed in SMALL), Counter())
    assert [event for event in (*DISK_FAULTS, *TRAVEL_OUTCOMES) if not happened[event]] == []


def test_a_tier_that_changes_unheard_is_listed_in_the_end(files):
    assert run_seed(85647, files)


def test_a_seed_replays(files):
    runs = [[run_seed(seed, files) for seed in (*LARGE[:4], *SMALL[:20])] for _ in range(2)]
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][1]


def a_moved_job_counts_its_answer_as_prompt(patch):
    """Positions and noise stay right, so only penalties and grammars notice."""

    def remaining_job(self):
        job = real(self)
        left = replace(job.sampling, max_tokens=job.sampling.max_tokens - len(job.generated))
        return replace(job, prompt=job.prompt + job.generated, generated=(), sampling=left)

    real = ChoiceState.remaining_job
    patch(ChoiceState, "remaining_job", remaining_job)


def a_stream_moves_to_any_fingerprint(patch):
    def can_run(self, ticket):
        return not self.draining if ticket.moved else real(self, ticket)

    real = WorkerHandle.can_run
    patch(WorkerHandle, "can_run", can_run)


def a_shared_page_is_not_copied(patch):
    patch(ToyModel, "copy_page", lambda self, source, destination: None)


def a_snapshot_is_filed_one_token_early(patch):
    real = PrefixCache.keep_snapshot
    patch(
        PrefixCache,
        "keep_snapshot",
        lambda self, table, length, slot: real(self, table, max(length - 1, 1), slot),
    )


def a_cancelled_job_keeps_its_pages(patch):
    def cancel(self, job_id):
        self.scheduler.running.pop(job_id, None)
        real(self, job_id)

    real = Engine.cancel
    patch(Engine, "cancel", cancel)


def a_reservation_holds_nobody_back(patch):
    def ignoring_isolation(real):
        def method(self, *arguments):
            real(self, *arguments)
            self.isolated_job = None

        return method

    for name in ("apply", "step"):
        patch(CommandQueue, name, ignoring_isolation(getattr(CommandQueue, name)))


def evictions_go_unreported(patch):
    patch(KvEvents, "remove_readers", lambda self, lost, group, window: None)


def a_checksum_is_not_verified(patch):
    for kind in envelope._CHECKSUMS:
        patch(envelope, "_CHECKSUMS", envelope._CHECKSUMS | {kind: lambda payload: 0})


def a_block_is_named_without_its_tenant(patch):
    real = BlockNames.__init__
    patch(BlockNames, "__init__", lambda self, scope, _, items: real(self, scope, (), items))


def a_reset_leaves_the_tiers_alone(patch):
    patch(Saver, "clear", lambda self: None)


def a_cancelled_load_keeps_its_pages(patch):
    def forget(self, sequence):
        if wait := self._waits.get(sequence):
            wait.landing.release = lambda: None
        real(self, sequence)

    real = Loader.forget
    patch(Loader, "forget", forget)


@pytest.mark.parametrize(
    ("plant", "seeds", "symptom"),
    [
        (a_moved_job_counts_its_answer_as_prompt, LARGE, "Answer"),
        (a_stream_moves_to_any_fingerprint, LARGE, "Answer"),
        (a_shared_page_is_not_copied, LARGE, "Answer"),
        (a_snapshot_is_filed_one_token_early, LARGE, "Answer"),
        (a_cancelled_job_keeps_its_pages, LARGE, "leaked|spins|KeyError"),
        (a_reservation_holds_nobody_back, LARGE, "alone|3 times"),
        (evictions_go_unreported, LARGE, "stayed listed"),
        (a_checksum_is_not_verified, SMALL, "Answer"),
        (a_block_is_named_without_its_tenant, SMALL, "crossed tenants"),
        (a_reset_leaves_the_tiers_alone, SMALL, "survived a reset"),
        (a_cancelled_load_keeps_its_pages, SMALL, "leaked"),
    ],
)
def test_a_planted_bug_is_caught_and_its_seed_named(files, monkeypatch, plant, seeds, symptom):
    plant(monkeypatch.setattr)
    with pytest.raises(AssertionError, match=symptom) as failure:
        for seed in seeds:
            run_seed(seed, files)
    assert str(failure.value).endswith(f"python -m tests.simulator {seed}")
