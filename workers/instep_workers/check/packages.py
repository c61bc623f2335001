"""The GPU's own checks: third-party attention at real models' shapes, and CUDA graphs."""

from functools import partial

from instep_kernels.gpu.attention.library import AttentionLibrary, AttentionSpec, UnusableError
from instep_kernels.gpu.attention.startup_check import check_library
from instep_kernels.gpu.attention.table import ANY_ENCODER, TABLE, Role
from instep_kernels.gpu.device import Gpu
from instep_workers.check.report import CheckReport, require

_LAYERS = (
    AttentionSpec(query_heads=32, heads=8, head_size=128),
    AttentionSpec(query_heads=15, heads=5, head_size=64),
    AttentionSpec(query_heads=8, heads=4, head_size=256, window=512),
)


def check_packages(gpu: Gpu, report: CheckReport) -> None:
    if gpu.capability is None:
        return
    report.heading("Attention packages")
    for role, entry in TABLE.items():
        name = f"{entry.package} ({role})"
        try:
            library = entry.open(gpu.capability)
        except UnusableError as error:
            report.note(f"{name} is not used, since {error}")
            continue
        for spec in (ANY_ENCODER,) if role == "encoder" else _LAYERS:
            if not library.objection(spec):
                report.check(f"{name} for {spec}", partial(_try, gpu, library, spec, role))


def _try(gpu: Gpu, library: AttentionLibrary, spec: AttentionSpec, role: Role) -> str:
    failure = check_library(gpu, library, spec, role)
    require(not failure, f"{failure}, so workers will not use it")
    return f"version {library.version}"


def check_graphs(gpu: Gpu) -> str:
    require(not gpu.failed_captures, f"{gpu.failed_captures} captures failed")
    require(gpu.replays, "no graph was replayed")
    return f"{gpu.replays} of those steps were replays"
