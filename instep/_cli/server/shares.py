"""Divides this machine's GPUs, cores and memory among the workers of several models."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from instep_cluster.config import ClusterConfig, NoRoomError
from instep_core.errors import InstepError

_MIB = 2**20

logger = logging.getLogger(__name__)


def check_gpus(models: Sequence[ClusterConfig]) -> None:
    on_gpus = [model for model in models if model.local_gpus]
    needed = sum(model.most_ranks for model in on_gpus)
    if on_gpus and needed > on_gpus[0].local_gpus:
        each = ", ".join(f"{model.most_ranks} for {model.router.model_name!r}" for model in on_gpus)
        raise NoRoomError(
            f"The models need {needed} GPUs ({each}), and this machine has "
            f"{on_gpus[0].local_gpus}. Each rank takes a whole one. Ask for fewer workers or "
            "ranks, or give a small model `device: cpu` in a --config file."
        )


def divide_machine(models: Sequence[ClusterConfig]) -> list[ClusterConfig]:
    """CPU ranks get equal shares of the cores, and workers of the memory that weights leave.

    Weights are counted in the models' order, and a model whose weights do not fit fails.
    """
    from instep_workers.hardware import host

    free, divided = host.free_memory(), list(models)
    for index, model in enumerate(models):
        if not _on_these_cores(model):
            continue
        try:
            free -= _weight_bytes(model, free)
        except InstepError as failure:
            logger.error("The model %r is not served. %s", model.router.model_name, failure)
            divided[index] = replace(model, failed=True)
    sharing = [model for model in divided if _on_these_cores(model)]
    if not sharing:
        return divided
    asked = sum((model.engine.threads or 0) * model.most_ranks for model in sharing)
    ranks = sum(model.most_ranks for model in sharing if not model.engine.threads)
    threads = max(1, (host.usable_cores() - asked) // max(ranks, 1))
    memory = free // sum(model.engine.host_workers for model in sharing)

    def with_share(model: ClusterConfig) -> ClusterConfig:
        own = model.engine.threads or threads
        return replace(model, engine=replace(model.engine, threads=own, memory_share=memory))

    return [with_share(model) if _on_these_cores(model) else model for model in divided]


def _on_these_cores(model: ClusterConfig) -> bool:
    return model.workers_are_local and model.engine.device == "cpu" and not model.failed


def _weight_bytes(model: ClusterConfig, free: int) -> int:
    """Of all of its workers."""
    from instep_kernels.quantization.blocks import BLOCK_KINDS
    from instep_workers.loading.footprint import loaded_bytes
    from instep_workers.loading.load import find_model
    from instep_workers.loading.source import ModelSource
    from instep_workers.sharding.shard import Shard

    engine = model.engine
    source = ModelSource(find_model(engine), engine)
    ranks = (source.weights(Shard.of(engine, rank)) for rank in range(engine.ranks))
    needed = engine.host_workers * int(sum(loaded_bytes(r, engine, BLOCK_KINDS) for r in ranks))
    if needed > free:
        raise NoRoomError(
            f"Its workers' weights need {needed // _MIB} MiB, and the models before it leave "
            f"{free // _MIB} MiB. Ask for fewer workers, or quantise a model."
        )
    return needed
