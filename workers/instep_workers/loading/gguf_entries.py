"""Lists a GGUF model's tensors as transformers would have saved them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from instep_core.checkpoint.gguf.file import GgufFile
from instep_workers.checkpoint.gguf_names import Restore, Target, TensorNames, halves_apart
from instep_workers.checkpoint.quantized import Weight, scaled
from instep_workers.checkpoint.reader import TensorEntry
from instep_workers.models.registry import gguf_names_for

_IN_LAYER = re.compile(r"(?:v\.)?blk\.(\d{1,6})\.(.+)")
_MAX_EXPERTS = 4096

_Tables = list[tuple[str, Mapping[str, Target]]]


def gguf_entries(
    config: Mapping[str, Any], model: GgufFile, projector: GgufFile | None
) -> dict[str, TensorEntry]:
    """A tensor that no table knows keeps its name, so that it is reported as unused."""
    names = gguf_names_for(model.architecture, config["model_type"])
    if names.paired_rows:
        names = _unpaired(names, config.get("text_config", config)["head_dim"])
    if projector is None:
        return dict(_entries(model, names, model.layer_count))

    assert names.projector, "a projector is accepted only for a family that has one"
    entries = dict(
        _entries(model, replace(names, root=names.root_with_projector), model.layer_count)
    )
    return entries | dict(_entries(projector, names.projector(projector), None))


def adapted_module(
    name: str, architecture: str, model_type: str, head_size: int
) -> tuple[str, Restore | None] | None:
    """Transformers' name for a module of a GGUF adapter, and what restores its rows."""
    names = gguf_names_for(architecture, model_type)
    names = _unpaired(names, head_size) if names.paired_rows else names
    tables: _Tables = [(names.root, names.outer), ("", names.top)]
    if in_layer := _IN_LAYER.fullmatch(name):
        name, tables = in_layer[2], [(f"{names.root}{names.layers}{in_layer[1]}.", names.inner)]
    found = _target(tables, f"{name}.weight")
    return found and (found[0].removesuffix(".weight"), found[1])


def _unpaired(names: TensorNames, head_size: int) -> TensorNames:
    rotated = {f"attn_{x}": (f"self_attn.{x}_proj", halves_apart(head_size)) for x in "qk"}
    return replace(names, inner={**names.inner, **rotated})


def _entries(
    file: GgufFile, names: TensorNames, layers: int | None
) -> Iterator[tuple[str, TensorEntry]]:
    predictors = range(0) if layers is None else range(layers, file.block_count)
    for name, stored in file.tensors.items():
        # Frequencies went into the configuration, and a projector's audio encoder is not served.
        if name.startswith(("rope_freqs.", "rope_factors_", "a.", "mm.a.")):
            continue
        tables: _Tables = [(names.root, names.outer), ("", names.top)]
        local_name, fallback = name, name
        if in_layer := _IN_LAYER.fullmatch(name):
            layer, local_name = int(in_layer[1]), in_layer[2]
            tables = [(f"{names.root}{names.layers}{layer}.", names.inner)]
            if layer in predictors:
                tables, fallback = [], f"mtp.{name}"
                if names.predictor:
                    prefix = f"mtp.layers.{layer - predictors.start}."
                    tables = [("mtp.", names.predictor), (prefix, names.inner)]
        if (found := _target(tables, local_name)) is None:
            if not _is_scale_of_a_weight(file, name):
                yield fallback, TensorEntry(stored)
            continue
        target, entry = found[0], TensorEntry(stored, found[1])
        scale = _scale_name(file, tables, name, local_name)
        if "{}" in target:
            yield from _each_expert(file, name, target, scale)
        else:
            yield target, _with_scale(entry, file.floats(scale, 1)[0]) if scale else entry


def _is_scale_of_a_weight(file: GgufFile, name: str) -> bool:
    """A weight's own scale joins its entry. Its input's scale is for 4-bit activations only."""
    stem, _, ending = name.rpartition(".")
    return ending in ("scale", "input_scale") and f"{stem}.weight" in file.tensors


def _scale_name(file: GgufFile, tables: _Tables, name: str, local_name: str) -> str | None:
    """The tensor that multiplies a weight, unless the model applies it, as Gemma's router does."""
    scale, local_scale = (n.removesuffix("weight") + "scale" for n in (name, local_name))
    is_mapped = any(local_scale in table for _, table in tables)
    return scale if name.endswith(".weight") and scale in file.tensors and not is_mapped else None


def _with_scale(entry: TensorEntry, scale: float) -> TensorEntry:
    def restore(weight: Weight) -> Weight:
        weight = scaled(weight, scale)
        return entry.restore(weight) if entry.restore else weight

    return replace(entry, restore=restore)


def _target(tables: _Tables, name: str) -> tuple[str, Restore | None] | None:
    stem, _, ending = name.rpartition(".")
    spellings = [(name, ""), *([(stem, f".{ending}")] if ending in ("weight", "bias") else [])]
    for prefix, table in tables:
        for key, suffix in spellings:
            if (found := table.get(key)) is not None:
                target, restore = (found, None) if isinstance(found, str) else found
                return prefix + target + suffix, restore
    return None


def _each_expert(
    file: GgufFile, name: str, target: str, scale: str | None
) -> Iterator[tuple[str, TensorEntry]]:
    """A matrix or a bias for each expert, or for each head of latent attention."""
    stored, count = file.tensors[name], file.shape(name, 2 if name.endswith(".bias") else 3)[0]
    if count > _MAX_EXPERTS:
        raise file.invalid(f"{name} has {count} experts, and the limit is {_MAX_EXPERTS}")
    scales = file.floats(scale, count) if scale else None
    for expert in range(count):
        entry = TensorEntry(replace(stored.rows(expert, 1), shape=stored.shape[1:]))
        yield target.format(expert), _with_scale(entry, scales[expert]) if scales else entry
