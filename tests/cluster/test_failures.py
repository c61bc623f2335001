"""A lost process's cause is named, as far as its machine shows it."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from ray.exceptions import ActorDiedError, RayTaskError

from instep_cluster.process import machine
from instep_cluster.process.failures import explain
from tests.support.server import eventually, serve

ROOMY = {"f_blocks": 10**6, "f_bfree": 10**5, "f_bavail": 10**5, "f_files": 99, "f_ffree": 9}


@pytest.mark.parametrize(
    ("disk", "full"),
    [
        ({}, False),
        ({"f_bfree": 3, "f_bavail": 3}, True),
        ({"f_ffree": 0}, True),
        (dict.fromkeys(ROOMY, 0), False),
    ],
    ids=["roomy", "no blocks", "no inodes", "no limit"],
)
@pytest.mark.parametrize("folder", [machine.temp_root(), "/dev/shm"], ids=["temp", "shm"])
def test_a_full_disk_is_named_in_place_of_a_guess(monkeypatch, folder, disk, full):
    def statvfs(path):
        return SimpleNamespace(f_frsize=4096, **ROOMY | (disk if path == folder else {}))

    monkeypatch.setattr(os, "statvfs", statvfs)
    for error in (ActorDiedError(), RayTaskError("load", "", OSError(28, "No space left"))):
        message = str(explain(error, "It", full_disks=machine.full_disks()))
        assert (f"The disk of {folder} on " in message) == full
        assert not (full and "out of memory" in message)


def test_memory_is_blamed_only_for_a_kill_since_the_process_last_answered(monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "VMSTAT", vmstat := tmp_path / "vmstat")

    def cause(oom):
        return str(explain(ActorDiedError(), "It", oom_killed=oom.killed()))

    assert "crashed, was killed or ran out of memory" in cause(machine.OomWatch())
    vmstat.write_text("pgfault 7\noom_kill 3\n")
    oom = machine.OomWatch()
    assert "not for want of memory" in cause(oom)
    vmstat.write_text("pgfault 7\noom_kill 4\n")
    oom.note_alive()  # An answer that was already on its way.
    assert "the kernel killed it" in cause(oom)
    oom.note_alive()
    assert "not for want of memory" in cause(oom)


@pytest.mark.cluster
@pytest.mark.timeout(900)
@pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="mounting needs root on Linux")
def test_a_worker_that_is_lost_on_a_full_temp_disk(dense_model):
    # The mount is private to the server, and goes with it.
    script = 'mount -t tmpfs -o size=64m tmpfs "$TMPDIR" && exec "$@"'
    command = ("unshare", "--mount", "sh", "-c", script, "sh", sys.executable, "-P", "-m", "instep")
    if subprocess.run(["unshare", "--mount", "true"], check=False).returncode:
        pytest.skip("this machine allows no mount namespaces")
    with serve(dense_model, "--threads", 1, "--cache-tokens", 4096, command=command) as server:
        filler = Path(f"/proc/{server.process.pid}/root{server.temp}/filler")
        with filler.open("wb", buffering=0) as file, pytest.raises(OSError, match="No space"):
            file.writelines(bytes(4096) for _ in range(20_000))
        (victim,) = server.workers()
        os.kill(victim["pid"], signal.SIGKILL)

        def losses():
            return [line for line in server.output().splitlines() if "Starting another" in line]

        eventually(lambda: len(losses()) >= 2, 240)  # Its replacement cannot start either.
        assert all(f"The disk of {server.temp} on " in line for line in losses())
        filler.unlink()
        server.settled(1, without=[victim["id"]])
