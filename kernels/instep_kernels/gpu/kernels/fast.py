"""The ops of `--numerics fast`, whose bits may depend on what else a step holds."""

from collections.abc import Sequence

import torch
from torch import Tensor

from instep_kernels.gpu.kernels.matmul import operand_for, project
from instep_kernels.gpu.kernels.ops import TritonOps
from instep_kernels.gpu.kernels.weights import PackedWeight
from instep_kernels.handles import Act


class FastTritonOps(TritonOps):
    """cuBLAS multiplies by float weights."""

    def project(self, x: Act, *weights: PackedWeight) -> Sequence[Act]:
        if any(weight.format.low_bits for weight in weights):
            return project(x, weights)
        return [_library_matmul(operand_for(x, weight), weight) for weight in weights]


def _library_matmul(x: Tensor, weight: PackedWeight) -> Tensor:
    if x.dtype == torch.float32 or x.is_cpu:
        # Torch has no matmul from 16 bits to 32 on a CPU.
        out = torch.mm(x.float(), weight.data.float().T)
    else:
        out = torch.mm(x, weight.data.T, out_dtype=torch.float32)
    return out if weight.bias is None else out.add_(weight.bias)
