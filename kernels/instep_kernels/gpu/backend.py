"""Holds weights on a card, and turns a model into a program of Triton kernels."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import triton
from torch import Tensor

from instep_core.config import Attention, Numerics, Quantization
from instep_kernels.batch import Ints
from instep_kernels.blocks import BLOCK_KINDS, FP8_KIND, Blocks
from instep_kernels.cache_layers import CacheMemory
from instep_kernels.gpu import sampling
from instep_kernels.gpu.attention.ops import ExactOps, FastOps
from instep_kernels.gpu.attention.table import AttentionTable
from instep_kernels.gpu.attention.trial import run_trial
from instep_kernels.gpu.device import CudaGpu, Gpu
from instep_kernels.gpu.kernels.deferred import tensor
from instep_kernels.gpu.kernels.step import Step
from instep_kernels.gpu.kernels.weights import Packed, pack
from instep_kernels.gpu.padding import Shape
from instep_kernels.gpu.program import GpuProgram
from instep_kernels.ops import Backend, Forward
from instep_kernels.sampling import SampledToken, SampleRequest


class GpuBackend(Backend):
    block_kinds = (*BLOCK_KINDS, FP8_KIND)
    overlaps = True

    def __init__(
        self,
        device: torch.device,
        *,
        numerics: Numerics = "exact",
        attention: Attention = "auto",
        card: Gpu | None = None,
    ) -> None:
        """A CPU serves as the device if TRITON_INTERPRET=1 was set before Triton's import."""
        self.device = device
        self.card = card or (CudaGpu(device) if device.type == "cuda" else Gpu())
        self.attention = AttentionTable(
            self.card.capability, partial(run_trial, self.card), attention, numerics
        )
        self.name = f"cuda/{self.card.name}"
        versions = f"torch {torch.__version__}/triton {triton.__version__}"
        self.kind = f"{self.name}/{numerics}/{versions}"
        self._ops = FastOps if numerics == "fast" else ExactOps
        self._latest_picks = torch.empty(1, 0, 2)

    def matrix(
        self,
        weight: Tensor | Blocks,
        bias: Tensor | None = None,
        quantize: Quantization | None = None,
    ) -> Packed:
        with self.card.working():
            return pack(weight, bias, quantize, self.device)

    def vector(self, values: Tensor) -> Tensor:
        with self.card.working():
            return values.detach().reshape(-1).to(self.device, torch.float32, copy=True)

    def reserve(self, rows: int, row_bytes: int) -> Tensor:
        with self.card.working():
            return torch.empty(rows, row_bytes, dtype=torch.uint8, device=self.device)

    def copy_row(self, memory: Tensor, source: int, destination: int) -> None:
        with self.card.working():
            memory[destination].copy_(memory[source])

    def compile(self, forward: Forward, cache: CacheMemory | None = None) -> GpuProgram:
        def launch(step: Step, shape: Shape) -> list[Tensor]:
            ops = self._ops(step, cache, shape, self.attention)
            return [tensor(result) for result in forward(ops)]

        return GpuProgram(self.card, launch, self._feed, tables=self.attention.reads_tables)

    def sample(self, logits: Tensor, draws: Sequence[SampleRequest]) -> list[SampledToken]:
        return self._start(logits, draws)[1]() if draws else []

    def start_sampling(
        self, logits: Tensor, draws: Sequence[SampleRequest]
    ) -> Callable[[], list[SampledToken]]:
        self._latest_picks, wait = self._start(logits, draws)
        return wait

    def _start(
        self, logits: Tensor, draws: Sequence[SampleRequest]
    ) -> tuple[Tensor, Callable[[], list[SampledToken]]]:
        with self.card.working():
            picks = sampling.start_picks(self.card, logits, draws, self._latest_picks)
            return picks, sampling.fetch_picks(self.card, picks, draws, logits.shape[1])

    def _feed(self, tokens: Tensor, rows: Ints, draws: Ints) -> None:
        sampling.feed_picks(self.card, self._latest_picks, tokens, rows, draws)
