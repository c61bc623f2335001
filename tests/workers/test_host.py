"""Memory and cores, as a container limits them."""

import os

import pytest

from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_kernels.cache_layers import KvLayer, StateLayer
from instep_workers.hardware.host import free_memory, usable_cores
from instep_workers.kv_cache.layout import kv_dtype_for, plan_layout
from instep_workers.kv_cache.sizing import size_cache

GIB = 2**30
CONFIG = EngineConfig(model="any")


def machine(root, files):
    for name, text in {"proc/meminfo": f"MemAvailable: {20 * 2**20} kB\n", **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
    return root


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 20 * GIB),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "max\n"}, 20 * GIB),
        (
            {
                "proc/self/cgroup": "0::/pod/app\n",
                "sys/fs/cgroup/pod/app/memory.max": "max\n",
                "sys/fs/cgroup/pod/memory.max": 4 * GIB,
                "sys/fs/cgroup/pod/memory.current": 3 * GIB,
                "sys/fs/cgroup/pod/memory.stat": f"anon 5\ninactive_file {GIB}\n",
            },
            2 * GIB,
        ),
        (
            {
                "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/\n",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": 8 * GIB,
                "sys/fs/cgroup/memory/memory.usage_in_bytes": 3 * GIB,
            },
            5 * GIB,
        ),
    ],
    ids=["bare", "no-limit", "v2-parent", "v1-own-mount"],
)
def test_free_memory(tmp_path, files, expected):
    assert free_memory(machine(tmp_path, files)) == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, 8),
        ({"sys/fs/cgroup/cpu.max": "350000 100000"}, 3),
        ({"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (
            {
                f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": cpu % 4
                for cpu in range(8)
            },
            4,
        ),
    ],
)
def test_usable_cores(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert usable_cores(machine(tmp_path, {"proc/self/cgroup": "0::/\n", **files})) == expected


def layout_of(*layers):
    return plan_layout(layers, kv_dtype_for(CONFIG, on_gpu=True))


@pytest.mark.parametrize("workers", [1, 4])
def test_the_cache_takes_half_of_its_share_of_free_memory(workers):
    layout = layout_of(*(KvLayer(5, 64) for _ in range(32)))
    size = size_cache(layout, EngineConfig(model="any", host_workers=workers), 8192, 8 * GIB)
    assert 0.99 < size.pages * layout.page_bytes / (4 * GIB / workers) <= 1
    assert size.max_context == 8192


def test_the_context_is_no_longer_than_the_cache():
    size = size_cache(layout_of(KvLayer(8, 128)), CONFIG, 131072, GIB // 4)
    assert size.max_context == size.tokens < 131072


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"cache_tokens": 10**9}, "MiB.*--cache-tokens"), ({"max_context": 9000}, "9000.*8192")],
)
def test_impossible_sizes_are_refused(settings, words):
    with pytest.raises(ConfigError, match=words):
        size_cache(layout_of(KvLayer(8, 128)), EngineConfig(model="any", **settings), 8192, GIB)


def test_layers_of_different_shapes_fill_equal_pages():
    sliding = [KvLayer(16, 256, 1024) for _ in range(50)]
    full = [KvLayer(4, 512) for _ in range(10)]
    layout = layout_of(*sliding, *full)
    assert layout.windows == (*[1024] * 10, None)
    stored = sum(layer.page_bytes(layout.kv_dtype) for layer in (*sliding, *full))
    assert stored / (len(layout.windows) * layout.page_bytes) > 0.99


def test_snapshots_that_are_asked_for_do_not_squeeze_out_the_pages():
    layout = layout_of(KvLayer(8, 128), StateLayer(2**20))
    size = size_cache(layout, EngineConfig(model="any", snapshot_memory=6 * GIB), 8192, 8 * GIB)
    assert (size.max_snapshots * layout.slot_bytes, size.max_context) == (6 * GIB, 8192)
    with pytest.raises(ConfigError, match="--snapshot-memory"):
        size_cache(layout, EngineConfig(model="any", snapshot_memory=9 * GIB), 8192, 8 * GIB)
