"""Muon: momentum, made orthogonal. In a short run it learns far more from a token than Adam.

torch's own always multiplies in bfloat16, which is very slow on processors that lack it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_MOMENTUM = 0.9
_WEIGHT_DECAY = 0.05
_ITERATIONS = 4


class Muon:
    def __init__(self, matrices: Sequence[Tensor], dtype: torch.dtype) -> None:
        self._matrices = matrices
        self._dtype = dtype
        self.momenta = [torch.zeros_like(matrix) for matrix in matrices]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for matrix, momentum in zip(self._matrices, self.momenta, strict=True):
            assert matrix.grad is not None
            momentum.lerp_(matrix.grad, 1 - _MOMENTUM)
            update = matrix.grad.lerp(momentum, _MOMENTUM).to(self._dtype)
            tallness = max(1, matrix.shape[0] / matrix.shape[1])
            update = _orthogonal(update.T).T if tallness > 1 else _orthogonal(update)
            matrix.mul_(1 - rate * _WEIGHT_DECAY).sub_(update, alpha=rate * tallness**0.5)


def _orthogonal(wide: Tensor) -> Tensor:
    """Newton-Schulz steps, which bring the singular values close to 1."""
    x = wide / (wide.norm() + 1e-12)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    result: Tensor = x
    return result
