"""Puts together the engine of an embedder or a reranker."""

import os
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from instep_core.checkpoint.model_files import local_path, resolve_model
from instep_core.checkpoint.pooling import Dense, PoolingModel
from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_core.messages import WorkerInfo
from instep_kernels.ops import Backend
from instep_workers.fingerprint import engine_id, source_digest
from instep_workers.hardware import devices, host
from instep_workers.hardware.gpu_monitor import GpuReadings
from instep_workers.kv_cache.layout import kv_dtype_for
from instep_workers.loading.load import find_model, load_whole
from instep_workers.loading.source import ModelSource
from instep_workers.models.registry import check_supported
from instep_workers.pooling.engine import PoolingEngine
from instep_workers.pooling.model import build_pooled
from instep_workers.pooling.runner import PoolingRunner, StepLimits, Text

# On a CPU, a step's activations then stay in the cores' caches.
_STEP_TOKENS_PER_THREAD, _FEWEST_STEP_TOKENS = 128, 256
_GPU_STEP_TOKENS = 16384
# There is no cache, but routers size their queues by it.
_QUEUE_TOKENS = 65536


def is_pooling_model(config: EngineConfig) -> bool:
    """Fetches no weights."""
    if ":" in config.model and local_path(config.model, config.revision) is None:
        return False  # A GGUF file on the hub.
    files = resolve_model(
        config.model, config.revision, check_supported, config.mmproj, weights=False
    )
    return files.pooling is not None


def start_pooling_engine(
    config: EngineConfig, backend: Backend | None = None, gpus: GpuReadings | None = None
) -> tuple[PoolingEngine, WorkerInfo]:
    _check_settings(config)
    files = find_model(config)
    assert files.pooling is not None
    threads = config.threads or max(1, host.usable_cores() // config.host_workers)
    backend = backend or devices.open_backend(config, threads)
    if gpus:
        gpus.watch(devices.cuda_ordinal(backend))
    # One layer's keys take little room, so by default they are rounded only if the weights are.
    kinds = {tensor.kind for tensor in ModelSource(files, config).tensors}
    if config.dtype == "auto" and not config.quantize and kinds == {"F32"}:
        config = replace(config, dtype="float32")
    kv_dtype = kv_dtype_for(config, on_gpu=devices.on_gpu(backend))
    build = partial(build_pooled, files.pooling, half=kv_dtype != torch.float32)
    model, cache_layers, identity = load_whole(files, config, backend, build)

    on_cpu = max(_STEP_TOKENS_PER_THREAD * threads, _FEWEST_STEP_TOKENS)
    usual = _GPU_STEP_TOKENS if devices.on_gpu(backend) else on_cpu
    longest = min(model.body.max_context, config.max_context or model.body.max_context)
    limits = StepLimits(
        tokens=config.step_tokens or usual, texts=config.max_running, longest_text=longest
    )
    runner = PoolingRunner(backend, model, cache_layers, kv_dtype, limits)
    runner.run([Text(np.zeros(1, np.int32), 1)])  # A GPU compiles its kernels.

    device: object = backend.kind
    if devices.on_gpu(backend):
        attention = backend.attention.settle(cache_layers, images=False)
        device = [backend.kind, attention, source_digest("instep_kernels.gpu")]
    settings = {
        "model": identity,
        "pooling": _arithmetic(files.pooling),
        "cache": kv_dtype,
        "devices": [device],
    }
    info = WorkerInfo(
        pid=os.getpid(),
        engine_id=engine_id(settings),
        vocab_size=runner.vocab_size,
        max_context=longest,
        cache_tokens=max(config.cache_tokens or _QUEUE_TOKENS, longest),
        threads=threads,
        kernels=backend.name,
        fixed_bytes=host.resident_memory(),
    )
    return PoolingEngine(runner), info


def _check_settings(config: EngineConfig) -> None:
    given = {
        "--tensor-parallel": config.tensor_parallel > 1,
        "--pipeline-parallel": config.pipeline_parallel > 1,
        "--gpu-layers": isinstance(config.gpu_layers, int),
        "--draft": config.named_draft,
        "--kv-host-memory": config.kv_host_memory,
        "--kv-disk": config.kv_disk,
    }
    if flags := " and ".join(flag for flag, value in given.items() if value):
        raise ConfigError(
            f"{config.model} is an embedder or a reranker, which runs whole on one device and "
            f"keeps no cache. Leave out {flags}."
        )


def _arithmetic(pooling: PoolingModel) -> object:
    """What the worker does with the hidden states. The layers' weights are among the model's."""
    layers = [each.activation if isinstance(each, Dense) else "norm" for each in pooling.layers]
    return [pooling.modes, layers, pooling.head, pooling.score_tokens]
