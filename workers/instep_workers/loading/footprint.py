"""Tells before a model is loaded what its weights will take in memory."""

import logging
import math
from collections import Counter
from collections.abc import Collection

from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_core.gguf.file import StoredTensor
from instep_kernels.blocks import BLOCK_KINDS
from instep_workers.loading.checkpoint import is_quantized
from instep_workers.loading.quantized import FALLBACK_KIND, bytes_per_weight

_log = logging.getLogger(__name__)
_MIB = 2**20


def check_fits(
    tensors: Collection[StoredTensor], config: EngineConfig, free_bytes: int, workers: int = 1
) -> None:
    needed = workers * sum(_loaded_bytes(tensor, config) for tensor in tensors)
    if needed > free_bytes:
        if config.dtype != "auto" and not config.quantize:
            advice = "leave out --dtype"
        elif config.quantize or any(is_quantized(tensor.kind) for tensor in tensors):
            advice = "use a smaller model or quantisation"
        else:
            advice = "use --quantize q8_0 or a GGUF file"
        copies = ""
        if workers > 1:
            copies, advice = f" for {workers} workers", f"lower --workers, or {advice}"
        raise ConfigError(
            f"The weights of {config.model} need {math.ceil(needed / _MIB)} MiB{copies}, but "
            f"{free_bytes // _MIB} MiB of memory are free. Free some, or {advice}."
        )


def log_conversions(tensors: Collection[StoredTensor], config: EngineConfig) -> None:
    rare = [t for t in tensors if is_quantized(t.kind) and t.kind not in BLOCK_KINDS]
    if rare and (config.dtype == "auto" or config.quantize):
        _log.warning(
            "Converting tensors of types that have no kernel (%s) to %s: %d MiB become %d MiB",
            ", ".join(f"{n} {kind}" for kind, n in sorted(Counter(t.kind for t in rare).items())),
            FALLBACK_KIND,
            sum(tensor.size for tensor in rare) // _MIB,
            sum(_loaded_bytes(tensor, config) for tensor in rare) // _MIB,
        )


def _loaded_bytes(tensor: StoredTensor, config: EngineConfig) -> float:
    weights = math.prod(tensor.shape)
    if config.dtype != "auto" and not config.quantize:
        return weights * (4 if config.dtype == "float32" else 2)
    if tensor.kind in BLOCK_KINDS:
        return tensor.size
    if config.quantize or is_quantized(tensor.kind):
        return weights * bytes_per_weight(FALLBACK_KIND)
    return tensor.size
