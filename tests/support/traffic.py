"""Random requests, cancellations and cache resets, with what each job should answer."""

from dataclasses import replace

from tests.support.engines import GREEDY, SAMPLED, random_prompt, score_bits

CONTEXT = 160
UNPENALISED = replace(SAMPLED, repetition_penalty=1.0, frequency_penalty=0.0)


def random_request(chance):
    """Prompts branch off a few stems at any token, so that they share parts of pages."""
    stem = random_prompt(chance.randint(1, 110), seed=chance.randrange(3))
    prompt = stem + random_prompt(chance.choice((0, 0, 1, 20)), seed=chance.randrange(3, 6))
    sampling = replace(
        chance.choice((GREEDY, GREEDY, SAMPLED, UNPENALISED)),
        max_tokens=chance.choice((0, 1, 5, 30, 60)),
        stop_token_ids=frozenset(chance.sample(range(200), 3)),
        score_prompt=chance.random() < 0.3,
    )
    ends = chance.sample(range(1, len(prompt) + 1), min(len(prompt), chance.choice((0, 2, 12))))
    return prompt, sampling, tuple(sorted(ends))


def outcome(answer, skipped=0):
    assert answer.error is None
    return (
        answer.tokens[skipped:],
        score_bits(answer.scores[skipped:]),
        score_bits(answer.started.prompt_scores),
        answer.finish,
    )


def run_traffic(driver, lone, chance):
    """Returns what each job that was not cancelled should have answered."""
    expected = {}
    for _ in range(30):
        prompt, sampling, ends = random_request(chance)
        lone.engine.reset_cache()
        whole = lone.generate(prompt, sampling)
        # As after another worker's death.
        moved = chance.randrange(len(whole.tokens) or 1) if chance.random() < 0.2 else 0
        job_id = driver.submit(
            prompt,
            sampling,
            message_ends=ends,
            generated=tuple(whole.tokens[:moved]),
            priority=chance.choice((0, 0, -1, 1)),
        )
        expected[job_id] = outcome(whole, skipped=moved)
        for _ in range(chance.choice((0, 0, 1, 3, 20))):
            driver.step()
        live = [job_id for job_id in expected if not driver.answers[job_id].finish]
        if live and chance.random() < 0.15:
            driver.engine.cancel(victim := chance.choice(live))
            del expected[victim]
        if chance.random() < 0.05:
            driver.engine.reset_cache()
    driver.finish()
    return expected
