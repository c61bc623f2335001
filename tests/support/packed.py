"""GPTQ and AWQ checkpoints, for tests that cannot wait for their libraries to start.

tests/peers/test_quantized_checkpoints.py reads what the libraries themselves write.
"""

import json
import shutil

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from instep_core.checkpoint.model_files import resolve_model
from instep_workers.checkpoint.reader import FileCheckpoint
from instep_workers.loading.hf_compat import with_usual_names
from instep_workers.loading.source import list_entries

WIDE = {"hidden_size": 192, "intermediate_size": 320, "head_dim": 32}
"""Multiples of 64, but not of 128."""


def open_checkpoint(folder):
    return FileCheckpoint(with_usual_names(list_entries(resolve_model(str(folder)))))


def gptq(**settings):
    return {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False, **settings}


def awq(**settings):
    return {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", **settings}


def words(codes, bits, order=None):
    """Packs the last dimension, with the first code of `order` in the lowest bits."""
    runs = codes.numpy().astype(np.uint32).reshape(*codes.shape[:-1], -1, 32 // bits)
    packed = sum(runs[..., i] << bits * at for at, i in enumerate(order or range(32 // bits)))
    return torch.from_numpy(np.ascontiguousarray(packed).view(np.int32))


def pack(weight, settings):
    """A matrix's tensors, and the floats that they stand for."""
    (outputs, inputs), bits = weight.shape, settings["bits"]
    size = inputs if settings["group_size"] == -1 else settings["group_size"]
    places = torch.arange(inputs)
    if settings.get("desc_act"):
        places = weight[0].argsort(stable=True)
    groups, largest = places // size, 2**bits - 1
    runs = [weight.float()[:, groups == each] for each in groups.unique()]
    high = torch.stack([run.abs().amax(1) for run in runs], 1)
    scales = (2 * high / largest).half()
    zeros = torch.full(scales.shape, 2 ** (bits - 1))
    if not settings.get("sym"):
        zeros += torch.arange(zeros.numel()).view_as(zeros) % 3 - 1
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, largest)
    meant = (codes - zeros[:, groups]).float() * scales[:, groups]
    tensors = {"scales": scales.T.contiguous()}
    if settings["quant_method"] == "awq":
        order = 0, 2, 4, 6, 1, 3, 5, 7
        tensors |= {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order)}
        return tensors, meant
    less = int(settings.get("checkpoint_format") != "gptq_v2")
    tensors |= {
        "qweight": words(codes, bits).T.contiguous(),
        "qzeros": words(zeros.T - less, bits),
        "g_idx": groups.int(),
        "bias": torch.zeros(outputs).half(),
    }
    return tensors, meant


def save_packed(source, folder, settings, chosen=lambda name: name.endswith("proj.weight")):
    """Writes `folder` and, beside it, a model of the floats that it stands for. Returns both."""
    plain = shutil.copytree(source, folder.with_suffix(".plain"))
    shutil.copytree(source, folder)
    floats = load_file(source / "model.safetensors")
    packed = dict(floats)
    for name in filter(chosen, list(floats)):
        tensors, floats[name] = pack(packed.pop(name), settings)
        packed = {name.removesuffix("weight") + end: t for end, t in tensors.items()} | packed
    save_file(floats, plain / "model.safetensors")
    save_file(packed, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder, plain
