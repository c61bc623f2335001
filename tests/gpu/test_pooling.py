"""Embedders and rerankers on the GPU back end are near the reference, and batch-invariant."""

import pytest

from instep_kernels.gpu.backend import GpuBackend
from instep_workers.check.pooling import check_pooling


@pytest.mark.parametrize(
    ("name", "precision"),
    [("bert-reranker", {"dtype": "bfloat16"}), ("qwen3-embedder", {})],
)
def test_pooling(device, tmp_path, name, precision):
    assert "equal bits" in check_pooling(GpuBackend(device), name, tmp_path, (18, 3), **precision)
