"""Refuses a layout that cannot fit before its weights are downloaded.

Importing this module does not import torch, and neither does a model that needs no download.
"""

from collections import Counter
from contextlib import ExitStack
from dataclasses import replace

from instep_core.checkpoint.model_files import ModelFiles
from instep_core.checkpoint.model_outline import model_outline, needs_download
from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_workers.hardware import devices, host
from instep_workers.models.registry import check_supported
from instep_workers.planning.gpus import GpuSpec, installed_gpu


def check_before_download(config: EngineConfig, local_ranks: int, workers: int = 1) -> None:
    """This machine is to hold `local_ranks` ranks of each of `workers` workers.

    Weights that are here already are left to the worker, which measures what this only traces.
    """
    if not needs_download(config.model, config.revision):
        return
    with ExitStack() as stack:
        try:
            files = stack.enter_context(
                model_outline(config.model, config.revision, check_supported)
            )
        except ConfigError:
            return  # The download says what is wrong, or succeeds where a partial read did not.
        if files.pooling:
            return  # It has no cache to plan, and the worker checks that its weights fit.
        if devices.resolve_device(config.device) == "cuda":
            # A drafter would have to be downloaded, and leaving it out refuses nothing that fits.
            alone = replace(config, draft=None, draft_tokens=None, draft_layers=None)
            _check_gpu(files, alone, installed_gpu(), workers)
        else:
            _check_host(files, config, local_ranks, workers)


def _check_gpu(files: ModelFiles, config: EngineConfig, gpu: GpuSpec, workers: int) -> None:
    from instep_kernels.quantization.blocks import BLOCK_KINDS
    from instep_workers.loading.footprint import check_host_layers_fit
    from instep_workers.planning.planner import Planner
    from instep_workers.planning.report import suggestion

    planner = Planner(files, config, gpu)
    if (gpu_layers := planner.gpu_layers()) is not None:
        weights, split = (
            planner.host_layers(gpu_layers).kept,
            replace(config, gpu_layers=gpu_layers),
        )
        check_host_layers_fit(weights, split, BLOCK_KINDS, host.free_memory(), workers)
    # Without the allowances, so that no guess refuses a layout that might start.
    lenient = Planner(files, config, gpu, allowances=False)
    plan = lenient.plan(config.tensor_parallel, config.pipeline_parallel, gpu_layers)
    if plan.cache_tokens:
        return
    cache = f"a cache of {config.cache_tokens} tokens" if config.cache_tokens else "a cache"
    steps = plan.step_bytes + plan.graph_bytes + plan.spare_bytes + plan.image_bytes
    searched = config.ranks == 1 and not isinstance(config.gpu_layers, int)
    tried = ", nor with any --gpu-layers" if searched else ""
    raise ConfigError(
        f"{config.model} does not fit with {plan.flags}{tried}: on each {gpu.name}, "
        f"the weights take {devices.gib(plan.weight_bytes)} and steps "
        f"{devices.gib(steps)}, which leaves no "
        f"room for {cache} in the {devices.gib(plan.usable_bytes)} that "
        f"--gpu-memory-fraction {config.gpu_memory_fraction:g} allows. "
        f"{suggestion(planner.smallest())} No weights were downloaded."
    )


def _check_host(files: ModelFiles, config: EngineConfig, ranks: int, workers: int) -> None:
    from instep_kernels.quantization.blocks import BLOCK_KINDS
    from instep_workers.loading.footprint import check_fits
    from instep_workers.planning.meta_weights import build_on_meta
    from instep_workers.sharding.shard import Shard

    each = (build_on_meta(files, config, Shard.of(config, rank), None)[1] for rank in range(ranks))
    weights = sum((state.kept for state in each), Counter[str]())
    check_fits(weights, config, BLOCK_KINDS, host.free_memory(), workers)
