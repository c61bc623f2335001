"""Drafters that need nothing from the target but its tokens."""

import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support.engines import SMALL_VOCAB
from tests.support.models import FAMILIES, save_random_model, save_small_tokenizer
from tests.support.vision import save_vision_model


def ngram(target_family):
    return lambda folder: (save_target(folder / "target", target_family), "ngram")


def save_target(folder, family):
    save_random_model(folder, family, vocab_size=SMALL_VOCAB)
    save_small_tokenizer(folder, SMALL_VOCAB)
    return folder


def save_blurred_copy(target, folder, noise=0.1):
    """A draft model that agrees with the target often, but not always."""
    shutil.copytree(target, folder)
    generator = torch.Generator().manual_seed(0)
    tensors = {
        name: tensor * (1 + noise * torch.randn(tensor.shape, generator=generator))
        for name, tensor in load_file(target / "model.safetensors").items()
    }
    save_file(tensors, folder / "model.safetensors")
    return folder


def draft_model(target_family):
    def save(folder):
        target = save_target(folder / "target", target_family)
        return target, save_blurred_copy(target, folder / "draft")

    return save


def save_vision_target(folder):
    # With tied embeddings, a random Gemma only ever repeats its last token.
    untied = {"tie_word_embeddings": False}
    save_vision_model(folder, "gemma4", text_config=FAMILIES["gemma4"] | untied, **untied)
    save_small_tokenizer(folder, SMALL_VOCAB)
    return folder


def with_vision(draft):
    def save(folder):
        target = save_vision_target(folder / "target")
        return target, draft or save_blurred_copy(target, folder / "draft")

    return save


_TEXT = {"dense": "llama", "sliding": "mistral", "hybrid": "nemotron_h"}

PAIRS = {
    **{f"ngram-{kind}": ngram(family) for kind, family in _TEXT.items()},
    **{f"model-{kind}": draft_model(family) for kind, family in _TEXT.items()},
    "ngram-vision": with_vision("ngram"),
    "model-vision": with_vision(None),
}
