"""Reads what makes a checkpoint an embedder or a reranker, in sentence-transformers' layout."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from instep_core.checkpoint.model_folder import (
    CONFIG,
    TOKENIZER_CONFIG,
    WEIGHTS,
    check_weight_file,
    one_line,
    read_json,
    read_optional_json,
    read_text,
    text_config,
)
from instep_core.errors import ConfigError, quote

_T = TypeVar("_T")

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

MODULES = "modules.json"
ENCODERS = ("bert", "camembert", "mpnet", "roberta", "xlm-roberta")
"""The model types that can only be pooled."""

_MODEL_SETTINGS = "config_sentence_transformers.json"
_TRANSFORMER_SETTINGS = tuple(
    f"sentence_{name}_config.json" for name in ("bert", "roberta", "camembert", "xlm-roberta")
)
_MODULE_FOLDER = re.compile(r"\d+_\w+")
# Older saves have a flag for each mode, and concatenate them in this order.
_MODE_FLAGS: dict[PoolingMode, str] = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
# transformers writes 1e30 for a tokenizer with no limit.
_NO_LIMIT = 2**31


@dataclass(frozen=True, slots=True, kw_only=True)
class Dense:
    """A linear layer over the pooled vector."""

    weights: Path = field(compare=False)
    """A safetensors file with `linear.weight` and any `linear.bias`. New weights may replace it."""
    inputs: int
    outputs: int
    bias: bool
    activation: Literal["identity", "tanh"]


@dataclass(frozen=True, slots=True)
class Normalize:
    """Scales the vector to length one."""


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolingModel:
    """How a model turns a text into a vector, or a query and a document into a score."""

    task: Literal["embed", "rerank"]
    width: int
    """Of the result. A reranker's is 1."""
    modes: tuple[PoolingMode, ...] = ()
    """Their vectors are concatenated, and then go through `layers`."""
    layers: tuple[Dense | Normalize, ...] = ()
    head: Literal["classifier", "tokens"] | None = None
    """In place of pooling: the checkpoint's own classifier, or the last position's logits."""
    score_tokens: tuple[int, int | None] | None = None
    """With the `tokens` head, the score is the first's logit less the second's."""

    # The router applies the rest.
    max_length: int | None = None
    """The most tokens that the model was trained for, which may be fewer than its positions."""
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    include_prompt: bool = True
    """Whether a prompt's tokens are pooled."""
    template_variables: Mapping[str, Any] | None = None
    """Set if texts are written into the model's chat template."""
    default_dimensions: int | None = None
    sigmoid: bool = False

    @property
    def text_settings(self) -> list[object]:
        """All that the router applies, for its part of the fingerprint."""
        return [
            *(self.max_length, self.lower_case, self.template_variables),
            *(self.prompts, self.default_prompt, self.include_prompt),
            *(self.default_dimensions, self.sigmoid),
        ]

    @property
    def normalized(self) -> bool:
        return bool(self.layers) and isinstance(self.layers[-1], Normalize)


def pooling_settings(available: Collection[str]) -> list[str]:
    """Which of a repository's small files `read_pooling` reads."""
    names = [MODULES, _MODEL_SETTINGS, *_TRANSFORMER_SETTINGS]
    return [name for name in names if name in available] + _in_modules(available, CONFIG)


def pooling_weights(available: Collection[str]) -> list[str]:
    return _in_modules(available, WEIGHTS)


def read_pooling(folder: Path, config: Mapping[str, Any], *, weights: bool) -> PoolingModel | None:
    """None for a model that generates. Without `weights`, those of its layers may be absent."""
    classifies = "ForSequenceClassification" in str(config.get("architectures"))
    if (folder / MODULES).exists():
        model = _from_modules(folder, config, classifies, weights)
    elif classifies:
        model = _classifier(config)
    elif config.get("model_type") in ENCODERS:
        model = PoolingModel(task="embed", width=_hidden_size(config), modes=("mean",))
    else:
        return None
    return _with_text_settings(model, folder, config)


def _in_modules(available: Collection[str], file: str) -> list[str]:
    split = (name.partition("/") for name in sorted(available))
    return [f"{top}/{file}" for top, _, rest in split if rest == file and _is_module(top)]


def _is_module(path: str) -> bool:
    return bool(_MODULE_FOLDER.fullmatch(path))


def _from_modules(
    folder: Path, config: Mapping[str, Any], classifies: bool, weights: bool
) -> PoolingModel:
    modules = _read_modules(folder)
    kinds = [kind for kind, _ in modules]
    if kinds == ["Transformer"] and classifies:
        return _classifier(config)
    if kinds == ["Transformer", "LogitScore"]:
        settings = _Settings(modules[1][1] / CONFIG)
        tokens = settings.require("true_token_id", int), settings.get("false_token_id", int, None)
        return PoolingModel(task="rerank", width=1, head="tokens", score_tokens=tokens)
    if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense", "Normalize"}:
        raise ConfigError(
            f"{folder / MODULES} lists {quote(', '.join(kinds), 200)}; expected Transformer and "
            "Pooling, then any of Dense and Normalize, or a reranker's Transformer with or "
            "without LogitScore."
        )
    settings = _Settings(modules[1][1] / CONFIG)
    modes = _modes(settings)
    width = len(modes) * _hidden_size(config)
    layers: list[Dense | Normalize] = []
    for kind, path in modules[2:]:
        layers.append(layer := _dense(path, width, weights) if kind == "Dense" else Normalize())
        width = layer.outputs if isinstance(layer, Dense) else width
    scores = read_optional_json(folder / _MODEL_SETTINGS).get("model_type") == "CrossEncoder"
    if scores:
        _check_labels(width)
    return PoolingModel(
        task="rerank" if scores else "embed",
        width=width,
        modes=modes,
        layers=tuple(layers),
        include_prompt=settings.get("include_prompt", bool, True),
    )


def _read_modules(folder: Path) -> list[tuple[str, Path]]:
    """Each one's class and folder. The classes have moved within their package over time."""
    path = folder / MODULES
    try:
        listed = [(str(each["type"]), str(each["path"])) for each in json.loads(read_text(path))]
    except (ValueError, RecursionError, LookupError, TypeError) as error:
        raise ConfigError(
            f"{path} is not a JSON list of modules, each with a type and a path: "
            f"{one_line(error)}. Repair it or fetch it again."
        ) from error
    for index, (kind, inside) in enumerate(listed):
        if not kind.startswith("sentence_transformers."):
            raise ConfigError(f"{path} lists {quote(kind)}: a model's own code is never run.")
        if not (_is_module(inside) if index else inside in ("", ".")):
            expected = "a folder such as '1_Pooling'" if index else "the model's own folder"
            raise ConfigError(
                f"{path} puts module {index} in {quote(inside)}; expected {expected}."
            )
    return [(kind.rpartition(".")[2], folder / inside) for kind, inside in listed]


def _modes(settings: "_Settings") -> tuple[PoolingMode, ...]:
    if (named := settings.values.get("pooling_mode")) is None:
        flags = _MODE_FLAGS.items()
        chosen = [mode for mode, flag in flags if settings.get(f"pooling_mode_{flag}", bool, False)]
        return tuple(chosen) or ("mean",)
    modes = tuple(named) if isinstance(named, list) else (named,)
    if not modes or any(mode not in list(_MODE_FLAGS) for mode in modes):
        raise settings.wrong("pooling_mode", f"any of {', '.join(_MODE_FLAGS)}")
    return modes


def _dense(folder: Path, width: int, weights: bool) -> Dense:
    settings = _Settings(folder / CONFIG)
    if settings.require("in_features", int) != width:
        raise settings.wrong("in_features", f"{width}, the width of the module before it")
    if settings.get("use_residual", bool, False):
        raise settings.wrong("use_residual", "false")
    if settings.values.get("module_input_name") not in (None, "sentence_embedding"):
        raise settings.wrong("module_input_name", "'sentence_embedding'")
    activation = settings.get("activation_function", str, "Tanh").rpartition(".")[2]
    if activation not in ("Identity", "Tanh"):
        raise settings.wrong("activation_function", "Identity or Tanh")
    if weights:
        if not (folder / WEIGHTS).is_file():
            raise ConfigError(
                f"{folder} has no {WEIGHTS}, and pickled weights are not read. "
                "Save the model again with a recent sentence-transformers."
            )
        check_weight_file(folder / WEIGHTS)
    return Dense(
        weights=folder / WEIGHTS,
        inputs=width,
        outputs=settings.require("out_features", int),
        bias=settings.get("bias", bool, True),
        activation="tanh" if activation == "Tanh" else "identity",
    )


def _classifier(config: Mapping[str, Any]) -> PoolingModel:
    labels = config.get("id2label")
    _check_labels(len(labels) if isinstance(labels, dict) else config.get("num_labels", 2))
    return PoolingModel(task="rerank", width=1, head="classifier")


def _check_labels(count: object) -> None:
    if count != 1:
        raise ConfigError(
            f"The model classifies into {count} labels; expected a reranker, which has one score."
        )


def _hidden_size(config: Mapping[str, Any]) -> int:
    size = text_config(config).get("hidden_size")
    if type(size) is not int:
        raise ConfigError(f"hidden_size in {CONFIG} is {quote(size)}; expected an integer.")
    return size


def _with_text_settings(
    model: PoolingModel, folder: Path, config: Mapping[str, Any]
) -> PoolingModel:
    paths = [folder / name for name in _TRANSFORMER_SETTINGS]
    transformer = _Settings(next(filter(Path.exists, paths), paths[0]), optional=True)
    saved = _Settings(folder / _MODEL_SETTINGS, optional=True)

    prompts = {name: text or "" for name, text in saved.get("prompts", dict, {}).items()}
    if not all(isinstance(text, str) for text in prompts.values()):
        raise saved.wrong("prompts", "a text for each name")
    default = saved.get("default_prompt_name", str, None)
    if default is not None and default not in prompts:
        raise saved.wrong("default_prompt_name", "the name of one of its prompts")

    for name in ("query_length", "document_length", "query_expansion"):
        if transformer.values.get(name) is not None:
            raise transformer.wrong(name, "null")
    processing: dict[str, Any] = transformer.get("processing_kwargs", dict, {})
    variables = processing.get("chat_template") or {}
    if not isinstance(variables, dict) or any(
        v for k, v in processing.items() if k != "chat_template"
    ):
        raise transformer.wrong("processing_kwargs", "only the chat template's variables")
    templated = "message" in transformer.get("modality_config", dict, {})

    tokenizer_limit = read_optional_json(folder / TOKENIZER_CONFIG).get("model_max_length")
    if type(tokenizer_limit) is not int or not 0 < tokenizer_limit < _NO_LIMIT:
        tokenizer_limit = None
    return replace(
        model,
        max_length=transformer.get("max_seq_length", int, None) or tokenizer_limit,
        lower_case=transformer.get("do_lower_case", bool, False),
        prompts=prompts,
        default_prompt=prompts.get(default, ""),
        template_variables=variables if templated else None,
        default_dimensions=saved.get("truncate_dim", int, None),
        sigmoid=model.task == "rerank" and _has_sigmoid(saved, config),
    )


def _has_sigmoid(saved: "_Settings", config: Mapping[str, Any]) -> bool:
    """A cross-encoder's activation has been kept in three places. The newest wins."""
    nested = config.get("sentence_transformers")
    named = (
        saved.get("activation_fn", str, None)
        or (nested.get("activation_fn") if isinstance(nested, dict) else None)
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    )
    if (activation := str(named).rpartition(".")[2]) not in ("Identity", "Sigmoid"):
        raise ConfigError(
            f"The reranker's activation is {quote(named)}; expected Identity or Sigmoid."
        )
    return activation == "Sigmoid"


class _Settings:
    """One JSON file, whose wrong values are refused by name."""

    def __init__(self, path: Path, *, optional: bool = False) -> None:
        self._path = path
        self.values = read_optional_json(path) if optional else read_json(path)

    def get(self, name: str, kind: type, default: _T) -> Any | _T:
        return default if self.values.get(name) is None else self.require(name, kind)

    def require(self, name: str, kind: type) -> Any:
        value = self.values.get(name)
        if type(value) is not kind or (type(value) is int and value < 0):
            words = {int: "a whole number", bool: "true or false", str: "a text", dict: "an object"}
            raise self.wrong(name, words[kind])
        return value

    def wrong(self, name: str, expected: str) -> ConfigError:
        found = quote(self.values.get(name))
        return ConfigError(f"{name} in {self._path} is {found}; expected {expected}.")
