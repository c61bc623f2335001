from collections import Counter
from dataclasses import replace

import pytest

from instep_router.dispatch.worker_handle import WorkerHandle
from instep_router.requests.choice import ChoiceState
from instep_workers.engine.engine import Engine
from instep_workers.kv_cache.events import KvEvents
from instep_workers.kv_cache.prefix_cache import PrefixCache
from instep_workers.service.command_queue import CommandQueue
from tests.simulator.cluster import FAULTS
from tests.simulator.model import ToyModel
from tests.simulator.scenario import run_seed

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


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_every_answer_equals_its_lone_run_and_nothing_leaks(files, first):
    happened = sum((run_seed(seed, files) for seed in range(first, first + 50)), Counter())
    assert [event for event in (*FAULTS, *OUTCOMES) if not happened[event]] == []


def test_a_seed_replays(files):
    runs = [[run_seed(seed, files) for seed in range(4)] for _ in range(2)]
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


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (a_moved_job_counts_its_answer_as_prompt, "Answer"),
        (a_stream_moves_to_any_fingerprint, "Answer"),
        (a_shared_page_is_not_copied, "Answer"),
        (a_snapshot_is_filed_one_token_early, "Answer"),
        (a_cancelled_job_keeps_its_pages, "leaked|Timeout|KeyError"),
        (a_reservation_holds_nobody_back, "alone|3 times"),
        (evictions_go_unreported, "stayed listed"),
    ],
)
def test_a_planted_bug_is_caught_and_its_seed_named(files, monkeypatch, plant, symptom):
    plant(monkeypatch.setattr)
    with pytest.raises(AssertionError, match=symptom) as failure:
        for seed in range(200):
            run_seed(seed, files)
    assert str(failure.value).endswith(f"python -m tests.simulator {seed}")
