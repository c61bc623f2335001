"""A real Redis on a free port of the loopback address."""

import contextlib
import socket
import subprocess

import redis

from tests.support.fake_worker import wait_until

PASSWORD = "open-sesame"


class Server:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.folder = folder
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url, retry=None)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.stop()

    def start(self, *more):
        settings = ["--bind", "127.0.0.1", "--port", str(self.port), "--requirepass", PASSWORD]
        self.process = subprocess.Popen(
            ["redis-server", *settings, *more], cwd=self.folder, stdout=subprocess.DEVNULL
        )
        wait_until(self._answers)

    def stop(self):
        self.process.terminate()
        self.process.wait()

    def _answers(self):
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()
        return False
