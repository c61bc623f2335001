"""RMS norm and layer norm, with the residual sum that usually comes before them."""

import torch
import triton.language as tl
from torch import Tensor

from instep_kernels.gpu.kernels.arithmetic import narrow, unordered_sum
from instep_kernels.gpu.kernels.deferred import Deferred, Shards, Sum, tensor
from instep_kernels.gpu.kernels.launch import kernel, launch, power_of_two, rows_beside, tiles
from instep_kernels.gpu.kernels.pointwise import stride_of

_LONGEST_RUN = 2**16


@kernel
def normalize(
    out, x, x_stride, plus, plus_stride, sums, weight, bias, epsilon, rows,
    RUNS: tl.constexpr, SIZE: tl.constexpr, WEIGHTED_RUNS: tl.constexpr, SHARD: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A tile's rows are runs. With a bias they are centred first.

    `plus` lies in shards of `SHARD` columns, unless that is zero.
    """
    run = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    within = tl.arange(0, COLUMNS)[None, :]
    row, column = run // RUNS, run % RUNS * SIZE + within
    real = (row < rows) & (within < SIZE)
    values = tl.load(x + row * x_stride + column, real, 0.0)
    if plus is not None:
        place = row * plus_stride + column
        if SHARD:
            place = (column // SHARD * rows + row) * SHARD + column % SHARD
        values += tl.load(plus + place, real, 0.0)
        tl.store(sums + run * SIZE + within, values, real)
    if bias is not None:
        values = tl.where(real, values - unordered_sum(values) / SIZE, 0.0)
    values *= tl.rsqrt(unordered_sum(values * values) / SIZE + epsilon)
    if weight is not None:
        values *= tl.load(weight + run % WEIGHTED_RUNS * SIZE + within, real)
    if bias is not None:
        values += tl.load(bias + within, within < SIZE)
    tl.store(out + run * SIZE + within, narrow(values, out.dtype.element_ty), real)


class Normed(Deferred):
    def __init__(
        self,
        source: Tensor | Deferred,
        weight: Tensor | None,
        bias: Tensor | None,
        epsilon: float,
        size: int | None,
    ) -> None:
        source = source if isinstance(source, Sum) else tensor(source)
        super().__init__(*source.shape)
        width = self.shape[1]
        self._size = size or (width if weight is None else len(weight))
        covered = self._size if weight is None else len(weight)
        if width % self._size or covered not in (self._size, width) or self._size > _LONGEST_RUN:
            raise ValueError(
                f"Cannot normalise {width} columns in runs of {self._size} with {covered} weights."
            )
        self._source, self._weight, self._bias, self._epsilon = source, weight, bias, epsilon
        self._weighted_runs = covered // self._size

    def compute(self, dtype: torch.dtype) -> Tensor:
        source, plus, sums, shard = self._source, None, None, 0
        if isinstance(source, Sum) and torch.float32 not in source.results:
            x, sums = source.x, source.x.new_empty(self.shape)
            source.results[torch.float32] = sums
            if isinstance(source.plus, Shards):
                plus, shard = source.plus.shards.flatten(0, 1), source.plus.shards.shape[2]
            else:
                plus = tensor(source.plus)
        else:
            x = tensor(source)
        out = x.new_empty(self.shape, dtype=dtype)
        runs, columns = x.shape[1] // self._size, power_of_two(self._size)
        height = rows_beside(columns)
        launch(
            normalize,
            (tiles(len(x) * runs, height),),
            *(out, x, x.stride(0), plus, stride_of(plus), sums, self._weight, self._bias),
            *(float(self._epsilon), len(x)),
            warps=min(max(columns // 256, 4), 16),
            RUNS=runs,
            SIZE=self._size,
            WEIGHTED_RUNS=self._weighted_runs,
            SHARD=shard,
            ROWS=height,
            COLUMNS=columns,
        )
        return out
