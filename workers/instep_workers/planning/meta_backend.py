"""The GPU back end on meta tensors, which have shapes but no memory."""

from dataclasses import replace

import torch
from torch import Tensor

from instep_core.config import Quantization
from instep_kernels.gpu.device import Gpu
from instep_kernels.quantization.blocks import Blocks
from instep_workers.planning.gpus import GpuSpec
from instep_workers.planning.meter import allocated
from instep_workers.planning.triton_stub import stub_if_missing

with stub_if_missing():
    from instep_kernels.gpu.backend import GpuBackend
    from instep_kernels.gpu.kernels.launch import redirected
    from instep_kernels.gpu.kernels.weights import PackedWeight, pack
    from instep_kernels.gpu.padding import GRAPH_ROWS

__all__ = ["GRAPH_ROWS", "META", "MetaBackend", "redirected"]

META = torch.device("meta")


class _MetaGpu(Gpu):
    device = META

    def __init__(self, spec: GpuSpec) -> None:
        self.name, self.capability = spec.name, spec.capability


class MetaBackend(GpuBackend):
    """Adds up the weights that it is given. Its launches must be `redirected`."""

    keeps_values = False

    def __init__(self, spec: GpuSpec) -> None:
        super().__init__(META, attention="triton", gpu=_MetaGpu(spec))
        self.weight_bytes = 0
        self._packed_rows: dict[tuple[object, ...], PackedWeight] = {}

    def matrix(
        self,
        weight: Tensor | Blocks,
        bias: Tensor | None = None,
        quantize: Quantization | None = None,
    ) -> PackedWeight:
        row = self._packed_row(weight, quantize)
        data = row.data.new_empty(weight.shape[0], *row.data.shape[1:], device=META)
        self.weight_bytes += allocated(data.nbytes)
        return replace(row, data=data, bias=None if bias is None else self.vector(bias), stacks={})

    def vector(self, values: Tensor) -> Tensor:
        vector = torch.empty(values.numel(), dtype=torch.float32, device=META)
        self.weight_bytes += allocated(vector.nbytes)
        return vector

    def _packed_row(self, weight: Tensor | Blocks, quantize: Quantization | None) -> PackedWeight:
        """One row, really packed, tells the format and the size of them all."""
        inputs = weight.shape[1]
        key = weight.kind if isinstance(weight, Blocks) else weight.dtype, inputs, quantize
        if key not in self._packed_rows:
            row: Tensor | Blocks
            if isinstance(weight, Blocks):
                row = replace(weight, rows=weight.rows[:1])
            else:
                row = torch.zeros(1, inputs, dtype=weight.dtype)
            cpu = torch.device("cpu")
            self._packed_rows[key] = pack(row, None, quantize, cpu, self.gpu.capability)
        return self._packed_rows[key]
