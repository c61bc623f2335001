"""The ops that models are written in, and the back end that runs them.

A back end may record a model's calls once and replay them, so a model must treat activations
as opaque and never branch on a step's contents.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Protocol

import torch

from instep_core.config import Quantization
from instep_kernels.batch import Batch
from instep_kernels.cache_layers import CacheMemory, KvLayer, RowLayer
from instep_kernels.collectives import AllGather
from instep_kernels.handles import Act, Activation, Matrix, Pooling, Vector
from instep_kernels.low_rank import AdapterTable, Site
from instep_kernels.mixer_ops import ExpertWeights, MixerOps
from instep_kernels.quantization.blocks import BLOCK_KINDS, Blocks
from instep_kernels.sampling import SampledToken, SampleRequest

Collective = Callable[[torch.Tensor], torch.Tensor]
"""Between float32 tensors on the device, with equally many rows. It keeps neither."""


class Ops(MixerOps, Protocol):
    """The operations that a model's forward pass is written in.

    Each is batch-invariant: no row's result may depend on which other sequences, or how many rows,
    a step has.
    """

    may_adapt: bool = True
    """False if no row of the step has an adapter, where that is known while a model runs."""

    def input(self, index: int, width: int) -> Act:
        """`Batch.inputs[index]`."""

    def embed(self, table: Matrix, first: int | None = None) -> Act:
        """The table's row for each token.

        With `first`, the table starts at that token, and tokens outside it give zeros.
        """

    def look_up(self, table: Matrix, indices: Act) -> Act:
        """The table's row for each of `indices`, which are whole numbers in one column."""

    def project(self, x: Act, *weights: Matrix) -> Sequence[Act]:
        """`x @ weight.T + bias` for each weight."""

    def linear(self, x: Act, weight: Matrix) -> Act:
        return self.project(x, weight)[0]

    def add_low_rank(
        self, table: AdapterTable, x: Act | None, sites: Sequence[Site], results: Sequence[Act]
    ) -> Sequence[Act]:
        """The sites' results for `x`, each row with the update of its slot in `adapter_slots`.

        They come straight from `project`, or from `embed` if `x` is None, and may be overwritten.
        A row with no update for a site keeps its bits.
        """

    def project_heads(self, x: Act, weights: Sequence[Matrix]) -> Act:
        """A block-diagonal matmul: `x` has a head for each weight, which are of one shape and kind.

        If a head is wider than a weight's inputs, the rest of it follows the product unchanged.
        """

    def columns(self, x: Act, first: int, count: int) -> Act:
        """A view of some columns."""

    def concat(self, *pieces: Act) -> Act:
        """Their columns, side by side."""

    def place_images(self, x: Act) -> Act:
        """`x`, with `Batch.image_embeddings` in the rows `Batch.image_rows`."""

    def rms_norm(
        self, x: Act, weight: Vector | None, epsilon: float, size: int | None = None
    ) -> Act:
        """Normalises each run of `size` columns by itself; by default a run is as wide as the
        weight, or else as `x`. The weight covers one run or all of them."""

    def layer_norm(self, x: Act, weight: Vector, bias: Vector, epsilon: float) -> Act: ...

    def add(self, a: Act, b: Act) -> Act: ...

    def multiply(self, a: Act, b: Act) -> Act: ...

    def scale(self, x: Act, factor: float) -> Act: ...

    def clamp(self, x: Act, low: float, high: float) -> Act: ...

    def activate(self, x: Act, kind: Activation) -> Act: ...

    def gate(self, gate: Act, x: Act, kind: Activation) -> Act:
        """`activate(gate, kind) * x`."""

    def rotary_angles(self, frequencies: Vector, scale: float) -> Act:
        """The cosines, then the sines, of each token's position times each frequency."""

    def multimodal_angles(
        self, frequencies: Vector, scale: float, row_pairs: int, column_pairs: int
    ) -> Act:
        """`rotary_angles` at positions that `Batch.rotary_shifts` has moved: interleaved M-RoPE.

        Frequencies take the axes of time, row and column in turn. Once the rows or the columns
        have had so many pairs, their turns go to time.
        """

    def rotate(self, x: Act, angles: Act, head_size: int, axes: int = 1) -> Act:
        """With n frequencies, turns column i of each head with column i + n, for i < n.

        With several axes, heads and angles are cut into that many parts, each turned by itself.
        """

    def rotate_pairs(self, x: Act, angles: Act, head_size: int) -> Act:
        """With n frequencies, turns the last 2n columns of each head in adjacent pairs."""

    def store_kv(self, keys: Act, values: Act, layer: KvLayer) -> None: ...

    def store_latent(self, rows: Act, layer: KvLayer) -> None:
        """Stores a latent layer's keys, whose first columns are also its values."""

    def attend(
        self,
        queries: Act,
        layer: KvLayer,
        scale: float,
        *,
        bidirectional: bool = False,
        sinks: Vector | None = None,
    ) -> Act:
        """Attention over what the layer stores, this step's keys included.

        It is causal, but if `bidirectional` it reaches as far as `Batch.visible_ends`. A window
        always counts back from the query. `sinks` has a score for each query head, which is not
        scaled, and joins the softmax as a key with no value. Each head of the result is
        `layer.value_size` wide.
        """

    def attend_spans(
        self,
        queries: Act,
        keys: Act,
        values: Act,
        head_size: int,
        scale: float,
        *,
        bias: Vector | None = None,
        half: bool = False,
    ) -> Act:
        """Bidirectional attention with no cache, for spans that are whole sequences.

        For spans of up to n rows, `bias` is [head, 2n - 1]: what joins a scaled score, by the
        query's row less the key's, from 1 - n up. With `half`, a GPU multiplies in float16.
        """

    def pool(self, x: Act, mode: Pooling) -> Act:
        """For each of `Batch.outputs`, reduces the rows from it to the end of its span.

        `mean_sqrt_len` divides their sum by the root of their number. `weighted_mean` weighs each
        by its position plus one.
        """

    def store_rows(self, x: Act, layer: RowLayer) -> None: ...

    def previous_rows(self, layer: RowLayer) -> Act:
        """For each token, the row stored at the position before its own; zeros at position 0."""

    def select_outputs(self, x: Act) -> Act:
        """The rows in `Batch.outputs`."""

    def communicate(self, x: Act, width: int, collective: Collective) -> Act:
        """`collective(x)`, which has `width` columns: an exchange between ranks."""

    def all_gather(self, x: Act, gather: AllGather, reader: Matrix | None = None) -> Act:
        """The whole activation, of which `x` is this rank's columns.

        If only a matmul by `reader` takes the result, it may travel as that matmul would round it.
        """
        return self.communicate(x, gather.width, gather.join)


Forward = Callable[[Ops], Sequence[Act]]
Program = Callable[[Batch], Sequence[torch.Tensor]]
"""Runs one step. The results are valid until the next call."""
Compile = Callable[[Forward, CacheMemory], Program]


class Backend(Protocol):
    """A device that holds weights, compiles forward passes and samples. Not thread-safe."""

    kind: str
    """Back ends of one kind give equal bits."""
    name: str
    block_kinds: Collection[str] = BLOCK_KINDS
    """The kinds of `Blocks` that `matrix` takes."""
    keeps_values: bool = True
    """False for a back end that only counts, and so takes no more of a weight than its shape."""
    overlaps: bool = False
    """Whether programs, copies and `start_sampling` return before the device has run them. It runs
    them in order, and its programs honour `Batch.fed_rows`."""

    def matrix(
        self,
        weight: torch.Tensor | Blocks,
        bias: torch.Tensor | None = None,
        quantize: Quantization | None = None,
    ) -> Matrix:
        """Keeps the weight in its own format, or quantises floats."""

    def pool_experts(self, weights: ExpertWeights) -> ExpertWeights:
        """The same matrices, in one allocation if that saves memory on this device."""
        return weights

    def adapter_table(self, sites: Sequence[Site]) -> AdapterTable:
        """With every slot empty."""

    def vector(self, values: torch.Tensor) -> Vector: ...

    def reserve(self, rows: int, row_bytes: int) -> torch.Tensor:
        """Uninitialised uint8 memory for a cache."""

    def copy_row(self, memory: torch.Tensor, source: int, destination: int) -> None:
        memory[destination] = memory[source]

    def compile(self, forward: Forward, cache: CacheMemory | None = None) -> Program: ...

    def sample(self, logits: torch.Tensor, requests: Sequence[SampleRequest]) -> list[SampledToken]:
        """Samples a token from each row of `logits`, by the request at the same index."""

    def start_sampling(
        self, logits: torch.Tensor, requests: Sequence[SampleRequest]
    ) -> Callable[[], list[SampledToken]]:
        """Like `sample`, but returns a function that waits for the tokens.

        The next step's program may be started before that is called.
        """
        sampled = self.sample(logits, requests)
        return lambda: sampled

    def ops_run(self) -> int:
        """A progress counter, to tell a long step from a hung one. Safe from any thread."""
        return 0
