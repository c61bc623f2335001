"""Random LoRA adapters, in the folders that PEFT saves."""

import hashlib
import json
import re
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from instep_core.checkpoint.adapters.peft import CONFIG, WEIGHTS

USUAL_MODULES = (
    r"(?!.*(vision|visual|mtp|\.experts\.)).*layers\.\d+\..*\."
    r"((q|k|v|o|qkv|gate|up|gate_up|down|in|out|q_a|q_b)_proj|in_proj_\w+|w[123])"
)
"""The projections of a text model's attention, recurrences and dense MLPs."""


def _uniform(name: str, *shape: int) -> torch.Tensor:
    """From -1 to 1. No library's generator is involved, so that golden bits can rest on it."""
    data = hashlib.shake_256(name.encode()).digest(2 * int(np.prod(shape)))
    return torch.from_numpy(np.frombuffer(data, "<i2") / np.float32(2**15)).reshape(shape)


def write_adapter(
    model: Path,
    folder: Path,
    seed: int = 0,
    rank: int = 4,
    modules: str = USUAL_MODULES,
    *,
    dora: bool = False,
    dtype: torch.dtype = torch.float32,
    strength: float = 0.5,
) -> Path:
    """For the matrices of a safetensors model whose names match `modules`."""
    shapes: dict[str, list[int]] = {}
    for path in Path(model).glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            shapes |= {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    tensors: dict[str, torch.Tensor] = {}
    for name, shape in shapes.items():
        module = name.removesuffix(".weight")
        if module == name or len(shape) != 2 or not re.fullmatch(modules, module):
            continue
        is_table = module.endswith(("embed_tokens", "embeddings"))
        outputs, inputs = shape[::-1] if is_table else shape
        a, b = (f"lora_embedding_{x}" if is_table else f"lora_{x}.weight" for x in "AB")
        fan_in = 1 if is_table else inputs
        parts = {
            a: _uniform(f"{seed}{module}a", rank, inputs) * (3 / fan_in) ** 0.5,
            b: _uniform(f"{seed}{module}b", outputs, rank) * strength * (3 / rank) ** 0.5 / 2,
        }
        if dora:
            parts["lora_magnitude_vector"] = 1.5 + _uniform(f"{seed}{module}m", outputs) / 2
        tensors |= {f"base_model.model.{module}.{k}": v.to(dtype) for k, v in parts.items()}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / WEIGHTS)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "use_dora": dora}
    (folder / CONFIG).write_text(json.dumps(config | {"target_modules": modules}))
    return folder
