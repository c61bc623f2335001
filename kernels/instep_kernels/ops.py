"""The ops that models are written in, and the back end that runs them.

A back end may record a model's calls once and replay them, so a model must treat activations
as opaque and never branch on a step's contents.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from instep_core.config import Quantization
from instep_kernels.batch import Batch
from instep_kernels.blocks import Blocks
from instep_kernels.cache_layers import CacheMemory, KvLayer
from instep_kernels.handles import Act, Matrix, Vector
from instep_kernels.mixer_ops import MixerOps
from instep_kernels.sampling import Draw, Pick


class Ops(MixerOps, Protocol):
    """No row's result may depend on which other sequences, or how many rows, a step has."""

    def input(self, index: int, width: int) -> Act:
        """`Batch.inputs[index]`."""

    def embed(self, table: Matrix) -> Act:
        """The table's row for each token."""

    def project(self, x: Act, *weights: Matrix) -> Sequence[Act]:
        """`x @ weight.T + bias` for each weight."""

    def linear(self, x: Act, weight: Matrix) -> Act:
        return self.project(x, weight)[0]

    def columns(self, x: Act, first: int, count: int) -> Act:
        """A view of some columns."""

    def rms_norm(self, x: Act, weight: Vector, epsilon: float) -> Act:
        """Normalises each run of `len(weight)` columns by itself."""

    def add(self, a: Act, b: Act) -> Act: ...

    def silu_multiply(self, gate: Act, x: Act) -> Act:
        """`silu(gate) * x`."""

    def rotary_angles(self, frequencies: Vector, scale: float) -> Act:
        """The cosines, then the sines, of each token's position times each frequency."""

    def rotate(self, x: Act, angles: Act, head_size: int) -> Act:
        """With n frequencies, turns column i of each head with column i + n, for i < n."""

    def store_kv(self, keys: Act, values: Act, layer: KvLayer) -> None: ...

    def attend(self, queries: Act, layer: KvLayer, scale: float) -> Act:
        """Causal attention over what the layer stores, this step's keys included."""

    def select_outputs(self, x: Act) -> Act:
        """The rows in `Batch.outputs`."""


Forward = Callable[[Ops], Sequence[Act]]
Program = Callable[[Batch], Sequence[torch.Tensor]]
"""Runs one step. The results are valid until the next call."""


class Backend(Protocol):
    """Serves one thread at a time."""

    kind: str
    """Back ends of one kind give equal bits."""
    name: str

    def matrix(
        self,
        weight: torch.Tensor | Blocks,
        bias: torch.Tensor | None = None,
        quantize: Quantization | None = None,
    ) -> Matrix:
        """Keeps the weight in its own format, or quantises floats."""

    def vector(self, values: torch.Tensor) -> Vector: ...

    def reserve(self, rows: int, row_bytes: int) -> torch.Tensor:
        """Uninitialised uint8 memory for a cache."""

    def copy_row(self, memory: torch.Tensor, source: int, destination: int) -> None:
        memory[destination] = memory[source]

    def compile(self, forward: Forward, cache: CacheMemory | None = None) -> Program: ...

    def sample(self, logits: torch.Tensor, draws: Sequence[Draw]) -> list[Pick]:
        """One draw for each row."""
