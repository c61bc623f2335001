"""SmolLM2-135M, on real text, against transformers."""

from dataclasses import replace
from pydoc_data.topics import topics

import numpy as np
import pytest
from transformers import AutoTokenizer

from tests.support.engines import GREEDY, SAMPLED, forget_models, fresh_engine
from tests.support.models import REAL_MODEL
from tests.support.oracle import load_oracle, oracle_logprobs


@pytest.fixture(scope="module", autouse=True)
def _free_the_weights():
    yield
    forget_models()


@pytest.fixture(scope="module")
def texts():
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    names = ("execmodel", "objects", "exceptions", "import")
    return [tuple(tokenizer.encode(" ".join(topics[name].split()))[:400]) for name in names]


@pytest.fixture(scope="module")
def expected(texts):
    oracle = load_oracle(REAL_MODEL)
    return np.concatenate([oracle_logprobs(oracle, text) for text in texts])


def logprobs(texts, **settings):
    driver = fresh_engine(REAL_MODEL, threads=2, **settings)
    return np.concatenate([driver.prompt_logprobs(text) for text in texts])


def test_float32_matches(texts, expected):
    assert np.abs(logprobs(texts, dtype="float32") - expected).max() < 1e-3


def test_the_default_precision_is_close_on_average(texts, expected):
    assert 0 < np.abs(logprobs(texts) - expected).mean() <= 0.02


def test_q8_0_raises_perplexity_by_under_one_percent(texts, expected):
    quantized = logprobs(texts, quantize="q8_0")
    assert np.abs(quantized - expected).mean() > 0.005, "the weights were not quantised"
    assert np.exp(expected.mean() - quantized.mean()) < 1.01


@pytest.mark.parametrize("sampling", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_alone_cached_and_in_a_crowd(texts, sampling, quantize):
    sampling = replace(sampling, max_tokens=8)
    prompt = texts[0][:70]
    driver = fresh_engine(REAL_MODEL, threads=2, quantize=quantize)
    alone, cached = driver.generate(prompt, sampling), driver.generate(prompt, sampling)
    driver = fresh_engine(REAL_MODEL, threads=2, quantize=quantize, step_tokens=64)
    *_, crowded = driver.generate_all([*(texts[1][i : i + 5] for i in range(15)), prompt], sampling)
    assert (alone.cached, cached.cached) == (0, len(prompt) - 1)
    assert driver.engine.load().steps_total < 2 * sampling.max_tokens
    assert alone.bits == cached.bits == crowded.bits
