"""One case of `instep check`, and the ways it can end. Importing this does not import torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from instep_core.config import Numerics

if TYPE_CHECKING:
    from instep_kernels.ops import Backend

Part = Literal["kernels", "exactness", "ranks", "speed"]
GIB = 2**30


class CheckError(Exception):
    """What a case found, in words for the operator."""


class SkipError(Exception):
    """Why this machine cannot run a case."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise CheckError(otherwise)


@dataclass(frozen=True, slots=True)
class Needs:
    """What a case takes from the cases that run beside it."""

    gpu_bytes: int = 0
    """Beyond what any process holds."""
    alone: bool = False
    """Whether it needs the whole machine, as a timing does."""


@dataclass(frozen=True, slots=True)
class CheckCase:
    """`run` gets a new back end. It says what it saw, or raises."""

    run: Callable[["Backend"], str]
    needs: Needs = Needs()
    numerics: Numerics = "exact"


@dataclass(frozen=True, slots=True)
class Outcome:
    """How one case ended."""

    name: str
    status: Literal["ok", "skipped", "failed"]
    text: str
    seconds: float
    traceback: str = ""
