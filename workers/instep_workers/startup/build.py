"""Puts an engine together: model, drafter, cache and back end, on one rank or several."""

import logging
import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import cast

from instep_core.config import EngineConfig
from instep_core.errors import ConfigError, DeviceFaultError, DeviceFullError
from instep_core.messages import WorkerInfo
from instep_core.peers import Peers
from instep_kernels.cache_layers import CacheMemory
from instep_kernels.gpu.device import Gpu
from instep_kernels.low_rank import MAX_ADAPTER_SLOTS
from instep_kernels.ops import Backend, Forward, Program
from instep_workers.engine.adapter_memory import LocalAdapters
from instep_workers.engine.adapter_store import AdapterStore
from instep_workers.engine.admission import Limits
from instep_workers.engine.engine import Engine
from instep_workers.engine.image_encoder import ImageEncoder
from instep_workers.engine.model_runner import ModelRunner, Runner
from instep_workers.engine.split_runner import SplitRunner
from instep_workers.fingerprint import engine_id, source_digest
from instep_workers.hardware import devices
from instep_workers.hardware import host as machine
from instep_workers.hardware.gpu_monitor import GpuReadings
from instep_workers.kv_cache.layout import kv_dtype_for
from instep_workers.kv_cache.sizing import CacheSize
from instep_workers.kv_stores.opening import check_stores, open_stores
from instep_workers.kv_transfer.exchange import Exchange, block_scope
from instep_workers.kv_transfer.memory import BlockMemory
from instep_workers.loading.load import (
    LoadedModel,
    check_workers_fit,
    find_model,
    load_model,
    load_split,
)
from instep_workers.parallel.adapters import AdapterServer, GroupAdapters, SetAdapter
from instep_workers.parallel.gpu_readings import receive_readings, sending_readings
from instep_workers.parallel.group import ClosedError, Follower, Leader
from instep_workers.parallel.rendezvous import LOOPBACK, Rendezvous
from instep_workers.parallel.rows import RowServer, Settle
from instep_workers.parallel.runner import GroupRunner
from instep_workers.parallel.stage import CopyPage, RunStep, StepStarted
from instep_workers.planning.preflight import check_before_download
from instep_workers.sharding.ranks import ALONE, Ranks
from instep_workers.speculation.drafter import DraftSource
from instep_workers.speculation.sources import default_draft_source, load_draft_source
from instep_workers.speculation.speculator import Speculator
from instep_workers.speculation.suffix import SuffixDrafter
from instep_workers.startup.offload import with_gpu_layers
from instep_workers.startup.preparation import prepare

_log = logging.getLogger(__name__)

_RANK_MAIN = "instep_workers.startup.rank_main"


def start_engine(
    config: EngineConfig,
    backend: Backend | None = None,
    *,
    rendezvous: Rendezvous | None = None,
    on_lost: Callable[[DeviceFaultError], None] | None = None,
    peers: Peers | None = None,
    gpus: GpuReadings | None = None,
) -> tuple[Engine, WorkerInfo]:
    """As rank 0. Without a rendezvous, it starts any other ranks itself.

    `on_lost` is called from another thread when a rank is lost, even between steps. `gpus` gets
    the readings of every rank's GPU.
    """
    check_stores(config)
    if config.ranks == 1:
        if rendezvous:
            rendezvous.close()
        backend = backend or _open_backend(config, ALONE)
        if gpus:
            gpus.watch(devices.cuda_ordinal(backend))
        return _start(config, backend, ALONE, peers)
    spawn = rendezvous is None
    if spawn:
        config = _for_this_machine(config)
    leader = Leader(config, on_lost)
    try:
        with closing(rendezvous or Rendezvous()) as rendezvous:
            leader.gather(rendezvous, spawn=_RANK_MAIN if spawn else None)
        backend = backend or _open_backend(config, leader)
        receive_readings(leader, gpus or GpuReadings())
        leader.connect(_gpu_of(backend), rendezvous.step_timeout)
        if gpus:
            gpus.watch(devices.cuda_ordinal(backend))
        return _start(config, backend, leader, peers)
    except BaseException as error:
        leader.close(error)
        raise


def follow(
    config: EngineConfig,
    rank: int,
    address: str,
    host: str = LOOPBACK,
    backend: Backend | None = None,
) -> None:
    """Serves as one of a worker's other ranks until it closes. Raises if it fails instead.

    `address` is that of rank 0's rendezvous, and `host` is where the others reach this rank.
    """
    follower = Follower(config, rank)
    try:
        follower.join(address, host)
        backend = backend or _open_backend(config, follower)
        follower.connect(_gpu_of(backend))
        with sending_readings(follower, devices.cuda_ordinal(backend)):
            _serve(config, backend, follower)
    except ClosedError:
        follower.close()
    except BaseException as error:
        follower.close(error)
        raise


def build_engine(
    loaded: LoadedModel,
    backend: Backend,
    config: EngineConfig,
    draft: DraftSource | None = None,
    ranks: Ranks = ALONE,
) -> tuple[Engine, CacheSize, BlockMemory]:
    """An engine with an empty cache of its own and no tiers. Several can share one model."""
    model, ready = loaded.model, prepare(loaded, backend, config, draft, ranks)
    size, storage = ready.size, ready.storage
    if size.max_context < (config.max_context or model.max_context):
        _log.warning("The context is limited to %d tokens by the cache's size", size.max_context)
    encoder = ImageEncoder(model.vision, config.encoder_cache_memory) if model.vision else None
    runner: Runner
    target_cache = ready.target_cache
    if isinstance(ranks, Leader):
        runner = group = GroupRunner(backend, ranks, ready.stage, encoder)
        storage = replace(storage, copy_page=group.copy_page)
        target_cache = replace(
            target_cache, compile=partial(group.compile_head, target_cache.compile)
        )
    elif host := ready.host:
        runner = SplitRunner(
            host=host.layers.backend,
            host_program=host.program,
            backend=backend,
            program=ready.stage.program,
            encoder=encoder,
        )
    else:
        runner = ModelRunner(backend, ready.stage.program, encoder)
    speculator = None
    if draft:
        drafter = draft.start(target_cache)
        speculator = Speculator(
            drafter,
            beside=None if drafter.cheap or config.draft_tokens else SuffixDrafter(),
            fixed_depth=config.draft_tokens,
            drafts_per_step=size.drafts_per_step(config.largest_step),
            overlaps=runner.feeds_sampled,
        )
    limits = Limits(
        vocab_size=model.vocab_size,
        max_context=size.max_context,
        step_tokens=config.largest_step,
        max_running=size.max_running,
    )
    own = LocalAdapters(loaded)
    memory = GroupAdapters(ranks, own) if isinstance(ranks, Leader) else own
    adapters = AdapterStore(memory, size.adapter_bytes)
    engine = Engine(runner, storage, limits, speculator, adapters=adapters)
    return engine, size, ready.travel.block_memory(runner)


def _for_this_machine(config: EngineConfig) -> EngineConfig:
    """Refuses what it can before any process is started."""
    config = replace(config, device=devices.resolve_device(config.device))
    if config.device == "cuda" and (count := devices.gpu_count()) < config.ranks:
        raise ConfigError(
            f"{config.ranks} ranks need a GPU each, but this machine has {count}. "
            "Lower --tensor-parallel or --pipeline-parallel."
        )
    check_before_download(config, config.ranks)
    check_workers_fit(find_model(config), replace(config, host_workers=1))
    return config


def _threads(config: EngineConfig, ranks: Ranks) -> int:
    return config.threads or max(1, machine.usable_cores() // (config.host_workers * ranks.on_host))


def _open_backend(config: EngineConfig, ranks: Ranks) -> Backend:
    return devices.open_backend(config, _threads(config, ranks))


def _for_device(config: EngineConfig, backend: Backend) -> EngineConfig:
    return replace(config, device="cuda" if devices.on_gpu(backend) else "cpu")


def _gpu_of(backend: Backend) -> Gpu:
    return backend.gpu if devices.on_gpu(backend) else Gpu()


def _start(
    config: EngineConfig, backend: Backend, ranks: Ranks, peers: Peers | None
) -> tuple[Engine, WorkerInfo]:
    config = _for_device(config, backend)
    kv_dtype = kv_dtype_for(config, on_gpu=devices.on_gpu(backend))
    check_before_download(config, ranks.on_host)
    config = with_gpu_layers(config, backend)
    if isinstance(config.gpu_layers, int):
        cpu = devices.open_cpu(
            _threads(config, ranks),
            "use a model that fits the GPU whole",
            not config.no_matrix_unit,
        )
        loaded = load_split(config, cpu, backend, config.gpu_layers)
    else:
        loaded = load_model(config, backend, ranks)
    draft = load_draft_source(config, loaded, backend) or default_draft_source(config)
    engine, size, blocks = build_engine(loaded, backend, config, draft, ranks)
    # Neither the drafter nor the layout of ranks can change an answer.
    settings = {
        "model": loaded.identity,
        "cache": kv_dtype,
        "devices": _devices(backend, loaded, ranks),
    }
    if loaded.host:
        # A layer has other bits on a CPU than on a GPU.
        settings["split"] = {"gpu_layers": config.gpu_layers, "host": loaded.host.backend.kind}
    scope = block_scope(engine_id(settings), blocks)
    stores = open_stores(config, scope, blocks.format.largest_bytes)
    info = WorkerInfo(
        pid=os.getpid(),
        engine_id=engine_id(settings),
        vocab_size=engine.limits.vocab_size,
        max_context=size.max_context,
        cache_tokens=size.tokens,
        threads=_threads(config, ranks),
        kernels=f"{loaded.host.backend.name}+{backend.name}" if loaded.host else backend.name,
        fixed_bytes=machine.resident_memory() + size.state_bytes,
        cache_bytes=size.cache_bytes,
        block_scope=scope,
        block_token_bytes=blocks.format.token_bytes,
        adapter_memory=size.adapter_bytes,
        max_adapters=MAX_ADAPTER_SLOTS,
    )
    # After the measurement of `fixed_bytes`, since prefaulted pages count as the cache's.
    always, prefault = config.kv_load == "always", bool(stores) or config.has_peers
    engine.attach(
        Exchange(engine, blocks, scope, stores, peers, always_load=always, prefault=prefault)
    )
    return engine, info


def _devices(backend: Backend, loaded: LoadedModel, ranks: Ranks) -> list[object]:
    """Every rank's device identity. As the last exchange of startup, it is also a barrier."""
    each = ranks.all_gather_object(_device_identity(backend, loaded))
    return each[:1] if each.count(each[0]) == len(each) else list(each)


def _device_identity(backend: Backend, loaded: LoadedModel) -> object:
    """The device's part of the engine id, once the model has run a step."""
    if not devices.on_gpu(backend):
        return backend.kind
    attention = backend.attention.settle(loaded.cache_layers, images=bool(loaded.model.vision))
    # No golden bits guard a GPU's arithmetic, so any edit of its kernels counts as a change.
    kernels = source_digest("instep_kernels.gpu")
    return {"kind": backend.kind, "attention": attention, "kernels": kernels}


def _serve(config: EngineConfig, backend: Backend, follower: Follower) -> None:
    config = _for_device(config, backend)
    check_before_download(config, follower.on_host)
    loaded = load_model(config, backend, follower)
    draft = load_draft_source(config, loaded, backend)
    ready = prepare(loaded, backend, config, draft, follower)
    stage, communicator = ready.stage, follower.communicator
    assert communicator is not None

    def compile_head(forward: Forward, memory: CacheMemory) -> Program:
        stage.head_programs.append(ready.target_cache.compile(forward, memory))
        return stage.head_programs[-1]

    if draft:
        draft.start(replace(ready.target_cache, compile=compile_head))
    rows = RowServer(follower, ready.travel.memory)
    adapters = AdapterServer(follower, LocalAdapters(loaded))
    _devices(backend, loaded, follower)
    follower.report_progress(backend.ops_run)
    while True:
        command = cast(RunStep | CopyPage | Settle | SetAdapter, follower.receive())
        if isinstance(command, Settle):
            rows.serve(command)
            continue
        if isinstance(command, SetAdapter):
            adapters.apply(command)
            continue
        with follower.in_lockstep():
            results = stage.execute(command, communicator)
        # A head's failure only spoils drafts, which the model verifies anyway.
        if stage.lockstep and isinstance(command, RunStep) and command.head is None:
            follower.send(StepStarted(results if isinstance(results, DeviceFullError) else None))
        del results
