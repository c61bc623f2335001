"""The stores of KV blocks in host memory and on disk, with no model."""

import contextlib
import errno
import hashlib
import os
import random
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from instep_core.config import EngineConfig
from instep_core.errors import ConfigError
from instep_workers.kv_stores import disk, index
from instep_workers.kv_stores.disk import DiskStore
from instep_workers.kv_stores.disk_folder import DiskFolder
from instep_workers.kv_stores.host import HostStore
from instep_workers.kv_stores.opening import check_stores, memory_beside_stores, open_stores
from tests.support.server import eventually

ROOM = 8192
"""What a store counts for one block."""


def key(number):
    return hashlib.sha256(bytes([number])).digest()


def block(number):
    return np.random.default_rng(number).integers(0, 256, ROOM - 512, np.uint8)


def save(store, *numbers):
    for number in numbers:
        store.save(key(number), block(number), -number)


def held(store):
    found = [number for number in range(100) if store.has(key(number))]
    for number in found:
        assert np.array_equal(store.load(key(number)), block(number))
    return found


@pytest.fixture
def open_disk(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda blocks=4, scope="a", **options: stack.enter_context(
            contextlib.closing(DiskStore(str(tmp_path / "kv"), blocks * ROOM, scope, **options))
        )


@pytest.fixture
def folder(tmp_path):
    return DiskFolder(str(tmp_path / "kv")).path


@pytest.fixture(params=["host", "disk"])
def store(request, open_disk):
    return HostStore(4 * ROOM) if request.param == "host" else open_disk()


def file_of(folder, number):
    (path,) = folder.glob(f"{key(number).hex()}*")
    return path


def test_the_least_recently_used_goes_first(store):
    save(store, 0, 1, 2, 3)
    store.touch([key(0), key(99)])
    save(store, 1, 4, 5)
    assert held(store) == [0, 1, 4, 5]
    assert store.used_bytes == store.capacity_bytes
    assert store.load(key(2)) is None


def test_a_block_larger_than_the_store_evicts_nothing(store):
    save(store, 0)
    store.save(key(1), np.zeros(4 * ROOM, np.uint8), None)
    assert held(store) == [0]


def test_the_number_of_blocks_is_bounded_too(store, monkeypatch):
    monkeypatch.setattr(index, "MAX_BLOCKS", 2)
    save(store, 0, 1, 2)
    assert held(store) == [1, 2]


def test_a_prefix_hash_is_listed_while_any_block_has_it(store):
    for number, prefix_hash in enumerate((-(2**63), -(2**63), None, 0)):
        store.save(key(number), block(number), prefix_hash)
    assert store.take_changes() == {-(2**63): True, 0: True}
    store.discard(key(0))
    assert store.take_changes() == {}
    store.clear()
    assert store.take_changes() == {-(2**63): False, 0: False}
    assert (held(store), store.used_bytes) == ([], 0)


def test_a_restart_finds_the_blocks_and_their_order_without_reading_them(open_disk, monkeypatch):
    first = open_disk()
    save(first, 0, 1, 2, 3)
    first.touch([key(0)])
    first.close()
    opened, real = [], os.open
    monkeypatch.setattr(os, "open", lambda path, *rest: opened.append(path) or real(path, *rest))
    second = open_disk()
    assert opened and not [path for path in opened if str(path).endswith(".block")]
    assert second.take_changes() == {0: True, -1: True, -2: True, -3: True}
    save(second, 4)
    assert held(second) == [0, 2, 3, 4]


def test_a_restart_with_a_smaller_bound_keeps_the_newest(open_disk, folder):
    save(open_disk(), 0, 1, 2, 3)
    assert held(open_disk(blocks=2)) == [2, 3]
    assert len(list(folder.glob("*.block"))) == 2


def test_workers_share_blocks_and_one_bound_but_list_only_their_own_scope(open_disk):
    one, same, other = open_disk(), open_disk(), open_disk(scope="b")
    save(one, 0, 1)
    eventually(lambda: same.has(key(1)))
    same.touch([key(0)])
    same.sync()
    save(other, 2, 3, 4)
    same.sync()
    assert held(same) == [0, 2, 3, 4]
    assert same.take_changes() == {0: True}
    assert other.take_changes() == {-2: True, -3: True, -4: True}


def test_writers_side_by_side_never_pass_the_bound(open_disk, folder, tmp_path):
    stores, watcher = [open_disk(blocks=6) for _ in range(3)], DiskFolder(str(tmp_path / "kv"))

    def work(seed):
        chance, store = random.Random(seed), stores[seed % 3]
        for _ in range(60):
            save(store, chance.randrange(20))
            found = store.load(key(number := chance.randrange(20)))
            assert found is None or np.array_equal(found, block(number))
            with watcher.locked(60):
                assert len(list(watcher.scan())) <= 6

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    for store in stores:
        store.sync()
    assert held(stores[0]) == held(stores[1]) == held(stores[2])
    assert len(held(stores[0])) == len(list(folder.glob("*.block"))) > 0
    assert (folder / "journal").stat().st_size < 20_000


def test_files_are_private_whatever_the_umask(tmp_path, open_disk):
    before = os.umask(0)
    try:
        save(open_disk(), 0)
    finally:
        os.umask(before)
    paths = list(tmp_path.rglob("*"))
    assert len(paths) == 5
    assert [path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077] == []


def test_a_folder_that_was_opened_to_the_group_is_closed_again(open_disk, folder):
    for path in (folder, folder.parent):
        path.chmod(0o775)
    open_disk()
    assert [stat.S_IMODE(p.stat().st_mode) for p in (folder, folder.parent)] == [0o700, 0o775]


def test_a_reset_removes_every_scope_and_nothing_that_is_not_a_block(open_disk, folder):
    ours, theirs = open_disk(), open_disk(scope="b")
    save(ours, 0)
    save(theirs, 1)
    strangers = [folder / "notes.block", folder.parent / file_of(folder, 0).name]
    for path in strangers:
        path.write_text("mine")
    save(open_disk(), 2, 3, 4)
    ours.clear()
    theirs.sync()
    assert held(ours) == held(theirs) == held(open_disk()) == []
    assert {path.name for path in folder.iterdir()} == {"notes.block", "journal", "lock"}
    assert all(path.read_text() == "mine" for path in strangers)
    assert key(4) not in (folder / "journal").read_bytes()


@pytest.mark.parametrize("damage", ["deleted", "emptied", "torn", "flipped"])
def test_a_damaged_journal_is_rebuilt_from_the_files(open_disk, folder, damage):
    running = open_disk()
    save(running, 0, 1, 2)
    journal = folder / "journal"
    with DiskFolder(str(folder.parent)).locked(60):
        data = journal.read_bytes()
        journal.unlink()
        if damage != "deleted":
            forms = {"emptied": b"", "torn": data[:-7], "flipped": data[:30] + b"?" + data[31:]}
            journal.write_bytes(forms[damage])
    restarted = open_disk()
    assert held(restarted) == [0, 1, 2]
    save(running, 3, 4)
    restarted.sync()
    assert len(held(restarted)) == len(list(folder.glob("*.block"))) == 4


def test_a_file_that_is_gone_or_changed_is_no_error(open_disk, folder):
    store = open_disk()
    save(store, 0, 1, 2, 3)
    file_of(folder, 0).unlink()
    os.truncate(file_of(folder, 1), 100)
    os.truncate(file_of(folder, 2), 2**32)
    pipe = file_of(folder, 3)
    pipe.unlink()
    os.mkfifo(pipe)
    assert store.load(key(0)) is None and not store.has(key(0))
    assert [len(store.load(key(number))) for number in (1, 2, 3)] == [100, len(block(2)), 0]
    for number in (1, 2, 3):
        store.discard(key(number))
    save(store, 0, 1, 2, 3)
    assert held(store) == [0, 1, 2, 3]


def test_the_folder_may_be_deleted_under_a_running_worker(open_disk, folder):
    store = open_disk()
    save(store, 0)
    store.close()  # Ends the thread that would make the folder again while it is being removed.
    shutil.rmtree(folder.parent)
    save(store, 1)
    assert held(store) == [1]


@pytest.mark.parametrize("meanwhile", ["reset", "restart"])
def test_a_block_in_mid_write_is_hidden_and_only_a_reset_takes_it(
    open_disk, folder, monkeypatch, meanwhile
):
    writer, real = open_disk(), disk.write_block

    def interrupted(file, data):
        other = open_disk()
        assert (held(other), other.used_bytes) == ([], ROOM)
        if meanwhile == "reset":
            other.clear()
        real(file, data)

    monkeypatch.setattr(disk, "write_block", interrupted)
    save(writer, 0)
    assert held(writer) == ([] if meanwhile == "reset" else [0])
    assert not list(folder.glob("*.part"))


def test_a_failed_write_leaves_nothing(open_disk, folder, monkeypatch):
    def broken(file, data):
        raise OSError(errno.EIO, "Input/output error")

    store = open_disk()
    monkeypatch.setattr(disk, "write_block", broken)
    with pytest.raises(OSError, match="Input/output"):
        save(store, 0)
    assert store.used_bytes == open_disk().used_bytes == 0
    assert {path.name for path in folder.iterdir()} == {"journal", "lock"}


def test_a_frozen_worker_with_the_lock_costs_saves_but_no_load_reset_or_start(open_disk, folder):
    store = open_disk(lock_timeout=0.05)
    save(store, 0)
    with DiskFolder(str(folder.parent)).locked(60):
        with pytest.raises(TimeoutError):
            save(store, 1)
        assert held(store) == [0]
        late = open_disk(lock_timeout=0.05)
        store.clear()
        assert held(store) == [] and not list(folder.glob("*.block"))
    for each in (late, store):
        each.close()
    save(late, 2)
    store.sync()
    assert held(store) == [2]


@pytest.mark.parametrize("obstacle", ["file", "link"])
def test_a_folder_that_cannot_be_used_is_refused_in_one_line(tmp_path, folder, obstacle):
    folder.rmdir()
    if obstacle == "file":
        folder.parent.rmdir()
        folder.parent.touch()
    else:
        folder.symlink_to(tmp_path)
    with pytest.raises(ConfigError, match=r"\ACannot keep pages in --kv-disk '.*/kv': .*\Z"):
        check_stores(EngineConfig(model="m", kv_disk=str(folder.parent)))


def test_host_memory_must_be_free_for_every_worker(monkeypatch):
    monkeypatch.setattr("instep_workers.hardware.host.free_memory", lambda: 3 * 2**30)
    config = EngineConfig(model="m", kv_host_memory=2 * 2**30)
    check_stores(config)
    with pytest.raises(ConfigError, match="--kv-host-memory needs 4096 MiB for 2 workers"):
        check_stores(config, workers=2)
    assert memory_beside_stores(EngineConfig(model="m", kv_host_memory=2**30)) == 2 * 2**30


@pytest.mark.parametrize("size", [0, 100])
def test_a_size_without_its_unit_is_refused(tmp_path, size):
    with pytest.raises(ConfigError, match=f"--kv-disk-size is {size} bytes"):
        check_stores(EngineConfig(model="m", kv_disk=str(tmp_path), kv_disk_size=size))


@pytest.mark.parametrize("setting", ["kv_host_memory", "kv_disk_size"])
def test_a_tier_too_small_for_a_block_is_refused_before_it_evicts(tmp_path, setting):
    config = EngineConfig(model="m", kv_disk=str(tmp_path / "new"), **{setting: 2**20})
    with pytest.raises(ConfigError, match=f"--{setting.replace('_', '-')} is 1,048,576 bytes"):
        open_stores(config, "a", 2**20)
    assert not (tmp_path / "new").exists()


def test_tiers_are_off_by_default_and_the_fastest_comes_first(tmp_path):
    assert open_stores(EngineConfig(model="m"), "a", 1) == []
    config = EngineConfig(model="m", kv_host_memory=2**20, kv_disk=str(tmp_path))
    stores = open_stores(config, "a", 1)
    assert [store.tier for store in stores] == ["host", "disk"]
    for store in stores:
        store.close()
