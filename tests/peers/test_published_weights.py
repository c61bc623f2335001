"""On published weights in float32, instep gives transformers' log-probabilities."""

import gc
from dataclasses import replace
from pydoc_data.topics import topics

import numpy as np
import pytest

from instep_core.checkpoint.model_files import resolve_model
from instep_core.tokenization.tokenizer import load_tokenizer
from tests.support.engines import GREEDY, forget_models, fresh_engine
from tests.support.oracle import load_oracle, oracle_table

pytestmark = [pytest.mark.peers, pytest.mark.timeout(1200)]


@pytest.mark.parametrize(
    "repo", ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"]
)
def test_logprobs_of_prompt_and_answer(repo):
    files = resolve_model(repo)
    prompt = load_tokenizer(files).encode(topics["types"])[:128]
    scoring = replace(GREEDY, max_tokens=4, logprobs=20, score_prompt=True)
    answer = fresh_engine(repo, dtype="float32", cache_tokens=256).generate(prompt, scoring)
    # SmolLM3 takes 12 GB in float32, so only one copy lives at a time.
    forget_models()
    gc.collect()

    tokens = (*prompt, *answer.tokens)
    table = oracle_table(load_oracle(files.folder), tokens[:-1]).numpy()
    scores = (*answer.started.prompt_scores, *answer.scores)
    differences = [
        ours - row[token]
        for row, actual, score in zip(table, tokens[1:], scores, strict=True)
        for token, ours in [(actual, score.logprob), *score.alternatives]
    ]
    worst = np.abs(differences).max()
    print(f"{repo}: {len(differences)} log-probabilities differ by at most {worst:.1e}")
    assert worst < 1e-3
