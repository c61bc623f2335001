"""A plan as text and as JSON."""

from dataclasses import asdict, replace

from instep_core.config import EngineConfig
from instep_workers.planning.gpus import GpuSpec
from instep_workers.planning.planner import Plan


def as_json(
    config: EngineConfig, gpu: GpuSpec, plan: Plan, smallest: Plan | None
) -> dict[str, object]:
    return {
        "model": config.model,
        "gpu": gpu.name,
        "gpu_bytes": gpu.memory,
        "step_tokens": _step_tokens(config, plan),
        **asdict(plan),
        "smallest": smallest and asdict(smallest),
    }


def as_text(config: EngineConfig, gpu: GpuSpec, plan: Plan, smallest: Plan | None) -> str:
    sizes = {
        f"Usable ({config.gpu_memory_fraction:g} of {gpu.memory / 2**30:g} GiB)": plan.usable_bytes,
        "Weights": plan.weight_bytes,
        f"A step of {_step_tokens(config, plan):,} tokens": plan.step_bytes,
        "CUDA graphs": plan.graph_bytes,
        **({"Drafter": plan.drafter_bytes} if plan.drafter_bytes else {}),
        **({"Encoding an image": plan.image_bytes} if plan.image_bytes else {}),
        **({"Spare transfer buffer": plan.spare_bytes} if plan.spare_bytes else {}),
        "Allowance for CUDA" + (" and NCCL" if config.ranks > 1 else ""): plan.overhead_bytes,
        "Left for the cache" if plan.free_bytes >= 0 else "Missing": abs(plan.free_bytes),
        **({"  of which for adapters": plan.adapter_bytes} if plan.adapter_bytes else {}),
    }
    verdict = "fits" if plan.fits else "does not fit"
    where = "On the fullest GPU:" if config.ranks > 1 else "On the GPU:"
    if plan.gpu_layers is not None:
        where = f"On the GPU, the last {plan.gpu_layers} of {plan.layers} layers:"
    lines = [
        f"{config.model} {verdict} on {config.ranks} x {gpu.name} ({plan.flags}).",
        "",
        *_table(where, sizes),
    ]
    if plan.gpu_layers is not None:
        on_host = {"Weights": plan.host_weight_bytes, "Cache": plan.host_cache_bytes}
        where = f"In host memory, the {plan.layers - plan.gpu_layers} that the CPU runs:"
        lines += _table(where, on_host)
    if plan.cache_tokens:
        lines.append(
            f"The cache holds {plan.cache_tokens:,} tokens: a context of up to "
            f"{plan.max_context:,}, and up to {plan.max_running:,} running requests."
        )
        if plan.sliding_window and plan.max_context > plan.cache_tokens:
            lines.append(
                "A context can be longer than the cache, since layers with a sliding window keep "
                f"only its last {plan.sliding_window:,} tokens."
            )
    elif config.cache_tokens:
        lines.append(f"There is no room for --cache-tokens {config.cache_tokens}.")
    if plan.exchanged_bytes:
        lines.append(f"In that step the rank receives {plan.exchanged_bytes / 1e9:.2f} GB.")
    lines.append(f"A decode step launches {plan.decode_launches:,} kernels.")
    whole = " with no layers on the CPU" if plan.gpu_layers is not None else ""
    return "\n".join([*lines, suggestion(smallest, whole)])


def _step_tokens(config: EngineConfig, plan: Plan) -> int:
    return replace(config, gpu_layers=plan.gpu_layers).largest_step


def _table(heading: str, sizes: dict[str, int]) -> list[str]:
    rows = (f"  {name:<30}{size / 2**30:>8.2f} GiB" for name, size in sizes.items())
    return [heading, *rows, ""]


def suggestion(smallest: Plan | None, condition: str = "") -> str:
    if smallest is None:
        return (
            f"No layout fits these GPUs{condition}. Lower --step-tokens, --max-context or "
            "--cache-tokens, or use quantised weights or larger GPUs."
        )
    # From three ranks on, a smaller but uneven layout may fit too.
    even = smallest.even_heads and smallest.tensor_parallel > 2
    return (
        f"The smallest layout that fits{condition}{' and divides the heads evenly' * even} is "
        f"{smallest.flags}, with a cache of {smallest.cache_tokens:,} tokens."
    )
