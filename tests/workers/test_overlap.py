"""Steps that are planned while earlier ones run, on a device that is late and may fail."""

import random
from collections import Counter, deque
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
from tokenizers import Tokenizer as Pipeline
from tokenizers.models import WordLevel

from instep_core.config import EngineConfig
from instep_core.errors import DeviceFaultError, DeviceFullError, InvalidRequestError
from instep_core.sampling import ReasoningMarkers, ThinkingBudget
from instep_core.tokenization.tokenizer import Tokenizer
from instep_kernels.cpu.backend import CpuBackend
from instep_workers.check.models.pairs import PAIRS
from instep_workers.engine.engine import Engine
from instep_workers.engine.masks import TokenRules
from instep_workers.loading.load import load_model
from instep_workers.speculation.drafter import Drafter, DraftToken
from instep_workers.speculation.sources import load_draft_source
from instep_workers.speculation.speculator import Speculator
from instep_workers.startup.build import build_engine
from tests.support.engines import GREEDY, SAMPLED, SMALL_VOCAB, Driver, fresh_engine, random_prompt
from tests.support.traffic import CONTEXT, outcome, run_traffic


class LateBackend(CpuBackend):
    """Queues its work, and does it in order only once the host waits for picks."""

    overlaps = True

    def __init__(self):
        super().__init__()
        self.queue = deque()
        self.latest_picks = []
        self.seen = Counter()
        self.before_step = self.before_picks = lambda _: None

    def copy_row(self, *arguments):
        self.queue.append(lambda: CpuBackend.copy_row(self, *arguments))

    def compile(self, forward, cache=None):
        program = super().compile(forward, cache)

        def at_once(batch):
            while self.queue:
                self.queue.popleft()()
            return program(batch)

        def enqueue(batch):
            self.before_step(batch)
            self.seen.update(steps=1, ahead=bool(self.queue), fed=len(batch.fed_rows))
            results, picks = [], self.latest_picks

            def run():
                tokens = batch.tokens.copy()
                tokens[batch.fed_rows] = [max(picks[draw].token, 0) for draw in batch.fed_samples]
                results.extend(x.clone() for x in program(replace(batch, tokens=tokens)))

            self.queue.append(run)
            return [results]

        # The model's forward is a partial. The host waits for each of a drafter's programs.
        return enqueue if isinstance(forward, partial) else at_once

    def start_sampling(self, logits, draws):
        self.latest_picks = picks = []
        self.queue.append(lambda: picks.extend(CpuBackend.sample(self, logits[0], draws)))

        def wait():
            while not picks:
                self.queue.popleft()()
            self.before_picks(draws)
            return picks

        return wait


def late_engine(model, *, stages=None, cache_tokens=4096, **settings):
    backend = LateBackend()
    config = EngineConfig(model=str(model), cache_tokens=cache_tokens, **settings)
    loaded = load_model(config, backend)
    engine = build_engine(loaded, backend, config, load_draft_source(config, loaded, backend))[0]
    if stages:
        engine.runner.steps_in_flight, engine.runner.feeds_sampled = stages, False
    return Driver(engine), backend


def raise_(error):
    raise error


@pytest.mark.parametrize("stages", [None, 3])
@pytest.mark.parametrize("family", ["qwen2", "nemotron_h"])
def test_random_traffic_keeps_its_bits(small_model, family, stages):
    lone, seen = fresh_engine(small_model(family), max_context=CONTEXT), Counter()
    for seed in range(4):
        chance = random.Random(seed)
        driver, backend = late_engine(
            small_model(family),
            stages=stages,
            cache_tokens=CONTEXT,
            step_tokens=(3, 7, 16, 50)[seed],
            max_running=chance.choice((3, 8)),
            snapshot_memory=chance.choice((0, 100_000, 1_000_000)),
        )

        def sometimes_fail(_, engine=driver.engine, chance=chance):
            # Only among several steps, which are then run again: a lone failure ends its job.
            if engine.in_flight and chance.random() < 0.03:
                seen.update(failures=1)
                raise RuntimeError("planted")

        backend.before_step = backend.before_picks = sometimes_fail
        for job_id, expected in run_traffic(driver, lone, chance).items():
            assert outcome(driver.answers[job_id]) == expected, (seed, job_id)
            seen.update(cached=driver.answers[job_id].cached)
        load, storage = driver.engine.load(), driver.engine.storage
        assert load.position_violations_total == 0
        for pool in filter(None, (storage.pages, storage.slots)):
            assert pool.held == pool.leaked() == 0
        seen.update(backend.seen, preempted=load.preemptions_total)
    assert all(seen[path] for path in ("ahead", "cached", "preempted", "failures")), seen
    assert bool(seen["fed"]) == (stages is None)


def test_every_decoding_step_is_planned_ahead_and_none_is_spare(llama):
    driver, backend = late_engine(llama)
    assert (
        driver.generate(random_prompt(9)).bits
        == fresh_engine(llama).generate(random_prompt(9)).bits
    )
    assert backend.seen == {"steps": 24, "ahead": 23, "fed": 23}


class NoRepeats:
    """A grammar that bars every token with the last one's remainder by three."""

    def __init__(self, fails_at=None):
        self.fails_at = fails_at

    def allowed_after(self, answer):
        if len(answer) == self.fails_at:
            raise InvalidRequestError("too complex")
        allowed = np.arange(4096) % 3 != (answer[-1] % 3 if answer else 0)
        return np.packbits(allowed, bitorder="little").view(np.int32)


@pytest.mark.parametrize("grammar", [None, NoRepeats()], ids=["penalties", "grammar"])
def test_penalties_and_grammars_hold_up_no_step(llama, grammar):
    (driver, backend), lone = late_engine(llama), fresh_engine(llama)
    sampling = replace(SAMPLED, presence_penalty=1.5)
    ours, theirs = (
        d.generate(random_prompt(9), sampling, constraint=grammar) for d in (driver, lone)
    )
    assert ours.bits == theirs.bits
    assert not grammar or all((a - b) % 3 for a, b in pairwise(ours.tokens))
    assert backend.seen == {"steps": 24, "ahead": 23, "fed": 23}


def test_forced_and_forbidden_tokens_hold_up_no_step(llama):
    words = WordLevel({f"w{index};": index for index in range(SMALL_VOCAB)}, "w0;")
    tokenizer = Tokenizer(Pipeline(words), {})
    markers = ReasoningMarkers(open="w6;", close="w7;w8;", opened=True)
    sampling = replace(
        SAMPLED,
        logit_bias=((2, 90.0), (4, 60.0), (5, 30.0)),
        stop_token_ids=frozenset({2}),
        min_tokens=7,
        bad_words=((4, 4),),
        thinking_budget=ThinkingBudget(tokens=3, markers=markers, closing=(7, 8)),
    )
    (driver, backend), lone = late_engine(llama), fresh_engine(llama)
    ours, theirs = (
        d.generate((9,), sampling, constraint=TokenRules(sampling, None, tokenizer, SMALL_VOCAB))
        for d in (driver, lone)
    )
    assert ours.bits == theirs.bits and ours.tokens == [4, 5, 4, 7, 8, 4, 5, 2]
    assert backend.seen["fed"] >= 7


@pytest.mark.parametrize("stages", [None, 2])
def test_a_grammar_that_fails_under_a_running_step_fails_alone(llama, stages):
    driver, _ = late_engine(llama, stages=stages)
    failing = driver.answers[driver.submit(random_prompt(9), GREEDY, NoRepeats(fails_at=5))]
    other = driver.generate(random_prompt(7, seed=1))
    assert isinstance(failing.error, InvalidRequestError) and len(failing.tokens) == 5
    assert other.bits == fresh_engine(llama).generate(random_prompt(7, seed=1)).bits


@pytest.mark.parametrize("pair", ["eagle3-dense", "mtp-hybrid", "model-dense"])
def test_drafted_and_overlapped_steps_alternate_with_equal_bits(tmp_path, pair):
    target, draft = PAIRS[pair](tmp_path)
    driver, backend = late_engine(target, draft=str(draft), draft_tokens=3, step_tokens=16)
    chance = random.Random(0)
    driver.engine.speculator._worth_waiting = lambda *_: chance.random() < 0.5
    prompts = [random_prompt(10 + 13 * seed, seed) for seed in range(3)]
    for sampling in (GREEDY, SAMPLED):
        answers = driver.generate_all(prompts, sampling)
        expected = fresh_engine(target).generate_all(prompts, sampling)
        assert [a.bits for a in answers] == [a.bits for a in expected]
    load = driver.engine.load()
    assert backend.seen["fed"] and sum(load.accepted_drafts_total)
    assert load.drafter_failures_total == load.position_violations_total == 0


def test_a_prompt_overlaps_under_a_fixed_depth_of_drafts(llama):
    driver, backend = late_engine(llama, draft="ngram", draft_tokens=2, step_tokens=10)
    driver.generate(random_prompt(50))
    assert backend.seen["ahead"] >= 4 and backend.seen["fed"] <= 1


def test_a_full_batch_of_a_hybrid_model_overlaps_in_whole_steps(small_model):
    driver, backend = late_engine(small_model("nemotron_h"), max_running=24, snapshot_memory=0)
    rows = []
    backend.before_step = lambda batch: rows.append(len(batch.tokens))
    for seed in range(24):
        driver.submit(random_prompt(1, seed), replace(GREEDY, max_tokens=6))
    driver.finish()
    assert rows == [24] * 6 and backend.seen["ahead"] == 5


class Moody(Drafter):
    """Knows the text, but has drafts only at some positions."""

    def __init__(self, text, positions):
        self.text, self.positions = text, positions

    def propose(self, sequences):
        at = len(sequences[0].table)
        return [DraftToken(self.text[at], 0.9) if at in self.positions else None]


@pytest.mark.parametrize(
    ("positions", "overlapped", "accepted"),
    [
        (range(0), range(150, 200), range(1)),
        (range(300), range(4), range(150, 200)),
        (range(100, 300), range(60, 120), range(60, 100)),
    ],
    ids=["never", "always", "later"],
)
def test_steps_overlap_unless_drafts_pay_for_the_wait(llama, positions, overlapped, accepted):
    prompt, sampling, now = random_prompt(4), replace(GREEDY, max_tokens=200), Counter()
    expected = fresh_engine(llama).generate(prompt, sampling)
    driver, backend = late_engine(llama)
    built, drafter = driver.engine, Moody([*prompt, *expected.tokens], positions)
    speculator = Speculator(
        drafter, fixed_depth=None, drafts_per_step=16, overlaps=True, clock=now.total
    )
    driver = Driver(Engine(built.runner, built.storage, built.limits, speculator))
    backend.before_picks = lambda requests: now.update(device=10 + len(requests))
    answer = driver.answers[driver.submit(prompt, sampling)]
    while driver.engine.busy:
        driver.step()
        now.update(host=0 if driver.engine.in_flight else 3)
    assert answer.bits == expected.bits
    assert backend.seen["fed"] in overlapped and answer.accepted in accepted


def test_stages_share_the_sequences(llama):
    driver, backend = late_engine(llama, stages=2)
    sizes, in_flight = Counter(), driver.engine.in_flight
    backend.before_step = lambda batch: sizes.update([(len(batch.spans), len(in_flight))])
    driver.generate_all([random_prompt(5, seed) for seed in range(6)])
    assert sizes[3, 1] >= 2 * 22


def test_running_out_of_memory_preempts_and_changes_no_answer(llama):
    prompts = [random_prompt(70, seed) for seed in range(4)]
    driver, backend = late_engine(llama)
    backend.before_step = lambda batch: len(batch.tokens) > 20 and raise_(DeviceFullError("full"))
    answers = driver.generate_all(prompts)
    assert driver.engine.load().preemptions_total > 0
    assert [a.bits for a in answers] == [a.bits for a in fresh_engine(llama).generate_all(prompts)]


def test_a_job_that_never_fits_fails_alone(llama):
    driver, backend = late_engine(llama)
    backend.before_step = lambda batch: 50 in batch.positions and raise_(DeviceFullError("full"))
    long, short = driver.generate_all([random_prompt(70), random_prompt(5, seed=1)])
    assert isinstance(long.error, DeviceFullError)
    assert short.bits == fresh_engine(llama).generate(random_prompt(5, seed=1)).bits


@pytest.mark.parametrize("stages", [None, 1])
def test_a_device_fault_stops_the_engine(llama, stages):
    driver, backend = late_engine(llama, stages=stages)
    backend.before_picks = lambda _: raise_(DeviceFaultError("illegal address"))
    with pytest.raises(DeviceFaultError):
        driver.generate(random_prompt(5))
