"""From the flags of `instep serve` to a cluster's configuration."""

import hashlib
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import typer

from instep._cli.flags import MAX_PORT, size, words
from instep._cli.node import NodeFlags
from instep._cli.serve_flags import AccessFlags, ClusterFlags, FrontFlags, ModelFlags, WorkerFlags
from instep_cluster.config import ClusterConfig
from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_core.protocol import PROTOCOL_ID
from instep_router.access.config import read_access
from instep_router.config import RouterConfig


def engine_config(name: str, model: ModelFlags, worker: WorkerFlags) -> EngineConfig:
    if model.draft is None and (model.draft_tokens or model.draft_layers):
        raise _bad("--draft-tokens" if model.draft_tokens else "--draft-layers", "it needs --draft")
    return EngineConfig(
        model=name,
        revision=model.revision,
        dtype=model.dtype,
        quantize=model.quantize,
        max_context=model.max_context,
        mmproj=model.mmproj,
        draft=model.draft,
        draft_tokens=model.draft_tokens,
        draft_layers=tuple(map(int, words(model.draft_layers))) or None,
        device=worker.device,
        threads=worker.threads,
        tensor_parallel=worker.tensor_parallel,
        pipeline_parallel=worker.pipeline_parallel,
        cache_tokens=worker.cache_tokens,
        step_tokens=worker.step_tokens,
        snapshot_memory=size(worker.snapshot_memory) if worker.snapshot_memory else None,
        encoder_cache_memory=size(worker.encoder_cache_memory),
        gpu_memory_fraction=worker.gpu_memory_fraction,
        numerics=worker.numerics,
        attention=worker.attention,
    )


def router_config(
    name: str, model: ModelFlags, front: FrontFlags, access: AccessFlags, cluster: ClusterFlags
) -> RouterConfig:
    if max(front.http_port, front.grpc_port) + cluster.routers - 1 > MAX_PORT:
        raise _bad("--routers", f"their ports would pass {MAX_PORT}")
    template = model.chat_template
    served_name, *aliases = model.served_model_name or [name]
    sites: dict[str, Any] = {
        "allowed_hosts": words(access.allowed_hosts),
        "allowed_origins": words(access.allowed_origins),
    }
    return RouterConfig(
        model=name,
        served_model_name=served_name,
        model_aliases=tuple(aliases),
        chat_template=template and str(Path(template).expanduser().absolute()),
        host=front.host,
        http_port=front.http_port,
        grpc_port=front.grpc_port,
        max_jobs_per_worker=front.max_queued_requests,
        client_timeout=front.client_timeout,
        image_hosts=words(front.image_hosts),
        infill_window=front.infill_window,
        context_store=front.context_store,
        max_contexts=front.max_contexts,
        context_memory=size(front.context_memory),
        context_idle_timeout=front.context_idle_timeout,
        access=read_access(**asdict(access) | sites),
        routing=cluster.routing,
        stall_timeout=cluster.stall_timeout,
    )


def cluster_config(
    router: RouterConfig, engine: EngineConfig, cluster: ClusterFlags, node: NodeFlags
) -> ClusterConfig:
    if node.ray_address is None and (cluster.role != "all" or node.node_ip):
        raise _bad("--node-ip" if node.node_ip else "--role", "it needs --ray-address")
    if cluster.role == "router" and (cluster.workers or cluster.max_workers):
        raise _bad("--workers" if cluster.workers else "--max-workers", "--role router runs none")
    if cluster.role == "worker" and cluster.routers > 1:
        raise _bad("--routers", "--role worker runs none")
    if cluster.min_workers and not cluster.max_workers:
        raise _bad("--min-workers", "it needs --max-workers")
    workers = cluster.workers or cluster.min_workers or 1
    fewest, most = cluster.min_workers or workers, cluster.max_workers or workers
    if workers > most:
        flag = "--workers" if cluster.workers else "--min-workers"
        raise _bad(flag, f"{workers} is more than --max-workers {most}")
    if workers < fewest:
        raise _bad("--workers", f"{workers} is less than --min-workers {fewest}")
    # A router and a worker belong together only if they read the same tokens and messages.
    kin = hashlib.sha256(repr((PROTOCOL_ID, engine.model, engine.revision)).encode()).hexdigest()
    return ClusterConfig(
        router=router,
        engine=replace(engine, host_workers=most),
        role=cluster.role,
        routers=cluster.routers,
        workers=workers,
        autoscale=(fewest, most) if cluster.max_workers else None,
        ray_address=node.ray_address,
        namespace=f"instep-{kin[:16]}",
        node_ip=node.node_ip,
        join_timeout=node.join_timeout,
        placement_timeout=cluster.placement_timeout,
        drain_timeout=cluster.drain_timeout,
        log_format=node.log_format,
    )


def with_device(config: ClusterConfig) -> ClusterConfig:
    """Workers that run elsewhere are left to the supervisor, which can see the cluster."""
    from instep_workers.hardware.devices import gpu_count, resolve_device

    if not config.workers_at_home:
        return config
    engine = replace(config.engine, device=resolve_device(config.engine.device))
    config = replace(
        config, engine=engine, local_gpus=gpu_count() if engine.device == "cuda" else 0
    )
    config.check_gpus(config.most_workers)
    return config


def with_files(config: ClusterConfig) -> ClusterConfig:
    """Downloads once, here, so that every actor and every replacement reads the same files."""
    from instep_core.checkpoint.draft_files import resolve_draft
    from instep_core.checkpoint.model_files import local_path, resolve_model
    from instep_core.checkpoint.model_hub import commit_of
    from instep_router.prompts.chat.jinja import read_template_file
    from instep_router.prompts.images.urls import parse_hosts
    from instep_workers.models.registry import check_supported

    router, engine, at_home = config.router, config.engine, config.workers_at_home
    # The router would refuse these too, but only after the downloads and Ray's start.
    parse_hosts(router.image_hosts)
    if router.chat_template:
        read_template_file(Path(router.chat_template))
    if router.access.tls:
        router.access.tls.load()

    files = resolve_model(
        engine.model, engine.revision, check_supported, engine.mmproj, weights=at_home
    )
    router = replace(router, model=files.location, mmproj=files.mmproj)
    if not at_home:
        # Other machines fetch for themselves, from the commit that the routers read.
        on_hub = local_path(engine.model, engine.revision) is None
        engine = replace(
            engine,
            model=engine.model if on_hub else files.location,
            revision=commit_of(Path(files.location)) if on_hub else None,
            mmproj=_absolute(engine.mmproj),
            draft=engine.draft if engine.draft in ("ngram", "mtp") else _absolute(engine.draft),
        )
        return replace(config, router=router, engine=engine)

    if engine.host_workers > 1 and engine.device == "cpu":
        # A lone worker's own check is enough, and spares this process the import of torch.
        from instep_workers.loading.load import check_workers_fit

        check_workers_fit(files, engine)
    try:
        draft = (
            engine.draft
            and resolve_draft(engine.draft, check=check_supported, target=files).location
        )
    except ConfigError as error:
        raise ConfigError(f"--draft: {error}") from None
    engine = replace(engine, model=files.location, revision=None, mmproj=files.mmproj, draft=draft)
    return replace(config, router=router, engine=engine)


def _absolute(source: str | None) -> str | None:
    """A hub name stays as it is."""
    if source and (path := Path(source).expanduser()).exists():
        return str(path.absolute())
    return source


def _bad(flag: str, reason: str) -> typer.BadParameter:
    return typer.BadParameter(f"{reason}.", param_hint=flag)
