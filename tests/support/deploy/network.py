"""A private network for pods, with Services. Nothing outside it can be reached. Needs root."""

import contextlib
import ctypes
import os
import socket
import subprocess
import threading
from pathlib import Path

from tests.support.programs import program

CLONE_NEWNET = 0x40000000
GATEWAY = "10.244.0.1"


def _ip(*commands):
    subprocess.run([program("ip"), "-batch", "-"], input="\n".join(commands), text=True, check=True)


def _libc(function, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


@contextlib.contextmanager
def _new_namespace():
    """Moves this thread, and so the threads and processes that it starts meanwhile."""
    with Path("/proc/thread-self/ns/net").open() as outer:
        _libc("unshare", CLONE_NEWNET)
        try:
            yield f"/proc/{os.getpid()}/fd/{outer.fileno()}"
        finally:
            _libc("setns", outer.fileno(), CLONE_NEWNET)


@contextlib.contextmanager
def private_network():
    with _new_namespace():
        _ip("link set lo up", "link add name pods type bridge", "link set pods up")
        _ip(f"address add {GATEWAY}/24 dev pods")
        yield


def host_on_network(number):
    """Returns an open network namespace, which lasts until it is closed, and its address."""
    address = f"10.244.0.{number + 2}"
    with _new_namespace() as outer:
        _ip(
            f"link add name eth0 type veth peer name pod{number} netns {outer}",
            f"address add {address}/24 dev eth0",
            "link set lo up",
            "link set eth0 up",
            f"route add default via {GATEWAY}",
        )
        namespace = Path("/proc/thread-self/ns/net").open()  # noqa: SIM115
    _ip(f"link set pod{number} master pods up")
    return namespace, address


class ServicePort:
    """Passes each connection to the first of `endpoints()`, or closes it if there is none."""

    def __init__(self, address, port, endpoints):
        _ip(f"address replace {address}/32 dev pods")
        self._endpoints = endpoints
        self._listener = socket.create_server((address, port))
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with (
            client,
            contextlib.suppress(OSError, IndexError),
            socket.create_connection(self._endpoints()[0]) as server,
        ):
            back = threading.Thread(target=_copy, args=[server, client], daemon=True)
            back.start()
            _copy(client, server)
            back.join()


def _copy(source, sink):
    with contextlib.suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(65536):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
