"""Reads `quantization_config`, and refuses the schemes that are not computed here.

Importing this does not import torch.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from fnmatch import translate
from typing import Any

from instep_core.errors import ConfigError
from instep_workers.checkpoint.schemes import FP8, MXFP4, NVFP4, Layout, Quantization, Rule, Scheme

_Settings = Mapping[str, Any]

_TILES = (None, [128, 128])
_TEXT_LAYERS = r"(?!.*(vision|visual)).*\.layers\."
_ALL_BUT_EMBEDDINGS = r"(?!.*(embed_tokens|embedding|pos_embed))"
_COMPRESSED_FORMATS = (
    *(None, "pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision"),
)
_AUTO_ROUND_LAYOUTS: dict[str, Layout] = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
    "auto_round:llm_compressor": "compressed-tensors",
}
_MODELOPT_SCHEMES = {
    "FP8": FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8,
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
}
_ACTIVATIONS, _CACHE = "activations", "the KV cache"


class _UnsupportedError(Exception):
    """Names the variant of a method that is not computed."""


def read_quantization(config: _Settings) -> Quantization | None:
    """From a model's config.json. None if its weights are plain."""
    text, mlx = config.get("text_config"), config.get("quantization")
    settings: Any = (
        config.get("quantization_config")
        or (text.get("quantization_config") if isinstance(text, dict) else None)
        or config.get("compression_config")
        or (mlx if isinstance(mlx, dict) and "bits" in mlx else None)
    )
    if not settings:
        return None
    try:
        method = settings.get("quant_method") or settings.get("quant_library")
        if reader := _READERS.get(str(method).lower()):
            return reader(settings)
        refused = repr(method or ("mlx" if mlx else settings))[:80]
    except _UnsupportedError as variant:
        refused = f"{method!r} ({variant})"
    except (AttributeError, LookupError, TypeError, ValueError):
        refused = f"the settings {repr(settings)[:80]}"
    raise ConfigError(
        f"Checkpoints quantised with {refused} are not supported; expected FP8, MXFP4, NVFP4 or "
        f"4-bit or 8-bit integers, from {', '.join(_READERS)}. Use one of those, a GGUF file, or "
        "the unquantised model."
    )


def _fp8(settings: _Settings) -> Quantization:
    if (tile := settings.get("weight_block_size")) not in _TILES:
        raise _UnsupportedError(f"blocks of {tile}")
    _expect(settings, "fmt", "e4m3")
    return Quantization("fp8", [*_skipped(settings), (_TEXT_LAYERS, FP8)])


def _mxfp4(settings: _Settings) -> Quantization:
    return Quantization("mxfp4", [*_skipped(settings), (r".*\.experts\.\w+_proj$", MXFP4)])


def _gptq(settings: _Settings) -> Quantization:
    packing = _packing(settings, "gptq", "gptq_v2")
    if settings.get("is_marlin_format"):
        raise _UnsupportedError("packed as 'marlin'")
    layout: Layout = "gptq_v2" if packing == "gptq_v2" else "gptq"
    return _from_gptqmodel(layout, settings)


def _awq(settings: _Settings) -> Quantization:
    _packing(settings, "gemm")
    if str(settings.get("backend")).lower().replace("_", "-") == "llm-awq":
        raise _UnsupportedError("packed as 'llm-awq'")
    return _from_gptqmodel("awq", settings)


def _packing(settings: _Settings, *allowed: str) -> str:
    keys = "checkpoint_format", "format", *(["version"] if "gemm" in allowed else [])
    given = [str(settings[key]).lower() for key in keys if settings.get(key)]
    for packing in given:
        if packing not in allowed:
            raise _UnsupportedError(f"packed as {packing!r}")
    return given[0] if given else allowed[0]


def _from_gptqmodel(layout: Layout, settings: _Settings) -> Quantization:
    """GPTQModel writes GPTQ and AWQ. Its `dynamic` gives some modules other settings."""
    _expect(settings, "pack_dtype", "int32")
    _refuse_any(settings, "rotation", "adapter")
    # `dynamic` only adjusts what is quantised anyway, though it may name the embeddings too.
    quantized = f"{_TEXT_LAYERS}|lm_head$" if settings.get("lm_head") else _TEXT_LAYERS
    rules: list[Rule] = [(f"(?!{quantized})", None), *_skipped(settings)]
    for pattern, own in (settings.get("dynamic") or {}).items():
        scheme = None if pattern.startswith("-:") else _packed_integers(layout, {**settings, **own})
        rules.append((pattern.removeprefix("-:").removeprefix("+:"), scheme))
    return Quantization(layout, [*rules, (quantized, _packed_integers(layout, settings))])


def _packed_integers(layout: Layout, settings: _Settings) -> Scheme:
    bits = settings.get("bits", 4)
    if layout == "awq" and bits != 4:
        raise _UnsupportedError(f"{bits}-bit AWQ weights")
    zero_points = layout == "awq" or not settings.get("sym", True)
    return _integers(bits, settings.get("group_size", 128), zero_points=zero_points)


def _integers(bits: int, group: int | None, *, zero_points: bool) -> Scheme:
    if bits not in (4, 8):
        raise _UnsupportedError(f"{bits}-bit int weights")
    if group in (None, -1):
        return Scheme("int", int(bits), None, zero_points)
    if not isinstance(group, int) or group <= 0 or group % 32:
        raise _UnsupportedError(f"groups of {group}, which is no multiple of 32")
    return Scheme("int", int(bits), group, zero_points)


def _auto_round(settings: _Settings) -> Quantization:
    packing = settings.get("packing_format", "auto_round:auto_gptq")
    if (layout := _AUTO_ROUND_LAYOUTS.get(packing)) is None:
        raise _UnsupportedError(f"packed as {packing!r}")
    _refuse_any(settings, "rotation_config", "spinquant_config", "hadamard_config")

    def scheme(own: _Settings) -> Scheme | None:
        number, bits, group = own.get("data_type", "int"), own["bits"], own.get("group_size")
        if bits >= 16:
            return None
        if layout != "compressed-tensors" and number in ("int", "int_sym", "int_asym"):
            return _packed_integers(layout, own)
        if layout == "compressed-tensors" and bits == 4:
            if number in ("nv_fp", "nv_fp4") and group == 16:
                return NVFP4
            if number in ("mx_fp", "mx_fp4", "mx_fp_rceil") and group == 32:
                return MXFP4
        raise _UnsupportedError(f"{bits}-bit {number} weights, packed as {packing!r}")

    extra = {
        n: scheme({**settings, **own}) for n, own in (settings.get("extra_config") or {}).items()
    }
    # A key is a module's name or a regular expression.
    rules = [(f".*(?:{key})", own) for key, own in extra.items() if re.search(r"[*\\]", key)]
    not_applied = [_ACTIVATIONS] if (settings.get("act_bits") or 16) < 16 else []
    return Quantization(layout, [*rules, (_TEXT_LAYERS, scheme(settings))], extra, not_applied)


def _compressed_tensors(settings: _Settings) -> Quantization:
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _UnsupportedError(f"sparse as {sparsity!r}")
    if settings.get("transform_config"):
        raise _UnsupportedError("rotated weights")
    groups = (settings.get("config_groups") or {}).values()
    named: dict[str, Scheme | None] = {}
    patterns: list[Rule] = []
    classes: list[Rule] = []
    for group in groups:
        if not group.get("weights"):
            continue
        scheme = _compressed_scheme(group["weights"])
        if (packing := group.get("format") or settings.get("format")) not in _COMPRESSED_FORMATS:
            raise _UnsupportedError(f"packed as {packing!r}")
        for target in group.get("targets") or ["Linear"]:
            if target.startswith("re:"):
                patterns.append((target.removeprefix("re:"), scheme))
            elif target in ("Linear", "Embedding"):
                classes.append((_ALL_BUT_EMBEDDINGS if target == "Linear" else ".*embed", scheme))
            else:
                named[target] = scheme
    rules = [*_skipped(settings), *patterns, *classes]
    activations = any(group.get("input_activations") for group in groups)
    not_applied = [_ACTIVATIONS] * activations + _cache(settings.get("kv_cache_scheme"))
    return Quantization("compressed-tensors", rules, named, not_applied)


def _compressed_scheme(weights: _Settings) -> Scheme:
    number, bits = weights.get("type", "int"), weights.get("num_bits", 8)
    group, tile = weights.get("group_size"), weights.get("block_structure")
    symmetric = weights.get("symmetric", True)
    if tile not in (_TILES if (number, bits) == ("float", 8) else [None]):
        raise _UnsupportedError(f"{bits}-bit {number} weights in blocks of {tile}")
    if number == "int":
        return _integers(bits, group, zero_points=not symmetric)
    if number != "float" or bits not in (4, 8):
        raise _UnsupportedError(f"{bits}-bit {number} weights")
    if not symmetric:
        raise _UnsupportedError("float weights with zero points")
    if bits == 8 and group in (None, -1, 128):
        return FP8
    if bits == 4 and group in (16, 32):
        return NVFP4 if group == 16 else MXFP4
    raise _UnsupportedError(f"{bits}-bit float weights in groups of {group}")


def _modelopt(settings: _Settings) -> Quantization:
    """hf_quant_config.json has under `quantization` what config.json has at the top."""
    settings = settings.get("quantization") or settings

    def scheme(own: _Settings) -> Scheme:
        if (found := _MODELOPT_SCHEMES.get(own.get("quant_algo", ""))) is None:
            raise _UnsupportedError(f"the algorithm {own.get('quant_algo')!r}")
        if found == NVFP4:
            _expect(own, "group_size", 16)
        return found

    rules = _skipped(settings)
    if settings.get("quant_algo") == "MIXED_PRECISION":
        layers = settings["quantized_layers"]
    else:
        layers = {}
        rules.append((_ALL_BUT_EMBEDDINGS, scheme(settings)))
    activations = settings.get("quant_algo") != "W4A16_NVFP4"
    cache = _cache(settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme"))
    named = {name: scheme(own) for name, own in layers.items()}
    return Quantization("modelopt", rules, named, [_ACTIVATIONS] * activations + cache)


def _cache(scheme: Any) -> list[str]:
    """FP8 scales only serve an FP8 cache, so a finer one does without them."""
    if not scheme:
        return []
    if not isinstance(scheme, str):
        scheme = f"{scheme.get('num_bits', 8)}-bit {scheme.get('type', 'int')}"
    if scheme not in ("FP8", "8-bit float"):
        raise _UnsupportedError(f"a KV cache of {scheme}")
    return [_CACHE]


def _skipped(settings: _Settings) -> list[Rule]:
    """Modules that stay floats: regular expressions, or parts of names with wildcards."""
    keys = "modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules"
    given: Iterable[str] = [str(each) for key in keys for each in settings.get(key) or ()]
    patterns = [each.removeprefix("re:") for each in given if each.startswith("re:")]
    parts = [translate(each).removesuffix(r"\Z") for each in given if not each.startswith("re:")]
    if parts:
        patterns.append(rf"(.*\.)?({'|'.join(parts)})(\.|$)")
    return [(pattern, None) for pattern in patterns]


def _expect(settings: _Settings, key: str, value: object) -> None:
    if settings.get(key) not in (None, value):
        raise _UnsupportedError(f"{key} {settings[key]!r}")


def _refuse_any(settings: _Settings, *keys: str) -> None:
    for key in keys:
        if settings.get(key):
            raise _UnsupportedError(f"with {key}")


_READERS: dict[str, Callable[[_Settings], Quantization]] = {
    "awq": _awq,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
    "fp8": _fp8,
}
