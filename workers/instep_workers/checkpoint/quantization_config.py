"""Which values of `quantization_config` can be loaded. Importing this does not import torch."""

from collections.abc import Mapping
from typing import Any

from instep_core.errors import ConfigError

_TILES = (None, [128, 128])


def check_quantization(settings: object) -> None:
    """Allows FP8 weights. Scales for activations and the cache are of no use, and are ignored."""
    try:
        refused = settings and _unsupported(settings)
    except (AttributeError, TypeError):
        refused = repr(settings)[:80]
    if refused:
        raise ConfigError(
            f"Checkpoints quantised with {refused} are not supported; expected FP8 weights, from "
            "'fp8' or 'compressed-tensors'. Use the unquantised model, with --quantize q8_0 if it "
            "must be smaller, or a GGUF file."
        )


def _unsupported(settings: Any) -> str | None:
    method = settings.get("quant_method")
    if method == "fp8":
        if (tile := settings.get("weight_block_size")) not in _TILES:
            return f"'fp8' in blocks of {tile}"
        return None if settings.get("fmt") in (None, "e4m3") else f"'fp8' as {settings['fmt']!r}"
    if method == "compressed-tensors":
        detail = _unsupported_compression(settings)
        return detail and f"'compressed-tensors' ({detail})"
    return repr(method)


def _unsupported_compression(settings: Mapping[str, Any]) -> str | None:
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        return f"sparse as {sparsity!r}"
    if settings.get("transform_config"):
        return "rotated weights"
    for group in (settings.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
        if (kind, bits) != ("float", 8):
            return f"{bits}-bit {kind} weights"
        if weights.get("group_size") not in (None, -1, 128):
            return f"groups of {weights['group_size']}"
        if weights.get("block_structure") not in _TILES:
            return f"blocks of {weights['block_structure']}"
    return None
