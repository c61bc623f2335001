"""Small random models with the real structure, saved by transformers."""

import importlib
import shutil
from pathlib import Path

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoConfig, AutoModelForCausalLM

from instep_core.model_files import resolve_model

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENIZER_SIZE = 49152

FAMILIES = {
    name: settings
    for path in sorted((Path(__file__).parent / "families").glob("*.py"))
    for name, settings in importlib.import_module(
        f"tests.support.families.{path.stem}"
    ).FAMILIES.items()
}


@torch.no_grad()
def randomize(model, seed=0):
    """At transformers' own scale every layer is nearly the identity, and faults go unseen."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.squeeze().ndim > 1:
            tensor.copy_(noise * 1.5 / tensor.shape[-1] ** 0.5)
        elif name.endswith("A_log"):
            # Slow decay, so that recurrent state still matters many tokens later.
            tensor.copy_(noise * 0.5 - 2.5)
        else:
            tensor.add_(noise * 0.3)


def copy_tokenizer(folder):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(resolve_model(REAL_MODEL).folder / name, Path(folder) / name)


def save_random_model(folder, family="llama", seed=0, **overrides):
    """With the default vocabulary, the model gets SmolLM2's tokenizer and chat template."""
    settings = {
        "vocab_size": TOKENIZER_SIZE,
        "max_position_embeddings": 8192,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 0,
        **FAMILIES[family],
        **overrides,
    }
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings))
    randomize(model, seed)
    model.save_pretrained(folder)
    if settings["vocab_size"] == TOKENIZER_SIZE:
        copy_tokenizer(folder)
    return Path(folder)


def save_small_tokenizer(folder, size, word="w"):
    """One word for each id, for models with too few ids for a real tokenizer."""
    tokenizer = Tokenizer(WordLevel({f"{word}{i}": i for i in range(size)}, unk_token=f"{word}0"))
    tokenizer.save(str(Path(folder) / "tokenizer.json"))
