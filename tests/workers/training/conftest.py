from itertools import count

import pytest
import torch
from safetensors.torch import load_file, save_file

from instep_core.config import EngineConfig
from instep_workers.training.run import train_head
from tests.support.engines import SMALL_VOCAB, random_prompt
from tests.support.models import save_random_model, save_small_tokenizer


@pytest.fixture(autouse=True)
def keep_thread_count():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    """With weakened layers: a wholly random model is too chaotic to learn in seconds."""
    folder = save_random_model(
        tmp_path_factory.mktemp("target"),
        vocab_size=SMALL_VOCAB,
        num_hidden_layers=4,
        max_position_embeddings=40,
        tie_word_embeddings=False,
    )
    save_small_tokenizer(folder, SMALL_VOCAB)
    weights = load_file(folder / "model.safetensors")
    for name in weights:
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weights[name] = weights[name] * 0.02
        if name == "lm_head.weight":
            weights[name] = weights[name] * 3
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="session")
def prompts():
    return [random_prompt(4 + seed % 7, seed) for seed in range(60)]


@pytest.fixture
def train(target, prompts):
    """On a clock that gives a second to each batch of answers, and to each step."""

    def run(output, seconds, *, model=target, prompts=prompts, cpu_clock=None, **settings):
        return train_head(
            EngineConfig(model=str(model), threads=1),
            prompts,
            output,
            seconds=seconds,
            cpu_clock=cpu_clock or count().__next__,
            **{"end_tokens": frozenset(), "report": print, **settings},
        )

    return run
