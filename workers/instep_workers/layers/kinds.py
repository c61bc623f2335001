"""The activations and rotary types that layers compute. Importing this does not import torch."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from instep_kernels.handles import Activation

ACTIVATIONS: dict[str, "Activation"] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu": "gelu",
    "relu2": "relu2",
}
"""From a configuration's spelling to the kernels'."""

ROTARY_TYPES = ("default", "dynamic", "linear", "proportional", "llama3", "yarn", "longrope")
