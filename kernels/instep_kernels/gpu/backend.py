"""Holds weights on a GPU, and turns a model into a program of Triton kernels."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
import triton
from torch import Tensor

from instep_core.config import Attention, Numerics, Quantization
from instep_kernels.batch import Ints
from instep_kernels.cache_layers import CacheMemory
from instep_kernels.gpu import sampling
from instep_kernels.gpu.attention.ops import ExactOps, FastOps
from instep_kernels.gpu.attention.startup_check import check_library
from instep_kernels.gpu.attention.table import AttentionTable
from instep_kernels.gpu.device import CudaGpu, Gpu
from instep_kernels.gpu.kernels.adapter_table import GpuAdapters
from instep_kernels.gpu.kernels.deferred import tensor
from instep_kernels.gpu.kernels.step import DeviceStep
from instep_kernels.gpu.kernels.weights import PackedWeight, pack, pooled
from instep_kernels.gpu.padding import StepShape
from instep_kernels.gpu.program import GpuProgram
from instep_kernels.low_rank import Site
from instep_kernels.mixer_ops import ExpertWeights
from instep_kernels.ops import Backend, Forward
from instep_kernels.quantization.blocks import BLOCK_KINDS, FP8_KIND, Blocks
from instep_kernels.sampling import SampledToken, SampleRequest


class GpuBackend(Backend):
    """The back end that runs Triton kernels, with CUDA graphs for small steps."""

    block_kinds = (*BLOCK_KINDS, FP8_KIND)
    overlaps = True

    def __init__(
        self,
        device: torch.device,
        *,
        numerics: Numerics = "exact",
        attention: Attention = "auto",
        gpu: Gpu | None = None,
    ) -> None:
        """A CPU serves as the device if TRITON_INTERPRET=1 was set before Triton's import."""
        self.device = device
        self.gpu = gpu or (CudaGpu(device) if device.type == "cuda" else Gpu())
        self.attention = AttentionTable(
            self.gpu.capability, partial(check_library, self.gpu), attention, numerics
        )
        self.name = f"cuda/{self.gpu.name}"
        versions = f"torch {torch.__version__}/triton {triton.__version__}"
        self.kind = f"{self.name}/{numerics}/{versions}"
        self._ops = FastOps if numerics == "fast" else ExactOps
        self._orders: dict[bytes, Tensor] = {}
        self.latest_sampled = torch.empty(1, 0, 2)
        """What `Batch.fed_samples` index. Ranks that do not sample are given rank 0's."""

    def matrix(
        self,
        weight: Tensor | Blocks,
        bias: Tensor | None = None,
        quantize: Quantization | None = None,
    ) -> PackedWeight:
        with self.gpu.working():
            packed = pack(weight, bias, quantize, self.device, self.gpu.capability)
            return replace(packed, order=self._order_of(weight))

    def pool_experts(self, weights: ExpertWeights) -> ExpertWeights:
        with self.gpu.working():
            copies = pooled([*weights.gate, *weights.up, *weights.down])
        up, down = len(weights.gate), len(copies) - len(weights.down)
        return replace(weights, gate=copies[:up], up=copies[up:down], down=copies[down:])

    def adapter_table(self, sites: Sequence[Site]) -> GpuAdapters:
        return GpuAdapters(self.gpu, sites)

    def vector(self, values: Tensor) -> Tensor:
        with self.gpu.working():
            return values.detach().reshape(-1).to(self.device, torch.float32, copy=True)

    def reserve(self, rows: int, row_bytes: int) -> Tensor:
        with self.gpu.working():
            return torch.empty(rows, row_bytes, dtype=torch.uint8, device=self.device)

    def copy_row(self, memory: Tensor, source: int, destination: int) -> None:
        with self.gpu.working():
            memory[destination].copy_(memory[source])

    def compile(self, forward: Forward, cache: CacheMemory | None = None) -> GpuProgram:
        def launch(step: DeviceStep, shape: StepShape) -> list[Tensor]:
            ops = self._ops(step, cache, shape, self.attention)
            return [tensor(result) for result in forward(ops)]

        return GpuProgram(self.gpu, launch, self._feed, tables=self.attention.reads_tables)

    def sample(self, logits: Tensor, requests: Sequence[SampleRequest]) -> list[SampledToken]:
        return self._start(logits, requests)[1]() if requests else []

    def start_sampling(
        self, logits: Tensor, requests: Sequence[SampleRequest]
    ) -> Callable[[], list[SampledToken]]:
        self.latest_sampled, wait = self._start(logits, requests)
        return wait

    def _order_of(self, weight: Tensor | Blocks) -> Tensor | None:
        """Equal orders are one tensor, so that their weights can share a launch."""
        if isinstance(weight, Tensor) or weight.order is None:
            return None
        if (key := weight.order.tobytes()) not in self._orders:
            self._orders[key] = torch.tensor(weight.order, dtype=torch.int32).to(self.device)
        return self._orders[key]

    def _start(
        self, logits: Tensor, requests: Sequence[SampleRequest]
    ) -> tuple[Tensor, Callable[[], list[SampledToken]]]:
        with self.gpu.working():
            sampled = sampling.start_sampling(self.gpu, logits, requests)
            return sampled, sampling.fetch_sampled(self.gpu, sampled, requests, logits.shape[1])

    def _feed(self, tokens: Tensor, rows: Ints, samples: Ints) -> None:
        sampling.feed_sampled(self.gpu, self.latest_sampled, tokens, rows, samples)
