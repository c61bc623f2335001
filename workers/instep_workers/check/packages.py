"""Third-party attention at real models' shapes."""

from instep_kernels.gpu.attention.library import AttentionSpec, UnusableError
from instep_kernels.gpu.attention.startup_check import check_library
from instep_kernels.gpu.attention.table import ANY_ENCODER, TABLE, Role
from instep_kernels.ops import Backend
from instep_workers.check.case import SkipError, require
from instep_workers.hardware import devices

_LAYERS = (
    AttentionSpec(query_heads=32, heads=8, head_size=128),
    AttentionSpec(query_heads=15, heads=5, head_size=64),
    AttentionSpec(query_heads=8, heads=4, head_size=256, window=512),
)

TRIALS = {
    f"{entry.package}/{role}/head-of-{spec.head_size}": (role, spec)
    for role, entry in TABLE.items()
    for spec in ((ANY_ENCODER,) if role == "encoder" else _LAYERS)
}


def check_package(backend: Backend, role: Role, spec: AttentionSpec) -> str:
    if not devices.on_gpu(backend) or backend.gpu.capability is None:
        raise SkipError("it needs a GPU")
    try:
        library = TABLE[role].open(backend.gpu.capability)
    except UnusableError as error:
        raise SkipError(f"it is not used, since {error}") from error
    if objection := library.objection(spec):
        raise SkipError(f"it is not used for {spec}, since {objection}")
    failure = check_library(backend.gpu, library, spec, role)
    require(not failure, f"{failure}, so workers will not use it")
    return f"version {library.version}, for {spec}"
