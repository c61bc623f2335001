"""Collectives move bits and change none."""

import pytest
import torch

from instep_kernels.collectives import AllGather, overlay


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "runs"), [(0, 1), (3, 1), (3, 2)])
@pytest.mark.parametrize("widths", [(2, 2, 2), (1, 3, 2)])
def test_every_rank_joins_the_same_whole(widths, rows, runs, dtype):
    whole = torch.arange(rows * runs * 6, dtype=dtype).reshape(rows, runs, 6)
    shards, sent = [shard.flatten(1) for shard in whole.split(widths, 2)], {}

    def join(rank):
        def exchange(x):
            sent[rank] = x
            return torch.stack([sent.get(other, x) for other in range(3)])

        return AllGather(widths=widths, rank=rank, exchange=exchange, runs=runs).join(shards[rank])

    for rank in range(3):
        join(rank)  # Only to learn what each rank sends.
    assert all(torch.equal(join(rank), whole.flatten(1)) for rank in range(3))


def test_an_overlay_keeps_the_sign_of_zero():
    row = torch.tensor([[-0.0, 0.0, -1.5, 3e38]])
    merged = overlay(torch.stack([torch.zeros_like(row), row, torch.zeros_like(row)]))
    assert merged.numpy().tobytes() == row.numpy().tobytes()
