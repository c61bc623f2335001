"""Tensors that a model cuts into matrices itself give one rank's bits on several."""

from dataclasses import replace

import pytest

from instep_core.config import EngineConfig
from instep_workers.startup.build import start_engine
from tests.support.engines import SAMPLED, SMALL_VOCAB, Driver, random_prompt
from tests.support.gguf_files import TOKENS, convert
from tests.support.models import save_random_model
from tests.support.mxfp4_models import save_mxfp4_pair

PROMPT, SHORT = random_prompt(30), replace(SAMPLED, max_tokens=4)


def alternating_mxfp4(folder):
    return save_mxfp4_pair(folder, vocab_size=SMALL_VOCAB)[0]


def latent_heads_in_gguf(folder):
    save_random_model(folder / "source", "deepseek_v3", vocab_size=len(TOKENS), qk_nope_head_dim=32)
    return convert(folder / "source").write(folder / "model.gguf", "Q8_0")


@pytest.mark.parametrize("save", [alternating_mxfp4, latent_heads_in_gguf])
def test_three_ranks_equal_one(groups, tmp_path, save):
    model = save(tmp_path)
    alone, info = start_engine(EngineConfig(model=str(model), cache_tokens=4096, threads=1))
    answer = groups.engine(model, tensor_parallel=3).generate(PROMPT, SHORT)
    assert answer.bits == Driver(alone).generate(PROMPT, SHORT).bits
    assert groups.info.engine_id == info.engine_id
