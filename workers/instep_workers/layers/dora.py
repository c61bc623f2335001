"""DoRA's gain for each output, with the same bits on every machine."""

import numpy as np
import torch
from numpy.typing import NDArray

_WEIGHTS_AT_ONCE = 1 << 18
_BITS = 21
"""Two such numbers, times the largest rank, fit the 53 bits of a float64."""


def dora_gains(
    weight: torch.Tensor, a: torch.Tensor, b: torch.Tensor, scale: float, magnitude: torch.Tensor
) -> torch.Tensor:
    """`magnitude` over the norm of each row of `weight + scale * b @ a`.

    The factors are rounded to fixed point first. Their product is then exact, so the order in which
    this machine's BLAS adds cannot show.
    """
    down, up = _fixed_point(a.double().numpy(), 0), _fixed_point(b.double().numpy(), 1)
    norms, step = [], max(_WEIGHTS_AT_ONCE // weight.shape[1], 1)
    for start in range(0, len(weight), step):
        rows = up[start : start + step] @ down
        rows *= scale
        rows += weight[start : start + step].float().numpy()
        norms.append(np.sqrt(np.square(rows, out=rows).sum(1)))
    with np.errstate(all="ignore"):
        return torch.from_numpy(magnitude.double().numpy().ravel() / np.concatenate(norms)).float()


def _fixed_point(values: NDArray[np.float64], axis: int) -> NDArray[np.float64]:
    """Whole multiples of one power of two, for each run along the axis."""
    shift = _BITS - np.frexp(np.abs(values).max(axis, keepdims=True))[1]
    rounded: NDArray[np.float64] = np.ldexp(np.rint(np.ldexp(values, shift)), -shift)
    return rounded
