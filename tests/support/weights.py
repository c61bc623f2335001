"""Checkpoints to change to."""

import shutil

from safetensors.torch import load_file, save_file


def weights_alone(model, folder):
    """What a trainer saves, if it leaves the tokenizer out."""
    folder.mkdir()
    for name in ("config.json", "model.safetensors"):
        shutil.copy(model / name, folder)
    return folder


def unloadable(model, folder):
    """Its files are whole, so only a worker finds that a tensor is missing."""
    path = weights_alone(model, folder) / "model.safetensors"
    tensors = load_file(model / path.name)
    del tensors["model.norm.weight"]
    save_file(tensors, path)
    return folder
