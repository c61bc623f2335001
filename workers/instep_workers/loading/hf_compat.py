"""Reads a Hugging Face folder's tensor names and settings as transformers does, quirks included."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from instep_core.errors import ConfigError
from instep_workers.checkpoint.reader import TensorEntry, transposed
from instep_workers.layers.decoder import ModelConfig

_ROOTS = ("model.", "backbone.")
_BESIDE_THE_ROOT = ("lm_head.", "mtp.")
# Some versions of transformers 5 saved this level twice.
_DOUBLED = re.compile(r"^model\.language_model\.model\.")
# Gemma 3 is published with its head inside the text model.
_INNER_HEAD = "language_model.lm_head."
_BARE_TOWER = re.compile(r"^visual\.")
_FUSED_EXPERTS = re.compile(r"(model\.language_model\.layers\.\d+\.mlp\.experts\.)gate_up_proj")
_LAYER = re.compile(r"^model\.layers\.(\d{1,6})\.")
_TEXT_LAYER = r"model\.(\w+_model\.)?layers\.\d+"
# Where a module's other matrices have a bias whatever the configuration says.
_WITHOUT_BIAS = {("qwen2", "self_attn"): "o_proj", ("gpt_oss", "mlp"): r"(?!router)\w+"}
_PARTLY_ROTARY = (
    "glm4_moe",
    "phi3",
    "qwen3_5_text",
    "qwen3_5_moe_text",
    "qwen3_next",
)


def with_usual_names(entries: Mapping[str, TensorEntry]) -> dict[str, TensorEntry]:
    """A model that was saved without its head, as by `AutoModel`, lacks the prefix `model.`."""
    entries = {
        name.removeprefix("language_model.") if name.startswith(_INNER_HEAD) else name: entry
        for name, entry in entries.items()
    }
    if not any(name.startswith(_ROOTS) for name in entries):
        entries = {
            name if name.startswith(_BESIDE_THE_ROOT) else f"model.{name}": entry
            for name, entry in entries.items()
        }
    entries = {_DOUBLED.sub("model.language_model.", name): e for name, e in entries.items()}
    return {_BARE_TOWER.sub("model.visual.", name): entry for name, entry in entries.items()}


def with_upright_experts(entries: Mapping[str, TensorEntry]) -> dict[str, TensorEntry]:
    return {**entries, **dict(_transposed_experts(entries))}


def _transposed_experts(entries: Mapping[str, TensorEntry]) -> Iterator[tuple[str, TensorEntry]]:
    """Qwen3-VL's experts are published as [expert, input, output].

    One tensor's shape may fit either way, but those of both together do not.
    """
    for name, gate_up in entries.items():
        found = _FUSED_EXPERTS.fullmatch(name)
        if not found or not (down := entries.get(f"{found[1]}down_proj")):
            continue
        match gate_up.stored.shape, down.stored.shape:
            case (_, hidden, both), (_, inner, outputs) if (hidden, both) == (outputs, 2 * inner):
                for each in (name, f"{found[1]}down_proj"):
                    yield each, transposed(each, entries[each])


def with_predictors_apart(
    entries: Mapping[str, TensorEntry], config: Mapping[str, Any]
) -> dict[str, TensorEntry]:
    """DeepSeek and GLM number their MTP layers on from the model's. They go under `mtp.`."""
    layers, count = config.get("num_hidden_layers"), config.get("num_nextn_predict_layers")
    if not (isinstance(layers, int) and isinstance(count, int)):
        return dict(entries)

    def moved(layer: re.Match[str]) -> str:
        past = int(layer[1]) - layers
        return f"mtp.layers.{past}." if 0 <= past < count else layer[0]

    return {_LAYER.sub(moved, name): entry for name, entry in entries.items()}


def reconcile(model: str, config: ModelConfig, names: Iterable[str]) -> None:
    """Drops from `config` what transformers ignores, and refuses biases that it would drop."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "default" and text.model_type not in _PARTLY_ROTARY:
        rope.pop("partial_rotary_factor", None)

    stray = [r"lm_head\.bias"]
    for setting, module in (("attention_bias", "self_attn"), ("mlp_bias", "mlp")):
        # Only a field of the class counts: Mistral has no biases, whatever config.json says.
        if not (text.declares(setting) and getattr(text, setting)):
            matrices = _WITHOUT_BIAS.get((text.model_type, module), r"\w+")
            stray.append(rf"{_TEXT_LAYER}\.{module}\.{matrices}\.bias")
    is_stray = re.compile("|".join(stray)).fullmatch
    if found := sorted(filter(is_stray, names)):
        raise ConfigError(
            f"The weights of {model} hold {found[0]!r}, but its configuration has no such bias. "
            "Check attention_bias, mlp_bias and model_type in config.json."
        )
