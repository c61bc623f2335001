"""Turns an adapter's snapshot into tensors with the names and the order of rows of a model."""

import re
from dataclasses import replace

import torch
from torch import Tensor

from instep_core.checkpoint.adapters.snapshot import Adapter, Floats, digest_of, unpack
from instep_core.checkpoint.model_files import ModelFiles
from instep_core.errors import ConfigError, EngineError
from instep_core.peers import BlockData
from instep_workers.checkpoint.mapping import FLOAT_KINDS, map_tensor
from instep_workers.layers.adapters import LoraWeights
from instep_workers.layers.decoder import ModelConfig
from instep_workers.loading.gguf_entries import adapted_module
from instep_workers.loading.source import list_entries, read_config

# Wider than a round trip through either 16-bit type.
_COPY_TOLERANCE = 2**-6
_TILED = re.compile(r".*\.linear_attn\.(in_proj_(?:qkv|z|a|b)|out_proj)")


def adapter_weights(digest: str, snapshot: BlockData, files: ModelFiles) -> dict[str, LoraWeights]:
    if digest_of(snapshot) != digest:
        raise EngineError("Its snapshot was damaged on the way.")
    adapter = unpack(snapshot)
    _check_base(adapter, files)
    weights = {
        name: LoraWeights(
            _tensor(x.a), _tensor(x.b), x.scale, _tensor(x.magnitude) if x.magnitude else None
        )
        for name, x in adapter.modules.items()
    }
    if not (adapter.gguf_architecture or files.gguf):
        return weights
    config = read_config(files.name, files.config).get_text_config()
    try:
        if adapter.gguf_architecture:
            weights = _from_gguf(weights, adapter.gguf_architecture, files, config)
        if bool(adapter.gguf_architecture) == bool(files.gguf):
            return weights
        return {name: _reordered(name, x, config, bool(files.gguf)) for name, x in weights.items()}
    except (IndexError, RuntimeError) as error:
        raise ConfigError("It is for another base model: its heads have other sizes.") from error


def _tensor(stored: Floats) -> Tensor:
    # A copy, since torch takes only memory that it could write to.
    return torch.from_numpy(stored.data.copy()).view(FLOAT_KINDS[stored.kind]).reshape(stored.shape)


def _check_base(adapter: Adapter, files: ModelFiles) -> None:
    """PEFT would put its file's copy of the embedding or the head in place of the model's."""
    if not adapter.base_samples:
        return
    entries = list_entries(files)
    for name, sample in adapter.base_samples.items():
        # The shortest name is the text model's, and a head that is missing is tied.
        endings = (f"{name}.weight", "embed_tokens.weight")
        found = [n for end in endings for n in sorted(entries, key=len) if n.endswith(end)]
        if not found or (stored := entries[found[0]].stored).kind not in FLOAT_KINDS:
            continue
        theirs = _tensor(sample).float()
        own = map_tensor(stored, FLOAT_KINDS[stored.kind])[:, : theirs.shape[1]].float()
        if own.shape != theirs.shape or not torch.allclose(theirs, own, _COPY_TOLERANCE, atol=1e-6):
            raise ConfigError(
                f"It is for another base model: its copy of {name} is not this model's. If that "
                "was trained or given new tokens, merge the adapter into the model."
            )


def _from_gguf(
    weights: dict[str, LoraWeights], architecture: str, files: ModelFiles, config: ModelConfig
) -> dict[str, LoraWeights]:
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    renamed = {}
    for name, module in weights.items():
        if (found := adapted_module(name, architecture, files.config["model_type"], size)) is None:
            raise ConfigError(f"It is for another base model: this one has no {name}.")
        target, restore = found
        b = restore(module.b) if restore else module.b
        assert isinstance(b, Tensor)
        renamed[target] = replace(module, b=b)
    return renamed


def _reordered(name: str, module: LoraWeights, config: ModelConfig, to_gguf: bool) -> LoraWeights:
    """For the rows that a GGUF model keeps in the converter's order, even once it is loaded."""
    if (order := _converter_order(name, config)) is None:
        return module
    order = order if to_gguf else order.argsort()
    if name.endswith("out_proj"):
        return replace(module, a=module.a[:, order]) if module.a.shape[1] == len(order) else module
    if len(module.b) != len(order):
        return module  # The model refuses its shape, by name.
    magnitude = None if module.magnitude is None else module.magnitude[order]
    return replace(module, b=module.b[order], magnitude=magnitude)


def _converter_order(name: str, config: ModelConfig) -> Tensor | None:
    """For each of the converter's rows, or columns of an output projection, transformers' own."""
    if config.model_type == "nemotron_h" and name.endswith(("q_proj", "k_proj")):
        heads = config.num_key_value_heads if "k_proj" in name else config.num_attention_heads
        return torch.arange(heads * config.head_dim).view(heads, 2, -1).transpose(1, 2).flatten()
    if not (config.model_type.startswith("qwen3_5") and (found := _TILED.fullmatch(name))):
        return None
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads
    size = 1 if found[1] in ("in_proj_a", "in_proj_b") else config.linear_value_head_dim
    tiled = torch.arange(values * size).view(keys, -1, size).transpose(0, 1).flatten()
    before = 2 * keys * config.linear_key_head_dim if found[1] == "in_proj_qkv" else 0
    return torch.cat([torch.arange(before), before + tiled])
