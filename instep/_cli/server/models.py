"""Turns the models of `instep serve`, named as arguments or in a file, into one configuration."""

import hashlib
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer

from instep._cli.server.config import cluster_config, with_device, with_files
from instep._cli.server.config_file import ModelEntry, read_config_file
from instep._cli.server.shares import check_gpus, divide_machine
from instep_cluster.config import MAX_MODELS, ClusterConfig
from instep_core.errors import ConfigError, InstepError, quote
from instep_core.settings import flag_of

_OF_ONE_MODEL = ("served_model_name", "revision", "mmproj", "draft_layers", "lora")
# Routers and workers can read one file, though `--role router` refuses these as flags.
_COUNTS = ("workers", "min_workers", "max_workers", "prefill_workers")
_PREFILL_RANKS = ("prefill_tensor_parallel", "prefill_pipeline_parallel")
_NOT_FOR_ROLE = {
    "router": (*_COUNTS, *_PREFILL_RANKS),
    "worker": ("routers", "lora"),
    "prefill": ("routers", "lora", *_COUNTS, *_PREFILL_RANKS),
}

logger = logging.getLogger(__name__)


def server_config(
    sources: Sequence[str], file: Path | None, only: Sequence[str], flags: Mapping[str, Any]
) -> ClusterConfig:
    """A model's own settings override the flags, and those the file's top level."""
    if sources and file:
        raise ConfigError(
            f"The model {quote(sources[0])} is given beside --config. Add it to the file's "
            "`models`, or leave it out; INSTEP_MODEL gives one too."
        )
    if not (sources or file):
        raise typer.BadParameter("name a model, or a file with --config.", param_hint="MODEL")
    entries, shared = [ModelEntry(source, {}) for source in sources], dict(flags)
    if file:
        read = read_config_file(file)
        role = flags.get("role", read.given.get("role", "all"))
        entries = [ModelEntry(each.source, _for_role(each.given, role)) for each in read.models]
        shared = _for_role(read.given, role) | shared
    if len(entries) > MAX_MODELS:
        raise ConfigError(f"There are {len(entries)} models; the limit is {MAX_MODELS}.")
    if len(entries) > 1 and (name := next((n for n in _OF_ONE_MODEL if n in shared), None)):
        raise ConfigError(
            f"{flag_of(name)} describes one model, and there are {len(entries)}. "
            "Put it beside its model in a --config file."
        )
    models = [_model_config(entry, shared, file) for entry in entries]
    _check_names(models)
    return _joined(_chosen(_kept_apart(models), only))


def prepared(config: ClusterConfig) -> ClusterConfig:
    """Finds each model's device and files. One that fails leaves the others to be served."""
    if not config.others:
        return with_files(with_device(config))
    models = [with_device(model) for model in config.models]
    check_gpus(models)
    for index, model in enumerate(models):
        try:
            models[index] = with_files(model)
        except InstepError as failure:
            logger.error("The model %r is not served. %s", model.router.model_name, failure)
            models[index] = replace(model, failed=True)
    models = divide_machine(models)
    if all(model.failed for model in models):
        raise ConfigError("None of the models can be served.")
    return _joined(models)


def _for_role(given: dict[str, Any], role: str) -> dict[str, Any]:
    kept = {k: v for k, v in given.items() if k not in _NOT_FOR_ROLE.get(role, ())}
    if role == "prefill":
        # The file's prefill workers are this process's workers.
        names = ("prefill_workers", *_PREFILL_RANKS)
        kept |= {name.removeprefix("prefill_"): given[name] for name in names if given.get(name)}
    return kept


def _model_config(entry: ModelEntry, shared: Mapping[str, Any], file: Path | None) -> ClusterConfig:
    try:
        return cluster_config(entry.source, {**shared, **entry.given})
    except typer.BadParameter as error:
        if file is None:
            raise
        raise ConfigError(
            f"{file}, model {quote(entry.source)}: {error.param_hint}: {error.message}"
        ) from None


def _check_names(models: Sequence[ClusterConfig]) -> None:
    names = Counter(name for model in models for name in model.router.model_names)
    if len(models) > 1:
        names.update(pair.partition("=")[0] for model in models for pair in model.router.lora)
    if twice := [name for name, count in names.items() if count > 1]:
        raise ConfigError(
            f"Two models or adapters have the name {quote(twice[0])}. "
            "Give each a served-model-name of its own in a --config file."
        )


def _kept_apart(models: Sequence[ClusterConfig]) -> list[ClusterConfig]:
    """Workers pair with routers by source and revision, and also by name where those repeat."""
    uses = Counter(model.namespace for model in models)

    def named(model: ClusterConfig) -> ClusterConfig:
        digest = hashlib.sha256(repr(model.router.model_name).encode()).hexdigest()
        return replace(model, namespace=f"{model.namespace}-{digest[:8]}")

    return [named(model) if uses[model.namespace] > 1 else model for model in models]


def _chosen(models: list[ClusterConfig], only: Sequence[str]) -> list[ClusterConfig]:
    for name in only:
        if not any(name in model.router.model_names for model in models):
            names = " or ".join(repr(model.router.model_name) for model in models)
            raise typer.BadParameter(f"{quote(name)} is not {names}.", param_hint="--only")
    return [model for model in models if not only or set(only) & set(model.router.model_names)]


def _joined(models: Sequence[ClusterConfig]) -> ClusterConfig:
    return replace(models[0], others=tuple(models[1:]))
