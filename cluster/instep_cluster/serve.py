"""Runs a cluster on a private Ray until a signal ends it."""

import asyncio
import contextlib
import signal
from collections.abc import Callable

from instep_cluster.config import ClusterConfig
from instep_cluster.local_ray import LocalRay

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# `make` and `timeout` pass on a signal that their whole group also got: that is one, not two.
SAME_SIGNAL_SECONDS = 0.2


def serve(config: ClusterConfig, on_ready: Callable[[int, int], None]) -> None:
    """The first signal drains and the second stops at once; then this returns.

    It takes over the process's signals and Ray settings for good. `on_ready` gets the HTTP and gRPC
    ports. Raises InstepError if the cluster cannot start or go on.
    """
    with LocalRay(slots=config.workers + 1) as local_ray:
        asyncio.run(_serve(local_ray, config, on_ready))


async def _serve(
    local_ray: LocalRay, config: ClusterConfig, on_ready: Callable[[int, int], None]
) -> None:
    loop = asyncio.get_running_loop()
    stop = asyncio.Event()
    running: asyncio.Task[None] | None = None
    first_signal = 0.0

    def on_signal() -> None:
        nonlocal first_signal
        if not stop.is_set():
            first_signal = loop.time()
            stop.set()
        elif running is not None and loop.time() - first_signal > SAME_SIGNAL_SECONDS:
            running.cancel()

    # Under nohup, SIGHUP is ignored and must stay so.
    nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    signals = [number for number in STOP_SIGNALS if not (nohup and number == signal.SIGHUP)]
    for number in signals:
        loop.add_signal_handler(number, on_signal)
    try:
        await asyncio.to_thread(local_ray.connect)
        if stop.is_set():
            return
        from instep_cluster.supervisor import Supervisor

        running = asyncio.create_task(Supervisor(config, on_ready).run(stop))
        with contextlib.suppress(asyncio.CancelledError):
            await running
    finally:
        # Only cleaning up is left, and a late signal must not cut it short.
        for number in signals:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_IGN)
