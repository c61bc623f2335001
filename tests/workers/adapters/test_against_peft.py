"""Adapters that PEFT wrote give the log-probabilities that PEFT gives."""

from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from transformers import AutoTokenizer

from instep_core.errors import InvalidRequestError
from instep_workers.check.models.adapters import USUAL_MODULES, write_adapter
from tests.support.engines import forget_models, fresh_engine, random_prompt
from tests.support.gguf_files import TOKENS, convert
from tests.support.lora_files import convert_adapter, converter_layout, snapshot, with_peft
from tests.support.models import REAL_MODEL, save_random_model
from tests.support.oracle import load_oracle, oracle_logprobs

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

EVERY = {"target_modules": "all-linear", "r": 8, "lora_alpha": 16}
KINDS = {
    "plain": EVERY,
    "rslora": {"target_modules": ["q_proj", "down_proj"], "use_rslora": True},
    "patterns": EVERY
    | {
        "rank_pattern": {"layers.3.self_attn.q_proj": 2, "q_proj": 20, r"^model\.layers\.1\..*": 5},
        "alpha_pattern": {"down_proj": 3, "proj": 1000, r"layers\.2\d\.mlp\.up_proj": 40},
    },
    "dora": EVERY | {"use_dora": True, "target_modules": r".*\.(0|7|15|29)\..*_proj"},
    "embeddings": EVERY | {"target_modules": ["embed_tokens", "lm_head", "v_proj"]},
}


@pytest.fixture(scope="module")
def real():
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    text = tuple(tokenizer.encode(" ".join(topics["execmodel"].split())[:400])[:24])
    driver = fresh_engine(REAL_MODEL, dtype="float32", cache_tokens=512)
    yield load_oracle(REAL_MODEL), driver, text, driver.prompt_logprobs(text)
    forget_models()


@pytest.mark.parametrize("kind", KINDS)
def test_smollm2_matches(kind, real, tmp_path):
    oracle, driver, text, base = real
    adapted = with_peft(oracle, tmp_path, 0.02, **KINDS[kind])
    expected = oracle_logprobs(adapted, text)
    adapted.unload()

    found = driver.prompt_logprobs(text, adapter=snapshot(tmp_path, REAL_MODEL))
    assert np.abs(found - expected).max() < 1e-3
    assert np.abs(base - expected).max() > 0.1


@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_of_tied_embeddings_matches(tied, tmp_path):
    model = save_random_model(tmp_path / "model", vocab_size=64, tie_word_embeddings=True)
    settings = {"target_modules": ["embed_tokens"], "ensure_weight_tying": tied}
    adapted = with_peft(load_oracle(model), tmp_path / "adapter", 0.05, **settings)
    text = random_prompt(20, vocab=64)
    driver = fresh_engine(model, dtype="float32")
    found = driver.prompt_logprobs(text, adapter=snapshot(tmp_path / "adapter", model))
    assert np.abs(found - oracle_logprobs(adapted, text)).max() < 1e-3


def test_an_embedding_that_was_changed_beside_the_adapter_is_refused(llama, tmp_path):
    oracle = load_oracle(llama)
    with torch.no_grad():
        oracle.get_input_embeddings().weight[200] = 0.5
    with_peft(oracle, tmp_path, 0.05, target_modules=["embed_tokens"])
    error = fresh_engine(llama).generate((3, 4), adapter=snapshot(tmp_path, llama)).error
    assert isinstance(error, InvalidRequestError) and "its copy of embed_tokens" in str(error)


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "nemotron_h"])
def test_either_format_of_adapter_serves_either_format_of_model(family, tmp_path):
    model = save_random_model(tmp_path / "model", family, vocab_size=len(TOKENS))
    contents = convert(model)
    contents.tensors = converter_layout(model).tensors(load_file(model / "model.safetensors"))
    converted = contents.write(tmp_path / "model.gguf")
    folder = write_adapter(model, tmp_path / "peft", modules=f"{USUAL_MODULES}|.*embed_tokens")
    file = convert_adapter(folder, model).write(tmp_path / "adapter.gguf")

    text = random_prompt(30)
    expected, *others = (
        fresh_engine(base, dtype="float32").prompt_logprobs(text, adapter=snapshot(source, base))
        for base in (model, converted)
        for source in (folder, file)
    )
    assert [np.abs(other - expected).max() < 1e-3 for other in others] == [True] * 3
    assert np.abs(fresh_engine(model, dtype="float32").prompt_logprobs(text) - expected).max() > 0.1
