"""Two network namespaces with a cable between them, and with no way to anywhere else."""

import contextlib
import ctypes
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

CLONE_NEWNET = 0x40000000
HERE, THERE = "10.77.0.1", "10.77.0.2"


@dataclass
class Networks:
    holder: int
    """A process in the far namespace."""

    @property
    def there(self):
        """Goes before a command, to run it in the far namespace."""
        return "nsenter", "--target", str(self.holder), "--net"

    def is_there(self, pid):
        return Path(f"/proc/{pid}/ns/net").samefile(f"/proc/{self.holder}/ns/net")

    def set_cable(self, state):
        subprocess.run([*self.there, "ip", "link", "set", "far", state], check=True)


@contextlib.contextmanager
def two_networks():
    """Moves this thread, and so whatever it starts, into the near namespace for the block."""
    if not all(map(shutil.which, ("ip", "nsenter", "unshare"))):
        pytest.skip("needs iproute2 and util-linux")
    libc = ctypes.CDLL(None, use_errno=True)
    with contextlib.ExitStack() as stack:
        original = stack.enter_context(Path("/proc/thread-self/ns/net").open())
        if libc.unshare(CLONE_NEWNET):
            pytest.skip(f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}")
        stack.callback(libc.setns, original.fileno(), CLONE_NEWNET)
        # It ends with its input, and its echo shows that its namespace is there.
        holder = stack.enter_context(
            subprocess.Popen(
                ["unshare", "--net", "sh", "-c", "echo; cat"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
        )
        holder.stdout.readline()
        networks = Networks(holder.pid)
        cable = f"ip link add near type veth peer name far netns {holder.pid}"
        subprocess.run(cable.split(), check=True)
        for prefix, device, address in (((), "near", HERE), (networks.there, "far", THERE)):
            for step in (
                f"addr add {address}/24 dev {device}",
                f"link set {device} up",
                "link set lo up",
            ):
                subprocess.run([*prefix, "ip", *step.split()], check=True)
        yield networks
