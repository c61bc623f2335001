"""Text models, saved by transformers."""

import random
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoConfig, AutoModelForCausalLM

from instep_workers.check.models.families import FAMILIES, Settings

SMALL_VOCAB = 211
TEXT_DEFAULTS: Settings = {
    "vocab_size": SMALL_VOCAB,
    "max_position_embeddings": 8192,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


def random_prompt(length: int, seed: int = 0, vocab: int = SMALL_VOCAB) -> tuple[int, ...]:
    return tuple(random.Random(seed).choices(range(3, vocab), k=length))


@torch.no_grad()
def randomize(model: torch.nn.Module, seed: int = 0) -> None:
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


def save_model(folder: Path, family: str, seed: int = 0, **overrides: Any) -> Path:
    torch.manual_seed(seed)
    config = AutoConfig.for_model(**TEXT_DEFAULTS | FAMILIES[family] | overrides)
    model = AutoModelForCausalLM.from_config(config)
    randomize(model, seed)
    model.save_pretrained(folder)
    return folder


def save_small_tokenizer(folder: Path, size: int, word: str = "w") -> None:
    """One word for each id, for models with too few ids for a real tokenizer."""
    tokenizer = Tokenizer(WordLevel({f"{word}{i}": i for i in range(size)}, unk_token=f"{word}0"))
    tokenizer.save(str(Path(folder) / "tokenizer.json"))


def save_target(folder: Path, family: str) -> Path:
    save_model(folder, family)
    save_small_tokenizer(folder, SMALL_VOCAB)
    return folder


def save_blurred_copy(target: Path, folder: Path, noise: float = 0.1) -> Path:
    """A draft model that agrees with the target often, but not always."""
    shutil.copytree(target, folder)
    generator = torch.Generator().manual_seed(0)
    tensors = {
        name: tensor * (1 + noise * torch.randn(tensor.shape, generator=generator))
        for name, tensor in load_file(target / "model.safetensors").items()
    }
    save_file(tensors, folder / "model.safetensors")
    return folder
