"""Tells before a model is loaded what its weights will take in memory."""

import logging
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from instep_core.checkpoint.gguf.file import StoredTensor
from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_kernels.quantization.codes import SCHEMES
from instep_workers.checkpoint.mapping import FLOAT_KINDS
from instep_workers.checkpoint.quantized import FALLBACK_KIND, bytes_per_weight
from instep_workers.checkpoint.reader import is_quantized, kind_of

_log = logging.getLogger(__name__)
_MIB = 2**20

Weights = Mapping[str, int]
"""How many there are of each stored kind."""


def count_weights(tensors: Iterable[StoredTensor]) -> Counter[str]:
    weights: Counter[str] = Counter()
    for tensor in tensors:
        weights[kind_of(tensor)] += math.prod(tensor.shape)
    return weights


def loaded_bytes(weights: Weights, config: EngineConfig, kernels: Collection[str]) -> float:
    """`kernels` are the quantised kinds that the back end keeps."""
    return sum(count * _bytes_each(kind, config, kernels) for kind, count in weights.items())


def check_fits(
    weights: Weights,
    config: EngineConfig,
    kernels: Collection[str],
    free_bytes: int,
    workers: int = 1,
    what: str | None = None,
) -> None:
    needed = workers * loaded_bytes(weights, config, kernels)
    if needed > free_bytes:
        if config.dtype != "auto" and not config.quantize:
            advice = "leave out --dtype"
        elif config.quantize or any(map(is_quantized, weights)):
            advice = "use a smaller model or quantisation"
        else:
            advice = "use --quantize q8_0 or a GGUF file"
        copies = ""
        if workers > 1:
            copies, advice = f" for {workers} workers", f"lower --workers, or {advice}"
        drafter = " and its drafter" if config.named_draft not in (None, "ngram") else ""
        what = what or f"The weights of {config.model}{drafter}"
        raise ConfigError(
            f"{what} need {math.ceil(needed / _MIB)} MiB{copies}, "
            f"but {free_bytes // _MIB} MiB of memory are free. Free some, or {advice}."
        )


def check_host_layers_fit(
    weights: Weights,
    config: EngineConfig,
    kernels: Collection[str],
    free_bytes: int,
    workers: int = 1,
) -> None:
    """`weights` are those that a split model leaves to the CPU."""
    what = f"The layers of {config.model} that --gpu-layers {config.gpu_layers} leaves to the CPU"
    check_fits(weights, config, kernels, free_bytes, workers, what)


def log_conversions(
    tensors: Collection[StoredTensor], config: EngineConfig, kernels: Collection[str]
) -> None:
    rare = [t for t in tensors if is_quantized(kind_of(t)) and kind_of(t) not in kernels]
    if rare and (config.dtype == "auto" or config.quantize):
        _log.warning(
            "Converting tensors of types that have no kernel (%s) to %s: %d MiB become %d MiB",
            ", ".join(f"{n} {kind}" for kind, n in sorted(Counter(t.kind for t in rare).items())),
            FALLBACK_KIND,
            sum(tensor.size for tensor in rare) // _MIB,
            loaded_bytes(count_weights(rare), config, kernels) // _MIB,
        )


def _bytes_each(kind: str, config: EngineConfig, kernels: Collection[str]) -> float:
    if config.dtype != "auto" and not config.quantize:
        return 4 if config.dtype == "float32" else 2
    if kind in kernels:
        scheme = SCHEMES[kind]
        return (scheme.block_bytes + scheme.widening) / scheme.block
    if config.quantize or is_quantized(kind):
        return bytes_per_weight(FALLBACK_KIND)
    # Any other kind is a head's small table of ids, or is refused when it is read.
    return FLOAT_KINDS[kind].itemsize if kind in FLOAT_KINDS else 0
