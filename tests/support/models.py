"""Small random models that can be served, since they have a real tokenizer."""

import shutil
from pathlib import Path

from instep_core.checkpoint.model_files import resolve_model
from instep_workers.check.models.families import FAMILIES as FAMILIES
from instep_workers.check.models.text import randomize as randomize
from instep_workers.check.models.text import save_model
from instep_workers.check.models.text import save_small_tokenizer as save_small_tokenizer

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENIZER_SIZE = 49152


def copy_tokenizer(folder):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(resolve_model(REAL_MODEL).folder / name, Path(folder) / name)


def save_random_model(folder, family="llama", seed=0, vocab_size=TOKENIZER_SIZE, **overrides):
    """With the default vocabulary, the model gets SmolLM2's tokenizer and chat template."""
    save_model(Path(folder), family, seed, vocab_size=vocab_size, **overrides)
    if vocab_size == TOKENIZER_SIZE:
        copy_tokenizer(folder)
    return Path(folder)
