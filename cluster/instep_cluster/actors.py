"""The router and the worker as Ray actors.

Each imports what it wraps only as it starts: the driver needs neither, and the router no torch.
"""

import asyncio
import contextlib
import os
import sys
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import ray
from ray.actor import ActorHandle

from instep_cluster.link import RayWorkerLink
from instep_cluster.progress import BarAsLines
from instep_core.config import EngineConfig
from instep_core.messages import Command, Report, WorkerInfo
from instep_router.config import RouterConfig

if TYPE_CHECKING:
    from instep_router.server import RouterServer
    from instep_workers.worker import Worker


class WorkerActor:
    _worker: "Worker"

    def __init__(self, worker_id: str) -> None:
        self._worker_id = worker_id

    def __repr__(self) -> str:
        """Ray puts this before each line that the actor prints."""
        return self._worker_id

    def load(self, config: EngineConfig) -> WorkerInfo:
        # Ray sets this to 1, which would load the model on one thread.
        os.environ.pop("OMP_NUM_THREADS", None)
        from instep_workers.worker import Worker

        with contextlib.redirect_stderr(BarAsLines(sys.stderr)):
            self._worker = Worker(config)
        return self._worker.info

    def send(self, commands: Sequence[Command]) -> None:
        self._worker.send(commands)

    def receive(self, timeout: float) -> Report:
        return self._worker.receive(timeout)

    def watch(self) -> None:
        """Never returns, so the call fails at the moment the actor dies."""
        threading.Event().wait()


class RouterActor:
    """Every method is a coroutine, so that all run on the loop that serves the requests."""

    _server: "RouterServer"

    def __repr__(self) -> str:
        return "router"

    async def start(self, config: RouterConfig) -> tuple[int, int]:
        """Returns the HTTP and gRPC ports."""
        from instep_router.server import RouterServer

        self._server = RouterServer(config)
        addresses = await self._server.start()
        return addresses.http_port, addresses.grpc_port

    async def expect(self, worker_id: str) -> None:
        self._server.expect(worker_id)

    async def attach(self, worker_id: str, info: WorkerInfo, actor: ActorHandle[Any]) -> None:
        self._server.attach(worker_id, info, RayWorkerLink(worker_id, actor))

    async def detach(self, worker_id: str) -> None:
        self._server.detach(worker_id)

    async def stop(self, drain_timeout: float) -> None:
        await self._server.drain(drain_timeout)
        await self._server.stop()

    async def watch(self) -> None:
        """Never returns, so the call fails at the moment the actor dies."""
        await asyncio.Event().wait()


def spawn_worker(worker_id: str) -> ActorHandle[Any]:
    # A thread each for `watch`, `receive` and `send`.
    actor: Any = ray.remote(WorkerActor).options(num_cpus=1, max_concurrency=3).remote(worker_id)
    return actor  # type: ignore[no-any-return]


def spawn_router() -> ActorHandle[Any]:
    actor: Any = ray.remote(RouterActor).options(num_cpus=1).remote()
    return actor  # type: ignore[no-any-return]
