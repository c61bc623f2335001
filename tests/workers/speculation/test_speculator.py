"""Depth, failures and counts, with drafters whose guesses are known."""

import random
from dataclasses import replace

import pytest

from instep_core.errors import ConfigError
from instep_workers.check.models.text import save_blurred_copy, save_target
from instep_workers.engine.engine import Engine
from instep_workers.speculation.cost_model import Acceptance, Allowance, CostCurve
from instep_workers.speculation.drafter import Drafter, DraftToken
from instep_workers.speculation.proposer import Chain, Prices, Proposer
from instep_workers.speculation.speculator import Speculator
from tests.support.engines import GREEDY, SAMPLED, SMALL_VOCAB, Driver, fresh_engine, random_prompt
from tests.support.models import save_small_tokenizer

LONG = replace(GREEDY, max_tokens=200)


class Clock:
    """A machine where reading the weights takes as long as computing five rows."""

    now = 0.0

    def __call__(self):
        return self.now


class Knowing(Drafter):
    """Knows each answer, and gets it right wherever `right(job id, position)` says so."""

    def __init__(self, texts, right, clock):
        self.texts, self.right, self.clock = texts, right, clock

    def propose(self, sequences):
        self.clock.now += 0.5
        guesses = []
        for sequence in sequences:
            at = len(sequence.table)
            token = self.texts[sequence.job.id][at]
            guesses.append(DraftToken(token if self.right(sequence.job.id, at) else token ^ 1, 0.9))
        return guesses


class Looking(Knowing):
    """A cheap drafter, which is sure where it is right."""

    cheap = True

    def propose(self, sequences):
        guesses = []
        for sequence in sequences:
            job_id, at = sequence.job.id, len(sequence.table)
            sure = self.right(job_id, at)
            guesses.append(DraftToken(self.texts[job_id][at] ^ (not sure), 0.98 if sure else 0.05))
        return guesses


def run(model, streams, right=None, depth=None, beside=None):
    """The answers, the simulated time, and the engine's load."""
    prompts = [random_prompt(4, seed) for seed in range(streams)]
    expected = fresh_engine(model, cache_tokens=8192).generate_all(prompts, LONG)
    driver, clock = fresh_engine(model, cache_tokens=8192), Clock()
    if right:
        texts = {f"job{i}": (*prompts[i], *answer.tokens) for i, answer in enumerate(expected)}
        speculator = Speculator(
            Knowing(texts, right, clock),
            beside=beside and Looking(texts, beside, clock),
            fixed_depth=depth,
            drafts_per_step=256,
            clock=clock,
        )
        built = driver.engine
        driver = Driver(Engine(built.runner, built.storage, built.limits, speculator))
    compute = driver.engine.runner.run

    def timed(plan, draws):
        clock.now += 5 + sum(len(span.items) for span in plan)
        return compute(plan, draws)

    driver.engine.runner.run = timed
    answers = driver.generate_all(prompts, LONG)
    assert [answer.bits for answer in answers] == [answer.bits for answer in expected]
    return answers, clock.now, driver.engine.load()


def test_a_fixed_depth_and_the_counts_by_position(llama):
    # After the prompt's step, each step checks three drafts, of which the third is wrong.
    (answer,), _, load = run(llama, 1, lambda _, at: (at - 5) % 3 != 2, depth=3)
    assert load.steps_total == 1 + 66 + 1
    assert load.proposed_drafts_total[:4] == (66, 66, 66, 0)
    assert load.accepted_drafts_total[:4] == (66, 66, 0, 0)
    assert (answer.accepted, answer.rejected) == (132, 66)


def test_depth_grows_while_drafts_hold(llama):
    _, seconds, load = run(llama, 1, lambda *_: True)
    assert load.accepted_drafts_total[20] > 1
    assert seconds < run(llama, 1)[1] / 2.5


def test_catching_up_on_a_prompt_is_not_taken_for_the_cost_of_a_round(llama, monkeypatch):
    guess, delays = Knowing.propose, iter([500])

    def slow_at_first(self, sequences):
        self.clock.now += next(delays, 0)
        return guess(self, sequences)

    monkeypatch.setattr(Knowing, "propose", slow_at_first)
    (answer,), _, _ = run(llama, 1, lambda *_: True)
    assert answer.accepted > 150


def test_a_crowd_does_not_pay_for_a_drafter_that_never_catches_up(llama, monkeypatch):
    def catching_up(self, sequences):
        self.clock.now += 20
        return [None] * len(sequences)

    monkeypatch.setattr(Knowing, "propose", catching_up)
    assert run(llama, 8)[1] / run(llama, 8, lambda *_: True)[1] > 0.95


@pytest.mark.parametrize(
    ("streams", "right"),
    [(1, lambda *_: False), (16, lambda *_: False), (16, lambda _, at: at % 2)],
    ids=["misses", "crowd-of-misses", "crowd-half-right"],
)
def test_depth_falls_to_zero_where_drafts_do_not_pay(llama, streams, right):
    assert run(llama, streams)[1] / run(llama, streams, right)[1] > 0.95


def test_a_crowd_seldom_tries_a_drafter_that_does_not_pay(llama, monkeypatch):
    guess, chance = Knowing.propose, random.Random(0)

    def like_a_head(self, sequences):
        self.clock.now += 0.2 * len(sequences)
        return [DraftToken(token, chance.random()) for token, _ in guess(self, sequences)]

    monkeypatch.setattr(Knowing, "propose", like_a_head)
    assert run(llama, 16)[1] / run(llama, 16, lambda *_: chance.random() < 0.5)[1] > 0.98


@pytest.mark.parametrize(
    ("streams", "price", "asked"), [(4, 0.65, 4), (16, 0.65, 0), (16, 0.4, 16)]
)
def test_a_crowd_asks_for_no_drafts_that_would_barely_break_even(streams, price, asked):
    """Seven drafts in ten are expected to hold."""
    proposer = Proposer(Knowing({}, None, Clock()), Clock())
    chains = [Chain(None, proposer, Acceptance(32), 0) for _ in range(streams)]
    assert len(proposer.worth_asking(chains, Prices(0.0, price, streams))) == asked


@pytest.mark.parametrize("lost", [1, 4])
def test_tries_that_always_fail_cost_a_quarter_of_a_percent(lost):
    allowance, tries = Allowance(), 0
    for _ in range(40_000):
        tries += (allowed := allowance.allows(1))
        allowance.record(1, -lost * allowed)
    assert 0.002 < tries * lost / 40_000 < 0.003


def test_one_lucky_draft_promises_no_surplus_in_a_crowd():
    overall = Acceptance(256)
    for index in range(1000):
        overall.record(0.5, hit=index % 5 < 2)
    own = Acceptance(32, overall)
    own.record(0.5, hit=True)
    assert own.chance(0.5) < 0.75 and own.expected_surplus(1.0, 0.75) == 0


def test_a_slow_spell_does_not_rule_a_size_out_for_good():
    curve = CostCurve()
    for rows, seconds in [(1, 10.0), *[(2, 90.0)] * 20, (1, 10.0)]:
        curve.record(rows, seconds)
    assert curve.estimate(1) == (10.0, 10.0)
    for _ in range(150):
        curve.record(1, 10.0)
    assert curve.estimate(1)[1] < 2


def test_each_step_takes_the_likelier_of_two_drafters(llama):
    def early(_, at):
        return at < 100

    _, alone, _ = run(llama, 1, lambda _, at: at >= 100)
    (answer,), both, load = run(llama, 1, lambda _, at: at >= 100, beside=early)
    assert answer.accepted > 150 and both < alone / 2
    assert load.accepted_drafts_total[20] > 0, "a sure drafter gets long chains"


def test_depth_is_each_sequences_own(llama):
    (good, bad), _, _ = run(llama, 2, lambda job_id, _: job_id == "job0")
    assert good.accepted > 120
    assert bad.rejected < 40


def test_a_drafter_that_was_given_up_on_is_tried_again(llama):
    (answer,), _, _ = run(llama, 1, lambda _, at: at > 40)
    assert answer.accepted > 50


def test_a_failing_drafter_is_switched_off_for_that_job_alone(llama, caplog):
    (bad, good), _, load = run(llama, 2, lambda job_id, at: 1 / (job_id != "job0" or at < 20), 2)
    assert load.drafter_failures_total == 1
    assert 0 < bad.accepted < 20 < good.accepted
    assert "switched off for job 'job0'" in caplog.text


@pytest.mark.parametrize("family", ["llama", "mistral", "lfm2", "nemotron_h", "qwen3_5"])
def test_a_model_that_drafts_for_itself_is_never_wrong(tmp_path, family):
    target = save_target(tmp_path, family)
    driver = fresh_engine(target, draft=target, draft_tokens=4, step_tokens=32)
    answers = driver.generate_all([random_prompt(n, n) for n in (3, 70, 40)], SAMPLED)
    assert all(answer.accepted > 8 and answer.rejected == 0 for answer in answers)


def test_a_damaged_draft_model_costs_only_speed(tmp_path):
    target = save_target(tmp_path / "target", "llama")
    damaged = save_blurred_copy(target, tmp_path / "draft", noise=float("nan"))
    driver, prompts = fresh_engine(target, draft=damaged, draft_tokens=2), [(3, 4), (5, 6, 7)]
    answers = driver.generate_all(prompts)
    assert driver.engine.load().drafter_failures_total == 2
    assert [a.bits for a in answers] == [a.bits for a in fresh_engine(target).generate_all(prompts)]


@pytest.mark.parametrize(
    ("size", "word", "words"), [(100, "w", "100 tokens.*211 tokens"), (SMALL_VOCAB, "x", "x0.*w0")]
)
def test_a_draft_model_with_another_tokenizer_is_refused(tmp_path, size, word, words):
    target, draft = (save_target(tmp_path / name, "llama") for name in ("target", "draft"))
    save_small_tokenizer(draft, size, word)
    with pytest.raises(ConfigError, match=words):
        fresh_engine(target, draft=draft)
