"""Builds a cluster's configuration from the flags of `instep serve`."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer

from instep._settings import model_configs, settings_for
from instep_cluster.config import ClusterConfig
from instep_core.errors import ConfigError
from instep_core.protocol import PROTOCOL_ID
from instep_core.settings import MAX_PORT, build_config, flag_of, settings_of
from instep_router.access.config import AccessSettings, read_access

_DRAFT_WORDS = ("none", "ngram", "mtp")


def cluster_config(model: str, given: Mapping[str, Any]) -> ClusterConfig:
    engine, router = model_configs(model, given)
    # A router and a worker belong together only if they read the same tokens and messages.
    track = given.get("track", "stable")
    digest = hashlib.sha256(repr((model, engine.revision, track)).encode()).hexdigest()
    config = build_config(
        ClusterConfig,
        given,
        router=router,
        engine=engine,
        workers=given.get("workers", given.get("min_workers", 1)),
        namespace=f"instep-{PROTOCOL_ID}-{digest[:16]}",
        prefill_only=given.get("role") == "prefill",
    )
    _check_combination(config, given)
    access = {
        each.name: given[each.name] for each in settings_of(AccessSettings) if each.name in given
    }
    template = router.chat_template and str(Path(router.chat_template).expanduser().absolute())
    workers = config.worker_limit + config.prefill_workers
    has_peers = workers > 1 or config.ray_address is not None
    return replace(
        config,
        router=replace(router, chat_template=template, access=read_access(**access)),
        engine=replace(engine, host_workers=workers, has_peers=has_peers),
    )


def _check_combination(config: ClusterConfig, given: Mapping[str, Any]) -> None:
    """Refuses flags that are each valid, but do not go together."""
    for setting in settings_for("serve"):
        if setting.name in given and setting.needs and setting.needs not in given:
            raise _bad(flag_of(setting.name), f"it needs {flag_of(setting.needs)}")
    if max(config.router.http_port, config.router.grpc_port) + config.routers - 1 > MAX_PORT:
        raise _bad("--routers", f"their ports would pass {MAX_PORT}")
    if config.ray_address is None and (config.role != "all" or config.node_ip):
        raise _bad("--node-ip" if config.node_ip else "--role", "it needs --ray-address")
    if config.role == "router" and ("workers" in given or config.max_workers):
        raise _bad(
            "--workers" if "workers" in given else "--max-workers", "--role router runs none"
        )
    if config.role == "router" and config.node_group:
        raise _bad("--node-group", "--role router runs no workers")
    if "canary_share" in given and config.track != "canary":
        raise _bad("--canary-share", "it needs --track canary")
    # On a shared Ray, prefill workers may join later.
    if "prefill_threshold" in given and not config.prefill_workers and config.ray_address is None:
        raise _bad("--prefill-threshold", "it needs --prefill-workers")
    if config.prefill_workers and config.role == "router":
        raise _bad("--prefill-workers", "--role router runs none")
    if config.prefill_workers and config.role == "prefill":
        raise _bad("--prefill-workers", "with --role prefill, --workers gives their number")
    if not config.runs_routers and config.router.lora:
        raise _bad("--lora", f"routers read adapters, and --role {config.role} runs none")
    if not config.runs_routers and config.routers > 1:
        raise _bad("--routers", f"--role {config.role} runs none")
    if config.max_workers and config.workers > config.max_workers:
        flag = "--workers" if "workers" in given else "--min-workers"
        raise _bad(flag, f"{config.workers} is more than --max-workers {config.max_workers}")
    if config.min_workers and config.workers < config.min_workers:
        raise _bad("--workers", f"{config.workers} is less than --min-workers {config.min_workers}")


def with_device(config: ClusterConfig) -> ClusterConfig:
    """Resolves `auto` for local workers. For remote ones the supervisor does, from Ray's nodes."""
    from instep_workers.hardware.devices import gpu_count, resolve_device

    if not config.workers_are_local:
        return config
    engine = replace(config.engine, device=resolve_device(config.engine.device))
    config = replace(
        config, engine=engine, local_gpus=gpu_count() if engine.device == "cuda" else 0
    )
    config.check_gpus(config.worker_limit)
    return config


def with_files(config: ClusterConfig) -> ClusterConfig:
    """Downloads once, here, so that every actor and every replacement reads the same files."""
    from instep_core.checkpoint.draft_files import resolve_draft
    from instep_core.checkpoint.model_files import local_path, resolve_model
    from instep_core.checkpoint.model_hub import commit_of
    from instep_router.adapters.names import declared_sources
    from instep_workers.kv_stores.opening import check_stores
    from instep_workers.models.registry import check_supported
    from instep_workers.planning.preflight import check_before_download

    router, engine, local = config.router, config.engine, config.workers_are_local
    # The router would refuse these too, but only after the downloads and Ray's start.
    # Imported only where needed, since httpx and jinja2 would stay in this process for nothing.
    if router.image_hosts:
        from instep_router.prompts.images.urls import parse_hosts

        parse_hosts(router.image_hosts)
    adapters = declared_sources(router).items()
    router = replace(router, lora=tuple(f"{name}={source}" for name, source in adapters))
    if router.chat_template:
        from instep_router.prompts.chat.jinja import read_template_file

        read_template_file(Path(router.chat_template))
    if router.access.tls:
        router.access.tls.load()

    if local:
        check_stores(engine, engine.host_workers)
        if engine.kv_disk:
            engine = replace(engine, kv_disk=str(Path(engine.kv_disk).expanduser().absolute()))
        check_before_download(engine, engine.ranks, engine.host_workers)
        if config.prefill_workers and (prefill := config.prefill_pool.engine) != engine:
            check_before_download(prefill, prefill.ranks, prefill.host_workers)
    files = resolve_model(
        engine.model, engine.revision, check_supported, engine.mmproj, weights=local
    )
    router = replace(router, model=files.location, mmproj=files.mmproj)
    if not local:
        # Other machines fetch for themselves, from the commit that the routers read.
        on_hub = local_path(engine.model, engine.revision) is None
        engine = replace(
            engine,
            model=engine.model if on_hub else files.location,
            revision=commit_of(Path(files.location)) if on_hub else None,
            mmproj=_absolute(engine.mmproj),
            draft=engine.draft if engine.draft in _DRAFT_WORDS else _absolute(engine.draft),
        )
        return replace(config, router=router, engine=engine)

    if engine.host_workers > 1 and engine.device == "cpu":
        # A lone worker's own check is enough, and spares this process the import of torch.
        from instep_workers.loading.load import check_workers_fit

        check_workers_fit(files, engine)
    draft = engine.draft
    try:
        if engine.named_draft:
            draft = resolve_draft(engine.named_draft, check=check_supported, target=files).location
    except ConfigError as error:
        raise ConfigError(f"--draft: {error}") from None
    engine = replace(engine, model=files.location, revision=None, mmproj=files.mmproj, draft=draft)
    return replace(config, router=router, engine=engine)


def _absolute(source: str | None) -> str | None:
    """A local path made absolute. A hub name stays as it is."""
    if source and (path := Path(source).expanduser()).exists():
        return str(path.absolute())
    return source


def _bad(flag: str, reason: str) -> typer.BadParameter:
    return typer.BadParameter(f"{reason}.", param_hint=flag)
