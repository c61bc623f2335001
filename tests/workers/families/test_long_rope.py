"""LongRoPE's factors are chosen at start-up, by the context that is asked for."""

import numpy as np
import pytest

from instep_core.config import EngineConfig
from instep_workers.startup.build import start_engine
from tests.support.engines import Driver, random_prompt
from tests.support.family_checks import BOUND
from tests.support.gguf_files import TOKENS, convert
from tests.support.models import save_random_model
from tests.support.oracle import load_oracle, oracle_logprobs

ORIGINAL, LONGEST = 64, 256


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    contexts = {"original_max_position_embeddings": ORIGINAL, "max_position_embeddings": LONGEST}
    rope = {
        "rope_type": "longrope",
        "rope_theta": 10000.0,
        "short_factor": [1.0, 1.1, 1.2, 1.5, 2.0, 2.5],
        "long_factor": [1.5, 2.0, 3.0, 4.0, 5.0, 6.0],
    }
    folder = tmp_path_factory.mktemp("phi")
    return save_random_model(
        folder, "phi3", vocab_size=len(TOKENS), rope_parameters=rope, **contexts
    )


def start(model, max_context):
    config = EngineConfig(
        model=str(model), device="cpu", dtype="float32", cache_tokens=512, max_context=max_context
    )
    engine, info = start_engine(config)
    return Driver(engine), info


@pytest.mark.parametrize("gguf", [False, True], ids=["safetensors", "gguf"])
@pytest.mark.parametrize(("asked", "context"), [(None, ORIGINAL), (LONGEST, LONGEST)])
def test_a_full_context_agrees_with_transformers(phi, tmp_path, gguf, asked, context):
    driver, info = start(convert(phi).write(tmp_path / "phi.gguf") if gguf else phi, asked)
    assert info.max_context == context
    prompt = random_prompt(context - 1)
    expected = oracle_logprobs(load_oracle(phi), prompt)
    assert np.abs(driver.prompt_logprobs(prompt) - expected).max() < BOUND


def test_the_engine_id_changes_exactly_where_the_bits_do(phi):
    found = []
    for context in (None, ORIGINAL, ORIGINAL + 1, LONGEST):
        driver, info = start(phi, context)
        found.append((info.engine_id, driver.generate(random_prompt(9)).bits))
    short, long = found[0], found[-1]
    assert found == [short, short, long, long]
    assert short[0] != long[0] and short[1] != long[1]
