"""The disk tier under real processes: restarts, tenants, a kill in mid-write and a full disk."""

import contextlib
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from instep_router.access.config import read_access
from instep_workers.kv_stores.disk import DiskStore
from instep_workers.kv_transfer.blocks import BLOCK_TOKENS
from tests.e2e.api import complete, random_prompt
from tests.support.local import serve_local
from tests.support.router_client import RouterClient
from tests.support.server import FREE_PORTS, INSTEP, environment, eventually, serve

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]

MIB = 2**20
LENGTH = 300


def ask(server, key, seed, **options):
    server.http.headers["Authorization"] = f"Bearer {key}"
    return complete(server, random_prompt(seed, LENGTH), 8, **options)


def blocks_in(folder):
    return set(folder.rglob("*.block"))


def test_a_restarted_server_answers_from_disk_with_the_same_bits(dense_model, tmp_path):
    """One test, since each start of a server takes seconds."""
    disk = tmp_path / "kv"
    flags = ["--threads=1", "--cache-tokens=8192", "--kv-load=always", "--kv-disk=kv"]
    flags += ["--api-key=one", "--api-key=two", "--admin-key=admin"]
    with serve(dense_model, *flags, cwd=tmp_path) as server:
        spoilt = ask(server, "one", 0)
        eventually(lambda: len(blocks_in(disk)) > LENGTH // BLOCK_TOKENS)
        to_spoil = blocks_in(disk)
        cold = [ask(server, "one", seed, cache_salt="a") for seed in range(1, 6)]
        server.process.send_signal(signal.SIGTERM)
        assert server.wait_for_exit() == 0
    assert [answer.cached_tokens for answer in cold] == [0] * 5
    assert [p for p in (disk, *disk.rglob("*")) if stat.S_IMODE(p.stat().st_mode) & 0o077] == []
    for path in to_spoil:
        os.truncate(path, path.stat().st_size // 2)

    # Only the stop needs processes of their own.
    engine = {"kv_disk": str(disk), "kv_load": "always"}
    access = read_access(api_key="one,two", admin_key="admin")
    with (
        serve_local(dense_model, engine=engine, access=access) as served,
        RouterClient(served) as client,
    ):
        server = SimpleNamespace(http=client)
        # Known before any block is read.
        eventually(lambda: client.metric("directory_entries"))
        strangers = [ask(server, "two", 1, cache_salt="a"), ask(server, "one", 1, cache_salt="b")]
        assert [answer.cached_tokens for answer in strangers] == [0, 0]
        warm = [ask(server, "one", seed, cache_salt="a") for seed in range(1, 6)]
        assert warm == cold
        assert [answer.cached_tokens for answer in warm] == [LENGTH - 1] * 5
        eventually(
            lambda: client.metric("kv_loaded_tokens_total", source="disk") >= 5 * (LENGTH - 1)
        )

        again = ask(server, "one", 0)
        assert (again, again.cached_tokens) == (spoilt, 0)
        eventually(
            lambda: client.metric("kv_block_failures_total", source="disk", reason="damaged")
        )

        reset = server.http.post("/v1/cache/reset", headers={"Authorization": "Bearer admin"})
        assert reset.status_code == 200
        assert blocks_in(disk) == set()
        assert ask(server, "one", 1, cache_salt="a").cached_tokens == 0


def test_a_folder_that_cannot_be_written_stops_start_up_with_one_line(dense_model, tmp_path):
    (tmp_path / "file").touch()
    flags = [*FREE_PORTS, "--device=cpu", f"--kv-disk={tmp_path / 'file/kv'}"]
    done = subprocess.run(
        [*INSTEP, "serve", dense_model, *flags], env=environment(), capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    assert "Cannot keep pages in --kv-disk" in line and "Not a directory" in line


WRITER = """
import itertools, sys
import numpy as np
from instep_router.access.config import read_access
from instep_workers.kv_stores.disk import DiskStore

store = DiskStore(sys.argv[1], 40 * 2**20, "scope")
for number in itertools.count():
    store.save(number.to_bytes(32), np.full(8 * 2**20, number % 251, np.uint8), number)
"""


def test_a_writer_that_is_killed_leaves_whole_blocks_and_no_debris(tmp_path):
    def frozen_in_mid_write():
        writer.suspend()
        eventually(lambda: writer.status() == psutil.STATUS_STOPPED, pause=0.001)
        if len(blocks_in(tmp_path)) >= 2 and list(tmp_path.rglob("*.part")):
            return True
        writer.resume()
        return False

    with psutil.Popen([sys.executable, "-c", WRITER, tmp_path]) as writer:
        try:
            eventually(frozen_in_mid_write)
        finally:
            writer.kill()
    (part,) = tmp_path.rglob("*.part")
    unfinished = int(part.name[:64], 16)

    with contextlib.closing(DiskStore(str(tmp_path), 40 * MIB, "scope")) as store:
        assert not part.exists() and not store.has(unfinished.to_bytes(32))
        numbers = list(store.take_changes())
        assert len(numbers) == len(blocks_in(tmp_path)) >= 2
        for number in numbers:
            assert np.array_equal(store.load(number.to_bytes(32)), np.full(8 * MIB, number % 251))
        store.save(unfinished.to_bytes(32), np.ones(MIB, np.uint8), None)
        assert store.has(unfinished.to_bytes(32))


@pytest.fixture
def small_disk(tmp_path):
    """A file system of 2 MiB, mounted for a child process alone and reached through its root."""
    if sys.platform != "linux" or subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("this machine allows no mount namespaces")
    script = 'mount -t tmpfs -o size=2m tmpfs "$0" && echo mounted && read -r _'
    command = ["unshare", "--mount", "sh", "-c", script, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"mounted\n"
        yield Path(f"/proc/{holder.pid}/root{tmp_path}")


def fill(disk):
    filler = disk / "filler"
    with filler.open("wb", buffering=0) as file, pytest.raises(OSError, match="No space"):
        file.writelines(bytes(4096) for _ in range(1000))
    return filler


def test_a_disk_that_is_smaller_than_the_bound_keeps_the_newest_blocks(small_disk):
    with contextlib.closing(DiskStore(str(small_disk), 2**30, "scope")) as store:
        for number in range(300):
            store.save(number.to_bytes(32), np.full(100_000, number % 251, np.uint8), number)
        kept = sorted(store.take_changes())
        assert 15 <= len(kept) == len(blocks_in(small_disk))
        assert kept == list(range(300 - len(kept), 300))


def test_a_full_disk_costs_only_hits_and_is_used_once_it_has_room(dense_model, small_disk):
    def answer(seed):
        reply = client.complete(prompt=random_prompt(seed, 200), seed=1, logprobs=1, max_tokens=4)
        body = reply.raise_for_status().json()
        return body["choices"], body["usage"]["prompt_tokens_details"]["cached_tokens"]

    filler = fill(small_disk)
    engine = {"kv_disk": str(small_disk), "kv_load": "always", "cache_tokens": 256}
    with serve_local(dense_model, engine=engine) as served, RouterClient(served) as client:
        expected, _ = answer(1)
        failures = {"source": "disk", "reason": "unsaved"}
        eventually(lambda: client.metric("kv_block_failures_total", **failures) >= 4)
        answer(2)
        found, cached = answer(1)
        assert found == expected and cached < BLOCK_TOKENS

        filler.unlink()
        expected, _ = answer(3)
        eventually(lambda: len(blocks_in(small_disk)) >= 4)
        answer(4)
        assert answer(3)[0] == expected
        eventually(lambda: client.metric("kv_loaded_tokens_total", source="disk"))
