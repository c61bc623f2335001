"""An adapter that llama.cpp's converter wrote gives the log-probabilities that PEFT gives."""

import numpy as np
import pytest

from instep_core.checkpoint.model_files import resolve_model
from instep_core.errors import ConfigError
from tests.support import llama_cpp
from tests.support.engines import forget_models, fresh_engine, random_prompt
from tests.support.lora_files import snapshot, with_peft
from tests.support.models import REAL_MODEL
from tests.support.oracle import load_oracle, oracle_logprobs

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore:::peft")]


def test_smollm2(tmp_path):
    llama_cpp.folder("LLAMA_CPP_SOURCE")
    folder, text = tmp_path / "peft", random_prompt(24)
    settings = {"target_modules": "all-linear", "r": 8, "lora_alpha": 12}
    expected = oracle_logprobs(with_peft(load_oracle(REAL_MODEL), folder, 0.02, **settings), text)
    path, base = tmp_path / "adapter.gguf", resolve_model(REAL_MODEL).folder
    llama_cpp.convert_adapter(folder, "--base", base, "--outtype", "f32", "--outfile", path)

    driver = fresh_engine(REAL_MODEL, dtype="float32", cache_tokens=512)
    found = driver.prompt_logprobs(text, adapter=snapshot(path, REAL_MODEL))
    assert np.abs(found - expected).max() < 1e-3
    assert np.abs(driver.prompt_logprobs(text) - expected).max() > 0.1
    forget_models()

    # The converter keeps the base's name, from the model card that PEFT writes.
    name, other = REAL_MODEL.split("/")[1].encode(), b"SmolLM2-135M-Reasoner"
    path.write_bytes(path.read_bytes().replace(name, other.ljust(len(name))[: len(name)]))
    with pytest.raises(ConfigError, match="another base model: it was trained on"):
        snapshot(path, REAL_MODEL)
