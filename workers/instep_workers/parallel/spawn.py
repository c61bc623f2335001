"""Starts a worker's other ranks on this machine, where no cluster does."""

import os
import pickle
import subprocess
import sys
import threading

from instep_core.config import EngineConfig
from instep_core.errors import DeviceFaultError, InstepError
from instep_workers.parallel.rendezvous import LOOPBACK

_EXIT_SECONDS = 5.0


class LocalRanks:
    def __init__(self, config: EngineConfig, address: str) -> None:
        # Unlike multiprocessing, this never runs the caller's script again.
        command = [sys.executable, "-P", "-m", __name__]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        self.processes: list[subprocess.Popen[bytes]] = []
        for rank in range(1, config.ranks):
            # In a session of its own, so that Ctrl-C is for the caller to answer.
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, env=environment, start_new_session=True, bufsize=0
            )
            assert process.stdin is not None
            process.stdin.write(pickle.dumps((config, rank, address)))
            self.processes.append(process)

    def check(self) -> None:
        for rank, process in enumerate(self.processes, 1):
            if (status := process.poll()) is not None:
                raise DeviceFaultError(f"Rank {rank} ended with status {status} before it joined.")

    def kill(self) -> None:
        for process in self.processes:
            process.kill()

    def stop(self) -> None:
        for process in self.processes:
            assert process.stdin is not None
            process.stdin.close()
        for process in self.processes:
            try:
                process.wait(_EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _leave_with_parent() -> None:
    """The pipe ends however the parent does."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def _main() -> None:
    config, rank, address = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    import torch

    from instep_workers.startup.build import follow

    if config.device == "cuda":
        torch.cuda.set_device(rank)
    try:
        follow(config, rank, address, LOOPBACK)
    except InstepError:
        sys.exit(1)  # Rank 0 reports it.


if __name__ == "__main__":
    _main()
