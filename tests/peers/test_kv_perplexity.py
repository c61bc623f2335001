"""What each type of cache costs SmolLM2-360M, on long passages of real prose."""

from pydoc_data.topics import topics

import numpy as np
import pytest
from transformers import AutoTokenizer

from tests.support.engines import forget_models, fresh_engine

pytestmark = [pytest.mark.peers, pytest.mark.timeout(1800)]

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PASSAGES, TOKENS = ("types", "import", "execmodel", "specialnames"), 1024


def test_int16_is_as_close_as_float16_and_q8_0_costs_under_one_percent():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts = [tuple(tokenizer.encode(" ".join(topics[name].split()))[:TOKENS]) for name in PASSAGES]

    def logprobs(kv_dtype):
        driver = fresh_engine(MODEL, kv_dtype=kv_dtype)
        return np.concatenate([driver.prompt_logprobs(text) for text in texts])

    found = {name: logprobs(name) for name in ("float32", "float16", "int16", "q8_0")}
    forget_models()
    perplexity = {name: np.exp(-each.mean()) for name, each in found.items()}
    moved = {name: np.abs(each - found["float32"]).mean() for name, each in found.items()}
    for name, each in found.items():
        print(f"{name}, {len(each)} tokens: {perplexity[name]:.4f}, moved by {moved[name]:.5f}")
    assert 0 < moved["int16"] < moved["float16"] < moved["q8_0"]
    assert perplexity["q8_0"] < 1.01 * perplexity["float32"]
