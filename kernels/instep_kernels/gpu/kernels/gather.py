"""All-gathers of activations on a GPU."""

import torch
from torch import Tensor

from instep_kernels.collectives import AllGather
from instep_kernels.gpu.kernels.deferred import Deferred, Shards, tensor


def all_gather(x: Tensor | Deferred, gather: AllGather, dtype: torch.dtype) -> Tensor | Deferred:
    """The values travel as `dtype`. Equal shards stay where they arrive, and so cost no copy."""
    own = tensor(x, dtype)
    if gather.even:
        return Shards(gather.exchange(own))
    return Shards(gather.join(own)[None])
