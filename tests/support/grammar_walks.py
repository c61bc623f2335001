"""Asks a reply's grammar what it allows, as a worker does."""

import random
from functools import cache

import numpy as np

from instep_router.prompts.chat.formats.description import KEY
from instep_workers.engine.grammar import GrammarCompiler
from tests.support.tool_templates import parse_tokens


@cache
def _compiler(tokenizer):
    return GrammarCompiler(tokenizer, tokenizer.size)


def constraint_for(plan):
    return _compiler(plan.tokenizer).constraint(plan.grammar)


def allowed(constraint, answer):
    bits = np.unpackbits(constraint.allowed_after(answer).view(np.uint8), bitorder="little")
    return np.flatnonzero(bits).tolist()


def accepts(plan, text):
    constraint = constraint_for(plan)
    tokens = [*plan.tokenizer.encode(text), min(plan.tokenizer.end_token_ids)]
    return all(token in allowed(constraint, tokens[:at]) for at, token in enumerate(tokens))


def _closings(layout):
    if layout.reasoning:
        yield layout.reasoning.close
    if layout.calls and (tags := layout.calls.tags):
        yield tags.after_value.partition(KEY)[0]
        yield from (tags.quotes[1] + tags.after_value,) if tags.quotes else ()


def walks(plan, count=8, start="", give_up_after=None):
    """Random replies. Free text is ended by the likeliest way out, so that they finish."""
    tokenizer, constraint = plan.tokenizer, constraint_for(plan)
    exits = [tokenizer.encode(text) for text in ("</think>", "<channel|>", '<|"|>', '"', "'")]
    exits += [tokenizer.encode("\n</parameter>"), [min(tokenizer.end_token_ids)]]
    exits += [tokenizer.encode(text) for text in _closings(plan.output_format)]
    for seed in range(count):
        rng, answer = random.Random(seed), tokenizer.encode(start)
        while not answer or answer[-1] not in tokenizer.end_token_ids:
            assert len(answer) < 5000
            if give_up_after and len(answer) > give_up_after:
                break
            choices = allowed(constraint, answer)
            way_out = rng.choice(exits) if len(choices) > 100 and rng.random() < 0.5 else []
            for token in way_out:
                if token not in allowed(constraint, answer):
                    break
                answer.append(token)
            if not way_out:
                answer.append(rng.choice(choices))
        else:
            yield parse_tokens(plan, answer[:-1])
