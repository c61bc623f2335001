"""Reads an adapter that llama.cpp's convert_lora_to_gguf.py wrote."""

import math
import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from instep_core.checkpoint.adapters.snapshot import (
    ITEM_BYTES,
    Adapter,
    Floats,
    LowRank,
    check_size,
)
from instep_core.checkpoint.adapters.tensors import factors, read_bytes, read_floats
from instep_core.checkpoint.gguf.file import StoredTensor
from instep_core.checkpoint.gguf.header import read_header
from instep_core.errors import ConfigError, quote

_PART = re.compile(r"(.+)\.weight\.lora_([ab])")


def read_gguf_adapter(path: Path) -> tuple[Adapter, str]:
    """With the address of its base, which the converter takes from the model card."""
    file = read_header(path)
    kind = file.get("general.type", str, "model"), file.get("adapter.type", str, "")
    if kind != ("adapter", "lora"):
        raise ConfigError(f"It is a GGUF {quote(kind[1] or kind[0])}; expected a LoRA adapter.")
    if "adapter.alora.invocation_tokens" in file.metadata:
        raise ConfigError("It applies only after some tokens (aLoRA), which is not supported.")
    if not math.isfinite(alpha := file.get("adapter.lora.alpha", float, 0.0)):
        raise ConfigError(f"Its adapter.lora.alpha is {alpha}; expected a number.")
    check_size(sum(math.prod(x.shape) * ITEM_BYTES.get(x.kind, 4) for x in file.tensors.values()))
    parts: dict[str, dict[str, Floats]] = defaultdict(dict)
    for name, stored in file.tensors.items():
        if (part := _PART.fullmatch(name)) is None:
            raise ConfigError(f"It holds {name}, which is no LoRA matrix. Merge it into the model.")
        tensor = _read(name, stored)
        # The converter turns it, so that a token's row can be looked up.
        is_turned = name == "token_embd.weight.lora_a"
        parts[part[1]][part[2]] = Floats.of(tensor.kind, tensor.items.T) if is_turned else tensor
    modules = {}
    for name, own in parts.items():
        a, b = factors(name, own)
        modules[name] = LowRank(a, b, alpha / a.shape[0] if alpha else 1.0)
    return Adapter(modules, file.architecture), file.get("general.base_model.0.repo_url", str, "")


def _read(name: str, stored: StoredTensor) -> Floats:
    if stored.kind != "Q8_0":
        return read_floats(name, stored)
    from gguf import GGMLQuantizationType, dequantize  # A bare GPU host lacks it.

    floats = dequantize(read_bytes(stored), GGMLQuantizationType.Q8_0)
    return Floats.of("F32", floats.astype(np.float32).reshape(stored.shape))
