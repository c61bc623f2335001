"""A comparison case: a few ops on random weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from instep_kernels.cache_layers import CacheLayer
from instep_kernels.handles import Act, Matrix, Vector
from instep_kernels.low_rank import AdapterTable, LowRank, Site
from instep_kernels.ops import Backend, Ops
from instep_kernels.quantization.blocks import FP8_KIND, INTEGER_KINDS, SCALED_KIND, Blocks
from instep_kernels.quantization.codes import SCHEMES, quantize_q8, read_blocks, to_floats

VOCABULARY = 50
ROUNDED = "q8_0"
"""Floats that the back end quantises."""
PERMUTED = "-permuted"
"""Ends the name of a quantised kind whose columns are stored in another order."""
ADAPTER_RANKS = (16, 3, 41)
"""Of the adapter in each slot."""
FLOATS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}

# Where a block keeps its float16 numbers. Its other bytes may hold anything.
_HALVES = {
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    "MXFP4": (),
    "NVFP4": (),
}


def random_blocks(kind: str, outputs: int, inputs: int, random: np.random.Generator) -> Blocks:
    scheme = SCHEMES[kind]
    blocks = random.integers(
        0, 256, (outputs, inputs // scheme.block, scheme.block_bytes), np.uint8
    )
    scales = (
        [(0, np.float32)]
        if kind == FP8_KIND or kind in INTEGER_KINDS
        else [(at, np.float16) for at in _HALVES.get(kind, (0,))]
    )
    for at, dtype in scales:
        numbers = blocks[..., at : at + np.dtype(dtype).itemsize].view(dtype)
        numbers[:] = random.normal(0, 1e-3, numbers.shape)
    if kind == FP8_KIND:
        codes = blocks[..., 4:]
        codes[codes & 0x7F == 0x7F] = 0  # NaN
    elif kind == "MXFP4":
        blocks[..., 0] = 116 + blocks[..., 0] % 8
    elif kind == "NVFP4":
        blocks[..., :4] &= 0x7F
    elif kind in INTEGER_KINDS and INTEGER_KINDS[kind].zero_points:
        zeros = blocks[..., 4:6].view(np.float16)
        zeros[:] = random.integers(0, 2**scheme.bits + 1, zeros.shape)
    scale = float(np.float32(random.uniform(1e-4, 3e-4))) if kind == SCALED_KIND else 1.0
    return Blocks(kind, inputs, blocks.reshape(outputs, -1), scale)


class Weights:
    """A source of seeded random weights. All instances agree, if asked in the same order."""

    def __init__(self, backend: Backend, *, unpacks: bool = False) -> None:
        """With `unpacks`, the back end gets the values of quantised weights as floats."""
        self._backend, self._unpacks, self._random = backend, unpacks, np.random.default_rng(0)

    def matrix(self, kind: str, outputs: int, inputs: int, *, bias: bool = False) -> Matrix:
        kind, permuted = kind.removesuffix(PERMUTED), kind.endswith(PERMUTED)
        added = self._normal(outputs) if bias else None
        if kind in SCHEMES:
            blocks = random_blocks(kind, outputs, inputs, self._random)
            if permuted:
                blocks = replace(blocks, order=self._order(inputs))
            if kind in self._backend.block_kinds and not self._unpacks:
                return self._backend.matrix(blocks, added)
            parts = read_blocks(SCHEMES[kind], torch.from_numpy(blocks.rows))
            floats = to_floats(SCHEMES[kind], parts) * blocks.scale
            if blocks.order is not None:
                floats = floats[:, np.argsort(blocks.order)].contiguous()
            return self._backend.matrix(floats, added)
        floats = self._normal(outputs, inputs) / inputs**0.5
        if kind != ROUNDED:
            return self._backend.matrix(floats.to(FLOATS[kind]), added)
        if not self._unpacks:
            return self._backend.matrix(floats, added, "q8_0")
        rounded = to_floats(SCHEMES["Q8_0"], quantize_q8(floats))
        return self._backend.matrix(rounded[:, :inputs].contiguous(), added)

    def vector(self, size: int, low: float = -1.0, high: float = 1.0) -> Vector:
        return self._backend.vector(torch.from_numpy(self._random.uniform(low, high, size)))

    def adapters(self, sites: Sequence[Site]) -> AdapterTable:
        """Slot 1 has gains and offsets, and slot 2 leaves every second site alone."""
        table = self._backend.adapter_table(sites)
        for slot, rank in enumerate(ADAPTER_RANKS):
            updates = {
                site: LowRank(
                    down=self._normal(rank, site.inputs) / site.inputs**0.5,
                    up=self._normal(site.outputs, rank),
                    scale=rank**-0.5,
                    affine=self._normal(2, site.outputs) if slot == 1 else None,
                )
                for site in (sites[::2] if slot == 2 else sites)
            }
            table.put(slot, table.pack(updates))
        return table

    def _order(self, inputs: int) -> NDArray[np.int32]:
        """Shuffles runs of 32, and each within itself, so that coarse inputs stay coarse."""
        runs = self._random.permutation(np.arange(inputs, dtype=np.int32).reshape(-1, 32))
        return self._random.permuted(runs, axis=1).reshape(-1)

    def _normal(self, *shape: int) -> torch.Tensor:
        return torch.from_numpy(self._random.standard_normal(shape, np.float32))


Compute = Callable[..., Sequence[Act]]
"""From `Ops` and the inputs to results."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Case:
    """A forward pass of a few ops, with its input shapes and its tolerance."""

    build: Callable[[Weights], Compute]
    widths: tuple[int, ...] = ()
    """Of its inputs."""
    layers: tuple[CacheLayer, ...] = ()
    kv_dtype: torch.dtype = torch.float32
    length: int = 21
    """Of the sequence whose results are compared."""
    tolerance: float = 2e-5
    """As a share of a result's largest value."""
    coarse: bool = False
    """Whether its inputs survive a matmul's rounding, be it to 16 bits or to blocks of 8."""
    image: range = range(0)
    """The positions that hold an image. It starts after the first and ends before the last."""
    selects: bool = False
    """Whether its results are of `Ops.select_outputs`."""
    adapted: bool = False
    """Whether its rows name the slots of `Weights.adapters`."""
    whole_spans: bool = False
    """Whether its ops need each sequence in one step."""

    def forward(self, weights: Weights) -> Callable[[Ops], Sequence[Act]]:
        compute = self.build(weights)
        return lambda ops: compute(ops, *(ops.input(*each) for each in enumerate(self.widths)))
