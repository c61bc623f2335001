"""Large blocks pass the page cache by, and arrive whole whether or not the file system agrees."""

import errno
import fcntl
import os

import numpy as np
import pytest

from instep_workers.kv_stores.buffers import block_buffer
from instep_workers.kv_stores.direct_io import DIRECT_BYTES, read_block, write_block
from instep_workers.kv_stores.disk_folder import open_private

pytestmark = pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="this system has no direct I/O")


@pytest.mark.parametrize("answer", ["accepts", "declines", "stops short"])
@pytest.mark.parametrize("size", [100, DIRECT_BYTES, DIRECT_BYTES + 64])
def test_a_block_comes_back_whole(tmp_path, monkeypatch, size, answer):
    data, write, direct = block_buffer(size), os.write, []
    data[:] = np.random.default_rng(0).integers(0, 256, size)

    def watched(descriptor, view):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            direct.append(len(view))
            if answer == "declines":
                raise OSError(errno.EINVAL, "Invalid argument")
            view = view[: len(view) // 2] if answer == "stops short" else view
        return write(descriptor, view)

    monkeypatch.setattr(os, "write", watched)
    with open_private(tmp_path / "block", "w") as file:
        write_block(file, data)
    assert (tmp_path / "block").read_bytes() == data.tobytes()
    for length in (size, size - 1):
        os.truncate(tmp_path / "block", length)
        with open_private(tmp_path / "block", "r") as file:
            assert np.array_equal(read_block(file, size), data[:length])
    try:
        os.close(os.open(tmp_path / "block", os.O_DIRECT))
    except OSError:
        pytest.skip("the temporary folder has no direct I/O")
    assert direct == ([DIRECT_BYTES] if size >= DIRECT_BYTES else [])
