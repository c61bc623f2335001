"""A block's memory is used again, but never while anything can still read it."""

import mmap
from collections import deque

import pytest

from instep_workers.kv_stores import buffers
from instep_workers.kv_stores.buffers import LARGE_BYTES, block_buffer


@pytest.fixture(autouse=True)
def spare(monkeypatch):
    monkeypatch.setattr(buffers, "_spare", spare := deque())
    return spare


@pytest.mark.parametrize("view", [lambda b: b[64:][8:], lambda b: b.data, lambda b: b[64:].data])
def test_memory_is_used_again_only_once_its_last_view_is_gone(spare, view):
    block = block_buffer(LARGE_BYTES)
    address, held = block.ctypes.data, view(block)
    assert address % mmap.PAGESIZE == 0
    del block
    assert not spare
    del held
    assert len(spare) == 1
    larger, again = block_buffer(LARGE_BYTES + 1), block_buffer(LARGE_BYTES)
    assert (len(larger), len(again), len(spare)) == (LARGE_BYTES + 1, LARGE_BYTES, 0)
    assert again.ctypes.data == address


def test_what_is_kept_is_bounded(spare, monkeypatch):
    monkeypatch.setattr(buffers, "SPARE_BYTES", 4 * LARGE_BYTES)
    blocks = [block_buffer(LARGE_BYTES) for _ in range(8)]
    blocks.clear()
    assert len(spare) == 3
