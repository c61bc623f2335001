"""A small gpt-oss with its experts in MXFP4, as it is published."""

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.family_checks import edited_copy
from tests.support.large_configs import GPT_OSS_20B
from tests.support.models import save_random_model


def save_mxfp4_pair(folder, **settings):
    """The packed model, and the floats that transformers unpacks it to.

    Both widths are equal, as published, so that no shape tells a transposed matrix apart.
    """
    shape = {"hidden_size": 64, "intermediate_size": 64}
    meant = save_random_model(folder / "meant", "gpt_oss", **shape, **settings)
    method = {"quantization_config": GPT_OSS_20B["quantization_config"]}
    packed = edited_copy(meant, folder / "packed", method)
    floats = {name: t.clone() for name, t in load_file(meant / "model.safetensors").items()}
    stored, chance = dict(floats), torch.Generator().manual_seed(0)
    for name in [name for name in floats if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        size = experts, outputs, inputs // 32
        blocks = torch.randint(256, (*size, 16), generator=chance, dtype=torch.uint8)
        scales = torch.randint(121, 124, size, generator=chance, dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
    save_file(floats, meant / "model.safetensors", {"format": "pt"})
    save_file(stored, packed / "model.safetensors", {"format": "pt"})
    return packed, meant
