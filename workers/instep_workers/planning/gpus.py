"""The GPUs that a plan can be made for. Importing this module does not import torch."""

import re
from dataclasses import dataclass

from instep_core.errors import ConfigError


@dataclass(frozen=True, slots=True)
class GpuSpec:
    name: str
    memory: int
    """In bytes."""
    capability: tuple[int, int]


def _spec(
    name: str, gigabytes: int, capability: tuple[int, int], *, inline_ecc: bool = False
) -> GpuSpec:
    """A GPU's nominal GB are 2**30 bytes. ECC, on by default, takes a sixteenth of GDDR6."""
    memory = gigabytes * 2**30
    return GpuSpec(name, memory - memory // 16 if inline_ecc else memory, capability)


GPUS = {
    spec.name: spec
    for spec in (
        _spec("a10", 24, (8, 6), inline_ecc=True),
        _spec("a10g", 24, (8, 6), inline_ecc=True),
        _spec("a40", 48, (8, 6), inline_ecc=True),
        _spec("a100-40gb", 40, (8, 0)),
        _spec("a100", 80, (8, 0)),
        _spec("l4", 24, (8, 9), inline_ecc=True),
        _spec("l40s", 48, (8, 9), inline_ecc=True),
        _spec("h100", 80, (9, 0)),
        _spec("h100-nvl", 94, (9, 0)),
        _spec("h200", 141, (9, 0)),
        _spec("b200", 180, (10, 0)),
        _spec("rtx-3060", 12, (8, 6)),
        _spec("rtx-3090", 24, (8, 6)),
        _spec("rtx-4070", 12, (8, 9)),
        _spec("rtx-4080", 16, (8, 9)),
        _spec("rtx-4090", 24, (8, 9)),
        _spec("rtx-5080", 16, (12, 0)),
        _spec("rtx-5090", 32, (12, 0)),
        _spec("rtx-a4000", 16, (8, 6)),
        _spec("rtx-a6000", 48, (8, 6)),
        _spec("rtx-pro-6000", 96, (12, 0)),
    )
}


def gpu_named(name: str) -> GpuSpec:
    """Case and punctuation do not matter, and the name may end in its memory, as A100-80GB does."""
    for spec in GPUS.values():
        if _plain(name) in (_plain(spec.name), _plain(f"{spec.name}{spec.memory >> 30}gb")):
            return spec
    raise ConfigError(f"The GPU {name!r} is not known; expected one of {', '.join(GPUS)}.")


def installed_gpu() -> GpuSpec:
    import torch

    found = torch.cuda.get_device_properties(torch.cuda.current_device())
    return GpuSpec(found.name, found.total_memory, (found.major, found.minor))


def _plain(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())
