"""`min_tokens`, `bad_words` and the thinking budget, which are masks over the answer so far."""

import random
from dataclasses import replace

import pytest
from llguidance import grammar_from

from instep_core.sampling import ReasoningMarkers, ThinkingBudget
from instep_core.tokenization.reasoning import ReasoningCounter
from instep_workers.engine.grammar import GrammarCompiler
from instep_workers.engine.masks import TokenRules
from tests.support.engines import SAMPLED, fresh_engine
from tests.support.grammar_walks import allowed

THINK = ReasoningMarkers(open="<think>", close="</think>")
OPENED = replace(THINK, opened=True)
END = 2


@pytest.fixture(scope="module")
def rules(tokenizer):
    compiler = GrammarCompiler(tokenizer, tokenizer.size)

    def build(sampling):
        grammar = sampling.grammar and compiler.constraint(sampling.grammar)
        return TokenRules(sampling, grammar, tokenizer, tokenizer.size)

    return build


def budget(tokenizer, tokens, markers=OPENED):
    closing = tuple(tokenizer.encode(markers.close))
    return ThinkingBudget(tokens=tokens, markers=markers, closing=closing)


def case(name, tokenizer):
    """A sampling that repeats itself, so that drafts are kept, and a test of its rule's effect."""
    red, tea, cup = tokenizer.encode(" red tea cup")
    biases = ((red, 30.0), (tea, 30.0), (cup, 30.0))
    base = replace(SAMPLED, max_tokens=40, logit_bias=biases, stop_token_ids=frozenset({END}))
    if name == "min_tokens":
        eager = replace(base, logit_bias=(*biases, (END, 60.0)), min_tokens=33)
        return eager, lambda tokens: tokens[33:] == [END]
    if name == "bad_words":
        words = ((red, tea), (cup, cup, red))
        spelled = [tokenizer.decode(word) for word in words]
        banning = replace(base, bad_words=words)
        return banning, lambda tokens: not any(w in tokenizer.decode(tokens) for w in spelled)
    limited = replace(base, thinking_budget=budget(tokenizer, 25))
    if name == "budget":
        return limited, lambda tokens: tokenizer.decode(tokens[25:]).startswith("</think> ")
    lark = 'start: thought " tea"\nthought[lazy]: /(?s:.*)/ "</think>"'
    held = replace(limited, grammar=grammar_from("lark", lark))
    return held, lambda tokens: tokenizer.decode(tokens[25:]) == "</think> tea"


@pytest.mark.parametrize("name", ["min_tokens", "bad_words", "budget", "budget_and_grammar"])
def test_drafts_batches_preemption_and_moving_change_no_bit(text_model, tokenizer, rules, name):
    sampling, holds = case(name, tokenizer)
    prompts = [tokenizer.encode(f"{index} red tea cup " * 9) for index in range(4)]
    lone = fresh_engine(text_model)
    expected = [lone.generate(p, sampling, constraint=rules(sampling)) for p in prompts]
    assert all(holds(answer.tokens) for answer in expected)
    assert not holds(lone.generate(prompts[0], sampling).tokens)

    tight = fresh_engine(text_model, cache_tokens=192, draft="ngram", draft_tokens=4)
    ids = [tight.submit(prompt, sampling, rules(sampling)) for prompt in prompts]
    tight.finish()
    answers = [tight.answers[job_id] for job_id in ids]
    assert [answer.bits for answer in answers] == [answer.bits for answer in expected]
    assert tight.engine.load().preemptions_total > 0
    assert sum(a.accepted for a in answers) > 0 and sum(a.rejected for a in answers) > 0

    tokens, scores, finish = expected[0].bits
    for at in (24, 26):  # Before the budget ends, and inside the forced marker.
        moved = {"generated": tuple(tokens[:at]), "constraint": rules(sampling)}
        rest = fresh_engine(text_model).generate(prompts[0], sampling, **moved)
        assert rest.bits == (tokens[at:], scores[at:], finish)


def test_the_grammar_wins_where_a_rule_would_leave_no_token(text_model, tokenizer, rules):
    [red] = tokenizer.encode("red")
    sampling = replace(
        SAMPLED,
        grammar=grammar_from("lark", 'start: "red"'),
        stop_token_ids=frozenset({END}),
        min_tokens=9,
        bad_words=((red,),),
    )
    answer = fresh_engine(text_model).generate([5], sampling, constraint=rules(sampling))
    assert (tokenizer.decode(answer.tokens), answer.finish) == ("red", "stop")


def test_a_budget_lets_a_character_end_first(tokenizer, rules):
    limited = rules(replace(SAMPLED, thinking_budget=budget(tokenizer, 1)))
    tokens = tokenizer.encode("🦩")
    assert len(tokens) > 1 and limited.allowed_after(tokens[:1]) is None
    assert list(allowed(limited, tokens)) == tokenizer.encode("</")


@pytest.mark.parametrize("written", [" a b", " a\n", " a🦩"])
def test_a_line_break_is_the_last_token_of_a_budget(tokenizer, rules, written):
    [line_break] = tokenizer.encode("\n")
    with_break = replace(budget(tokenizer, 3), line_break=line_break)
    limited, answer = rules(replace(SAMPLED, thinking_budget=with_break)), tokenizer.encode(written)
    assert all(limited.allowed_after(answer[:n]) is None for n in range(len(answer)))
    while limited.allowed_after(answer) is not None:
        [token] = allowed(limited, answer)
        answer.append(int(token))
    assert tokenizer.decode(answer) == f"{written}\n</think>"


def test_a_mask_does_not_depend_on_what_was_asked_before(tokenizer, rules):
    sampling = replace(SAMPLED, thinking_budget=budget(tokenizer, 80, THINK))
    answer = tokenizer.encode("<think>" + " tea" * 80 + "</think> Done.")
    used, chance, forced = rules(sampling), random.Random(0), 0
    for length in chance.sample(range(len(answer)), len(answer)):
        ours, fresh = (one.allowed_after(answer[:length]) for one in (used, rules(sampling)))
        assert ours is fresh is None or (ours == fresh).all()
        forced += ours is not None
    assert forced == len(sampling.thinking_budget.closing)


@pytest.mark.parametrize(
    ("markers", "pieces", "count"),
    [
        (THINK, ["\n", "<", "think", ">", " a", " b", "</", "think", ">", " c"], 2),
        (THINK, ["<", "think", ">", " a", " </", "think", ">", " c", " d"], 2),
        (THINK, ["<", "think", ">", "</", " a", "</"], 3),
        (THINK, [" a", "<", "think", ">", " b"], 0),
        (OPENED, [" a", "</", "think", ">", "<", "think", ">", " b"], 1),
        (
            replace(OPENED, reopens=True),
            [" a", "</", "think", ">", " b", "<", "think", ">", " c"],
            2,
        ),
    ],
)
def test_reasoning_is_counted_however_its_markers_are_split(tokenizer, markers, pieces, count):
    counter = ReasoningCounter(markers, tokenizer)
    state = counter.start
    for [token] in map(tokenizer.encode, pieces):
        state = counter.after(state, token)
    assert state.total == count
