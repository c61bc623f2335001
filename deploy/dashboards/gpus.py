"""The panels about GPUs. They are empty for workers on CPUs."""

from deploy.dashboards.queries import recent, series
from deploy.dashboards.widgets import Panel, graph

_LEGEND = "{{worker}} rank {{rank}}"


def gpu_panels() -> list[Panel]:
    return [
        graph(
            "GPU utilisation",
            "The share of the time in which a kernel ran. MIG instances have none.",
            "percentunit",
            {_LEGEND: _each("utilization_ratio")},
        ),
        graph(
            "GPU memory in use",
            "The cache is allocated at the start, so it is nearly full under any load.",
            "percentunit",
            {_LEGEND: f"{_each('memory_used_bytes')} / {_each('memory_capacity_bytes')}"},
        ),
        graph("GPU temperature", "Of the die.", "celsius", {_LEGEND: _each("temperature_celsius")}),
        graph(
            "GPU power",
            "Of each board's limit.",
            "percentunit",
            {_LEGEND: f"{_each('power_watts')} / {_each('power_limit_watts')}"},
        ),
        graph(
            "GPUs slowed or silent",
            "power_cap is usual under full load. The others point to cooling or hardware.",
            "short",
            {
                "{{reason}}": f"sum by (reason) ({series('gpu_throttled')})",
                "not responding": f"sum(1 - {series('gpu_responding')})",
            },
        ),
        graph(
            "GPU errors",
            "The gpu label of instep_gpu_errors_total says which GPU had them.",
            "short",
            {"{{kind}}": recent("gpu_errors_total", by="kind")},
        ),
    ]


def _each(name: str) -> str:
    return f"max by (worker, rank) ({series(f'gpu_{name}')})"
