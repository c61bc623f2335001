"""Each activation function, by name."""

from collections.abc import Callable

import torch
from torch.nn.functional import gelu, silu

from instep_kernels.handles import Activation

ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": silu,
    "gelu_tanh": lambda x: gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "gelu": gelu,
}
