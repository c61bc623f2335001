import json
import random
import re
import threading
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from llguidance import grammar_from

from instep_core.checkpoint.model_files import resolve_model
from instep_core.config import EngineConfig
from instep_core.errors import EngineError, InvalidRequestError
from instep_core.messages import Cancel, Job
from instep_core.tokenization.tokenizer import Tokenizer, load_tokenizer
from instep_workers.engine.engine import Engine
from instep_workers.engine.grammar import GrammarCompiler
from instep_workers.worker import Worker
from tests.support.engines import GREEDY, SAMPLED, fresh_engine
from tests.support.gguf_files import convert
from tests.support.grammar_walks import allowed
from tests.support.tokenizer_styles import STYLES, save_tokenizer

NUMBER = {"type": "integer", "minimum": 0, "maximum": 999}
THREE_INTEGERS = grammar_from(
    "json_schema",
    json.dumps(
        {
            "type": "object",
            "properties": dict.fromkeys("abc", NUMBER),
            "required": list("abc"),
            "additionalProperties": False,
            "x-guidance": {"whitespace_flexible": False},
        }
    ),
)
WORDS = grammar_from("regex", "((red|tea|café) ){30}")


def walk(constraint, ends, rng, most=60):
    answer = []
    while len(answer) < most and not ends.intersection(answer):
        answer.append(rng.choice(allowed(constraint, answer)))
    return answer


@pytest.fixture(scope="module")
def compiler(tokenizer):
    return GrammarCompiler(tokenizer, tokenizer.size)


@pytest.fixture(scope="module")
def ending(tokenizer):
    def sampling(base=SAMPLED, **options):
        return replace(base, max_tokens=120, stop_token_ids=tokenizer.end_token_ids, **options)

    return sampling


@pytest.mark.parametrize("style", STYLES[1:])
def test_forced_text_is_spelled_exactly_by_every_kind_of_tokenizer(tmp_path, style):
    tokenizer = load_tokenizer(save_tokenizer(tmp_path, style))
    text = f"red  cafe\u0301 🙂{tokenizer.named_tokens['eos_token']}"
    grammar = grammar_from("lark", f"start: {json.dumps(text, ensure_ascii=False)}")
    constraint = GrammarCompiler(tokenizer, tokenizer.size).constraint(grammar)
    *tokens, end = walk(constraint, tokenizer.end_token_ids, random.Random(0))
    assert b"".join(map(tokenizer.token_bytes, tokens)).decode() == text
    assert end in tokenizer.end_token_ids and not tokenizer.special_ids.intersection(tokens)


def test_going_back_over_tokens_that_are_named_by_id(compiler):
    tokens = list(range(1000, 1040))
    constraint = compiler.constraint("start: " + " ".join(f"<[{token}]>" for token in tokens))
    for length in [*range(40), *range(3, 40), *range(20)]:
        assert list(allowed(constraint, tokens[:length])) == [tokens[length]]


def test_padding_is_never_allowed_and_every_end_token_is(tmp_path):
    plain = load_tokenizer(save_tokenizer(tmp_path, "qwen3"))
    tokenizer = Tokenizer(
        plain._pipeline, plain.named_tokens, [plain.special_tokens["<|endoftext|>"]]
    )
    ends = sorted(tokenizer.end_token_ids)
    compiler = GrammarCompiler(tokenizer, tokenizer.size + 100)
    anything = compiler.constraint(grammar_from("regex", "(?s:.+)"))
    assert len(anything.allowed_after([])) * 32 >= tokenizer.size + 100
    assert max(allowed(anything, [])) < tokenizer.size
    assert not tokenizer.special_ids.intersection(allowed(anything, []))

    one_word, word = compiler.constraint(grammar_from("regex", "red")), tokenizer.encode("red")
    assert len(ends) == 2
    assert allowed(one_word, word) == ends
    assert allowed(one_word, word + ends) == ends, "with ignore_eos the answer goes on"


@pytest.mark.parametrize(
    "grammar",
    [
        THREE_INTEGERS,
        grammar_from("json_schema", '{"type": "array", "items": {"maxLength": 3}}'),
        grammar_from("lark", 'start: (word "!")+\nword[max_tokens=2]: /[ab]{0,3}/'),
        grammar_from("lark", "start: (word /[0-9]/)+\nword[lazy]: /[ab]{0,3};/"),
    ],
    ids=["integers", "array", "no rollback", "lazy"],
)
def test_a_mask_does_not_depend_on_earlier_questions(tokenizer, compiler, grammar):
    rng, ends = random.Random(0), tokenizer.end_token_ids
    answers = [walk(compiler.constraint(grammar), ends, rng, 24) for _ in range(4)]
    used = compiler.constraint(grammar)
    for _ in range(150):
        answer = rng.choice(answers)
        prefix = answer[: rng.randint(0, len(answer))] + rng.choice([[], [], [500, 501]])
        fresh = compiler.constraint(grammar)
        assert np.array_equal(used.allowed_after(prefix), fresh.allowed_after(prefix))


def test_concurrent_schemas_with_drafts_are_valid_and_exact(
    text_model, tokenizer, compiler, ending
):
    # The prompt tempts the drafter with text that the schema allows, and with text that it forbids.
    prompt = tokenizer.encode('{"a":1,"b":2,"c":3} {"a":"x","b":[],"c":no} ' * 2)

    def answers(driver):
        ids = [
            driver.submit(prompt, ending(seed=seed), compiler.constraint(THREE_INTEGERS))
            for seed in range(16)
        ]
        driver.finish()
        return [driver.answers[job_id] for job_id in ids]

    drafted = answers(fresh_engine(text_model, draft="ngram", draft_tokens=4))
    plain = answers(fresh_engine(text_model))
    assert [answer.bits for answer in drafted] == [answer.bits for answer in plain]
    for answer in drafted:
        value = json.loads(tokenizer.decode(answer.tokens))
        assert answer.finish == "stop" and list(value) == list("abc")
        assert all(type(number) is int for number in value.values())
    assert sum(a.accepted for a in drafted) > 0 and sum(a.rejected for a in drafted) > 0


def test_preemption_and_resuming_change_no_bit(text_model, tokenizer, compiler, ending):
    prompts = [tokenizer.encode(f"{index} red tea " * 8) for index in range(4)]

    def generate(driver, prompt, **fields):
        return driver.generate(prompt, ending(), constraint=compiler.constraint(WORDS), **fields)

    roomy = fresh_engine(text_model)
    expected = [generate(roomy, prompt) for prompt in prompts]
    assert re.fullmatch("((red|tea|café) ){30}", tokenizer.decode(expected[0].tokens))

    tight = fresh_engine(text_model, cache_tokens=256, draft="ngram", draft_tokens=4)
    ids = [tight.submit(prompt, ending(), compiler.constraint(WORDS)) for prompt in prompts]
    tight.finish()
    assert tight.engine.load().preemptions_total > 0
    assert [tight.answers[job_id].bits for job_id in ids] == [one.bits for one in expected]

    tokens, scores, finish = expected[0].bits
    rest = generate(fresh_engine(text_model), prompts[0], generated=tuple(tokens[:11]))
    assert rest.bits == (tokens[11:], scores[11:], finish)


LINK = 0


def linked_worker(text_model):
    config = EngineConfig(model=str(text_model), cache_tokens=1024, threads=1)
    worker = Worker(config, lease_seconds=3600)
    assert worker.connect() == LINK
    return worker


@pytest.fixture(scope="module")
def worker(text_model):
    worker = linked_worker(text_model)
    yield worker
    worker.close()


def progress_until_end(worker, last):
    reported = []
    for _ in range(600):
        report = worker.receive(LINK, 0.1)
        reported += report.progress
        if any(p.id == last and (p.finish or p.error) for p in reported):
            return reported, report.load
    raise AssertionError(f"{last} never ended")


def test_jobs_go_on_while_a_grammar_compiles(worker, tokenizer, ending, monkeypatch):
    release, compile_now = threading.Event(), GrammarCompiler.constraint

    def slowly(compiler, grammar):
        assert release.wait(60)
        return compile_now(compiler, grammar)

    monkeypatch.setattr(GrammarCompiler, "constraint", slowly)
    job = Job(id="dropped", prompt=(5, 6), sampling=ending(grammar=THREE_INTEGERS))
    worker.send(LINK, [job, replace(job, id="held"), Job(id="plain", prompt=(5,), sampling=GREEDY)])
    reported, load = progress_until_end(worker, "plain")
    assert {progress.id for progress in reported} == {"plain"} and load.waiting == 2

    worker.send(LINK, [Cancel("dropped")])
    release.set()
    reported, load = progress_until_end(worker, "held")
    assert {progress.id for progress in reported} == {"held"} and load.waiting == 0
    assert list(json.loads(tokenizer.decode(t for p in reported for t in p.tokens))) == list("abc")


def test_a_quick_grammar_starts_in_the_step_of_the_jobs_that_came_with_it(
    worker, ending, monkeypatch
):
    compile_now, step, submitted = GrammarCompiler.constraint, Engine.step, []

    def late(compiler, grammar):
        time.sleep(0.05)
        return compile_now(compiler, grammar)

    def recording(engine):
        submitted.append(set(engine.scheduler.waiting))
        return step(engine)

    monkeypatch.setattr("instep_workers.worker._QUICK_GRAMMAR_SECONDS", 60)
    monkeypatch.setattr(GrammarCompiler, "constraint", late)
    monkeypatch.setattr(Engine, "step", recording)
    job = Job(id="quick", prompt=(5, 6), sampling=ending(grammar=THREE_INTEGERS))
    worker.send(LINK, [job, Job(id="plain", prompt=(7,), sampling=replace(GREEDY, max_tokens=1))])
    progress_until_end(worker, "quick")
    assert len(next(filter(None, submitted))) == 2


def test_a_bad_grammar_fails_only_its_own_job(worker, ending):
    bad = Job(id="bad", prompt=(5,), sampling=ending(grammar="start: <no_such_token>"))
    worker.send(LINK, [bad, Job(id="good", prompt=(5,), sampling=ending(grammar=THREE_INTEGERS))])
    reported, _ = progress_until_end(worker, "good")
    (error,) = (progress.error for progress in reported if progress.id == "bad")
    assert isinstance(error, InvalidRequestError) and "no_such_token" in str(error)
    assert reported[-1].finish == "stop"


def test_a_gguf_files_vocabulary_serves_too(text_model, ending, tmp_path):
    path = tmp_path / "model.gguf"
    convert(text_model).write(path, "Q8_0")
    tokenizer = load_tokenizer(resolve_model(str(path)))
    sampling = replace(
        ending(grammar=WORDS), stop_token_ids=tokenizer.end_token_ids, max_tokens=300
    )
    with closing(linked_worker(path)) as worker:
        worker.send(LINK, [Job(id="job", prompt=(5,), sampling=sampling)])
        reported, _ = progress_until_end(worker, "job")
    text = tokenizer.decode(token for progress in reported for token in progress.tokens)
    assert re.fullmatch("((red|tea|café) ){30}", text)


def test_a_panic_ends_the_reports_that_say_the_worker_is_alive(text_model, monkeypatch):
    def panic(_):
        raise BaseException("panicked")

    with closing(linked_worker(text_model)) as worker:
        monkeypatch.setattr(Engine, "step", panic)
        worker.receive(LINK, 0)  # A link's first report never waits.
        worker.send(LINK, [Job(id="job", prompt=(5,), sampling=GREEDY)])
        with pytest.raises(EngineError, match="panicked"):
            worker.receive(LINK, 5)
