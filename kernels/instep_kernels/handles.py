"""Values that belong to a back end. A model only passes them from one op to the next."""

from typing import Any, Literal, TypeAlias

Act: TypeAlias = Any
"""Float32 activations, with a row for each token or for each output of the step."""
Matrix: TypeAlias = Any
"""A weight of shape [outputs, inputs] and its bias, from `Backend.matrix`."""
Vector: TypeAlias = Any
"""Float32 weights, from `Backend.vector`."""

Activation: TypeAlias = Literal["silu", "gelu_tanh", "relu2", "sigmoid", "tanh", "gelu"]
Pooling: TypeAlias = Literal["mean", "mean_sqrt_len", "weighted_mean", "max", "last"]
