"""Holds packed weights and threads, and turns a model into a native program."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from instep_core.config import Quantization
from instep_core.errors import ConfigError
from instep_kernels.batch import Batch
from instep_kernels.cache_layers import CacheMemory
from instep_kernels.cpu import _native
from instep_kernels.cpu.host_memory import Arena, untouched_bytes
from instep_kernels.cpu.low_rank import CpuAdapters
from instep_kernels.cpu.matrix_unit import kernels_name, start_matrix_unit
from instep_kernels.cpu.recorder import Recorder
from instep_kernels.cpu.tuner import PrefetchTuners
from instep_kernels.low_rank import Site
from instep_kernels.ops import Backend, Forward, Program
from instep_kernels.quantization.blocks import INTEGER_KINDS, Blocks
from instep_kernels.sampling import SampledToken, SampleRequest

_FLOAT_FORMATS = {
    torch.float32: _native.Format.float32,
    torch.float16: _native.Format.float16,
    torch.bfloat16: _native.Format.bfloat16,
}


def _block_format(kind: str) -> tuple[_native.Format, int]:
    """With its group. Integer kinds that differ only in that are one native format."""
    if kind in INTEGER_KINDS:
        return _native.Format[kind.partition("_")[0].lower()], INTEGER_KINDS[kind].block
    return _native.Format[kind.lower()], 32


def supported_isas() -> list[str]:
    """The instruction sets that this CPU runs, fastest first."""
    return _native.supported_isas()


@dataclass(frozen=True, slots=True)
class _NativeProgram:
    program: _native.Program
    device: _native.Device
    borrowed: tuple[Arena, CacheMemory | None, set[CpuAdapters]]
    """The memory that the recorded ops point into."""
    tuners: PrefetchTuners = field(default_factory=PrefetchTuners)

    def __call__(self, batch: Batch) -> list[torch.Tensor]:
        tuner = self.tuners.for_step(len(batch.tokens))
        self.device.fetching = tuner.choose(len(batch.tokens))
        began = time.perf_counter()
        results = self.program.run(self.device, batch)
        tuner.record(time.perf_counter() - began)
        return [torch.from_numpy(rows) for rows in results]


class CpuBackend(Backend):
    """The back end that runs the C++ kernels on a thread pool."""

    kind = "cpu"

    def __init__(self, threads: int = 1, isa: str | None = None, matrix_unit: bool = True) -> None:
        """Without `matrix_unit`, AMX or i8mm is turned off for the whole process."""
        supported = supported_isas()
        isa = isa or supported[0]
        if isa not in supported:
            raise ConfigError(
                f"This CPU does not run the instruction set {isa!r}; "
                f"choose one of {', '.join(supported)}."
            )
        if matrix_unit:
            start_matrix_unit()
        else:
            _native.stop_matrix_unit()
        self.name = kernels_name(isa)
        self._device = _native.Device(isa, threads)
        self._arena = Arena()
        self._orders: dict[bytes, NDArray[np.int32]] = {}

    def matrix(
        self,
        weight: torch.Tensor | Blocks,
        bias: torch.Tensor | None = None,
        quantize: Quantization | None = None,
    ) -> _native.Weight:
        order = None
        if isinstance(weight, Blocks):
            source, group = _block_format(weight.kind)
            packed = _native.Weight(source, *weight.shape, group, weight.scale)
            rows = np.ascontiguousarray(weight.rows)
            if weight.order is not None:
                order = self._kept_order(weight.order)
        else:
            source = _FLOAT_FORMATS[weight.dtype]
            packed = _native.Weight(_native.Format[quantize] if quantize else source, *weight.shape)
            rows = weight.detach().reshape(-1).view(torch.uint8).numpy()
        packed.pack(
            self._device,
            self._arena.take(packed.bytes),
            rows,
            source,
            None if bias is None else self.vector(bias),
            order,
        )
        return packed

    def _kept_order(self, order: NDArray[np.int32]) -> NDArray[np.int32]:
        """Equal orders have one address, so that their weights share rounded activations."""
        if (key := order.tobytes()) not in self._orders:
            self._orders[key] = self._arena.take(4 * len(order)).view(np.int32)
            self._orders[key][:] = order
        return self._orders[key]

    def adapter_table(self, sites: Sequence[Site]) -> CpuAdapters:
        return CpuAdapters(sites)

    def vector(self, values: torch.Tensor) -> _native.Vector:
        kept = self._arena.take(4 * values.numel()).view(np.float32)
        kept[:] = values.detach().reshape(-1).float().numpy()
        return _native.Vector(kept)

    def reserve(self, rows: int, row_bytes: int) -> torch.Tensor:
        return torch.from_numpy(untouched_bytes(rows * row_bytes).reshape(rows, row_bytes))

    def copy_row(self, memory: torch.Tensor, source: int, destination: int) -> None:
        # Torch would wake its own threads, which then spin on the kernels' cores.
        rows = memory.numpy()
        rows[destination] = rows[source]

    def compile(self, forward: Forward, cache: CacheMemory | None = None) -> Program:
        program = _native.Program()
        recorder = Recorder(program, cache)
        program.finish(forward(recorder))
        return _NativeProgram(program, self._device, (self._arena, cache, recorder.tables))

    def sample(self, logits: torch.Tensor, requests: Sequence[SampleRequest]) -> list[SampledToken]:
        return [
            SampledToken(*row) for row in _native.sample(self._device, logits.numpy(), requests)
        ]

    def ops_run(self) -> int:
        return self._device.ops_run
