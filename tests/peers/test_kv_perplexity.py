"""A q8_0 cache costs SmolLM2-360M under 1% of perplexity, on long passages of real prose."""

from pydoc_data.topics import topics

import numpy as np
import pytest
from transformers import AutoTokenizer

from tests.support.engines import forget_models, fresh_engine

pytestmark = [pytest.mark.peers, pytest.mark.timeout(1800)]

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PASSAGES, TOKENS = ("types", "import", "execmodel", "specialnames"), 1024


def test_q8_0_raises_perplexity_by_under_one_percent():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts = [tuple(tokenizer.encode(" ".join(topics[name].split()))[:TOKENS]) for name in PASSAGES]

    def logprobs(kv_dtype):
        driver = fresh_engine(MODEL, kv_dtype=kv_dtype)
        return np.concatenate([driver.prompt_logprobs(text) for text in texts])

    plain, quantized = logprobs("float16"), logprobs("q8_0")
    forget_models()
    before, after = np.exp(-plain.mean()), np.exp(-quantized.mean())
    moved = np.abs(quantized - plain).mean()
    print(f"{len(plain)} tokens: perplexity {before:.4f} to {after:.4f}; each moved by {moved:.4f}")
    assert moved > 0, "the cache was not quantised"
    assert after < 1.01 * before
