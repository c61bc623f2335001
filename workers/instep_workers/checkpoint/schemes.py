"""How a checkpoint says that its matrices are quantised. Importing this does not import torch."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

Layout = Literal["fp8", "gptq", "gptq_v2", "awq", "compressed-tensors", "modelopt", "mxfp4"]


@dataclass(frozen=True, slots=True)
class Scheme:
    """One way of quantising a matrix."""

    number: Literal["int", "fp8", "mxfp4", "nvfp4"]
    bits: int = 4
    group: int | None = None
    """How many inputs share an integer's scale. None is a whole row."""
    zero_points: bool = False


FP8, MXFP4, NVFP4 = Scheme("fp8", 8), Scheme("mxfp4"), Scheme("nvfp4")

Rule = tuple[str, Scheme | None]
"""A regular expression for the start of a module's name, and its scheme. None is floats."""


@dataclass(frozen=True)
class Quantization:
    """A checkpoint's `quantization_config`, whichever library wrote it.

    Libraries rename modules when they save, so loading goes by the tensors that are there, and
    only checks them against `schemes`. `scheme_of` is for estimates from config.json alone.
    """

    layout: Layout
    """Which tensors hold a matrix, and how they are packed."""
    rules: Sequence[Rule]
    """The first that matches applies."""
    named: Mapping[str, Scheme | None] = field(default_factory=dict)
    """Modules with a scheme of their own, which goes before the rules."""
    not_applied: Sequence[str] = ()
    """What else the checkpoint would have quantised: activations, or the KV cache."""

    @cached_property
    def schemes(self) -> frozenset[Scheme]:
        return frozenset(filter(None, (*self.named.values(), *(rule[1] for rule in self.rules))))

    def scheme_of(self, module: str) -> Scheme | None:
        if module in self.named:
            return self.named[module]
        return next((scheme for pattern, scheme in self._compiled if pattern.match(module)), None)

    @cached_property
    def _compiled(self) -> list[tuple[re.Pattern[str], Scheme | None]]:
        compiled = []
        for pattern, scheme in self.rules:
            try:
                compiled.append((re.compile(pattern), scheme))
            except re.error:  # GPTQModel's are PCRE, which has more forms than Python.
                continue
        return compiled
