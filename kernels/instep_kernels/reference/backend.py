"""Runs a model's ops anew for every step."""

from collections.abc import Sequence

import torch

from instep_core.config import Quantization
from instep_kernels.cache_layers import CacheMemory
from instep_kernels.low_rank import Site
from instep_kernels.ops import Backend, Forward, Program
from instep_kernels.quantization.blocks import Blocks
from instep_kernels.reference.low_rank import ReferenceAdapters
from instep_kernels.reference.ops import ReferenceOps
from instep_kernels.reference.sampling import sample_row
from instep_kernels.reference.weights import ReferenceMatrix, dequantize, round_weights
from instep_kernels.sampling import SampledToken, SampleRequest


class ReferenceBackend(Backend):
    """The eager, plain-torch back end that tests compare the others with."""

    kind = name = "reference"

    def matrix(
        self,
        weight: torch.Tensor | Blocks,
        bias: torch.Tensor | None = None,
        quantize: Quantization | None = None,
    ) -> ReferenceMatrix:
        bias = None if bias is None else bias.float()
        if isinstance(weight, Blocks):
            order = None if weight.order is None else torch.tensor(weight.order)
            return ReferenceMatrix(dequantize(weight), bias, quantized=True, order=order)
        if quantize:
            return ReferenceMatrix(round_weights(weight.float()), bias, quantized=True)
        return ReferenceMatrix(weight.float(), bias, quantized=False)

    def adapter_table(self, sites: Sequence[Site]) -> ReferenceAdapters:
        return ReferenceAdapters()

    def vector(self, values: torch.Tensor) -> torch.Tensor:
        return values.float().reshape(-1)

    def reserve(self, rows: int, row_bytes: int) -> torch.Tensor:
        return torch.empty(rows, row_bytes, dtype=torch.uint8)

    def compile(self, forward: Forward, cache: CacheMemory | None = None) -> Program:
        return lambda batch: forward(ReferenceOps(batch, cache))

    def sample(self, logits: torch.Tensor, requests: Sequence[SampleRequest]) -> list[SampledToken]:
        return [sample_row(row, request) for row, request in zip(logits, requests, strict=True)]
