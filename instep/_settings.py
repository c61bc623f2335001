"""Every setting of the command line and of `LLM`, collected from the classes that declare them."""

from collections.abc import Mapping
from typing import Any

from instep_cluster.config import ClusterConfig, NodeConfig
from instep_core.config import EngineConfig
from instep_core.settings import GROUPS, Setting, build_config, settings_of
from instep_router.access.config import AccessSettings
from instep_router.config import RouterConfig

_CONFIGS = (EngineConfig, ClusterConfig, RouterConfig, AccessSettings, NodeConfig)
# `instep plan` takes those of `serve` that decide what a GPU holds.
_PLANNED = (
    "revision",
    "dtype",
    "quantize",
    "kv_dtype",
    "max_context",
    "cache_tokens",
    "snapshot_memory",
    "lora_memory",
    "mmproj",
    "draft",
    "draft_layers",
    "gpu_memory_fraction",
    "gpu_layers",
    "tensor_parallel",
    "pipeline_parallel",
    "step_tokens",
    "max_running",
)


def settings_for(user: str) -> list[Setting]:
    """Those that a subcommand, or `LLM`, takes, in the order of their groups."""
    if user == "plan":
        return [each for each in settings_for("serve") if each.name in _PLANNED]
    declared = [each for config in _CONFIGS for each in settings_of(config)]
    groups = [group for group in GROUPS if user in group.used_by]
    return [each for group in groups for each in declared if each.group is group]


def model_configs(model: str, given: Mapping[str, Any]) -> tuple[EngineConfig, RouterConfig]:
    """The worker's and the router's configs, from settings whose values have been checked."""
    name, *aliases = given.get("served_model_name") or [model]
    names = {"served_model_name": name, "model_aliases": tuple(aliases)}
    return (
        build_config(EngineConfig, given, model=model),
        build_config(RouterConfig, given, model=model, **names),
    )
