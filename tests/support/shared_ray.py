"""A Ray cluster made with `instep node`, for servers to join."""

import contextlib
import json
import secrets
import socket
import subprocess
import sys
from dataclasses import dataclass

import httpx

from tests.support.server import FREE_PORTS, INSTEP, Server, environment, launch

_LOOK = """
import json, sys, ray
ray.init(sys.argv[1], logging_level="ERROR", log_to_driver=False)
groups = [group["state"] for group in ray.util.placement_group_table().values()]
print(json.dumps({"free": ray.available_resources().get("CPU", 0), "groups": groups}))
"""


@dataclass
class SharedRay:
    head: Server
    address: str
    env: dict[str, str]

    def launch(self, model, *flags, env=None):
        arguments = (model, *FREE_PORTS, "--ray-address", self.address, *flags)
        return launch(*arguments, env=self.env | (env or {}))

    @contextlib.contextmanager
    def serve(self, model, *flags):
        with self.launch(model, *flags) as server:
            server.wait_until_ready()
            yield server

    def look(self):
        """The free CPUs and the state of every placement group there ever was, as Ray has them."""
        env = environment(self.env | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"})
        printed = subprocess.check_output([sys.executable, "-c", _LOOK, self.address], env=env)
        return json.loads(printed.splitlines()[-1])


@contextlib.contextmanager
def shared_ray(*flags, env=None):
    env = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16), **(env or {})}
    with launch("--head", "--port", 0, *flags, env=env, verb="node") as head:
        yield SharedRay(head, head.wait_for_line("^Ready: the head at (.+)\n").group(1), env)


def instep(server, *arguments):
    """Runs a client command against the server."""
    command = [*INSTEP, *map(str, arguments), "--url", server.url]
    return subprocess.run(command, env=environment(), capture_output=True, text=True, check=False)


def free_port():
    """Left in TIME_WAIT. For a minute Linux gives it only to a server that names it."""
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        listener.accept()[0].close()
        return listener.getsockname()[1]


def probe(port, path):
    return httpx.get(f"http://127.0.0.1:{port}{path}", trust_env=False).status_code
