"""Starts the processor's matrix unit, AMX or i8mm, for the quantised matmuls of many rows."""

import logging
from functools import cache

from instep_kernels.cpu import _native

_log = logging.getLogger(__name__)


@cache
def start_matrix_unit() -> None:
    """Once for each process. The unit serves only if it repeats the vector kernels' bits."""
    if (detected := _native.detect_matrix_unit()) is None:
        return
    name, isa = detected
    try:
        _native.start_matrix_unit(name, isa)
    except RuntimeError as error:
        _log.warning("Not using %s: %s. Answers are the same with %s alone.", name, error, isa)


def kernels_name(isa: str) -> str:
    """Such as `cpu/avx2`, or `cpu/avx512/amx`."""
    unit = _native.matrix_unit_of(isa)
    return f"cpu/{isa}/{unit}" if unit else f"cpu/{isa}"
